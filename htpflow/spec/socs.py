"""The SoCs that the HTP compiler knows. A new one is a row in socs.csv."""

import csv
from functools import cache
from pathlib import Path

from htpflow.errors import InputError, did_you_mean
from htpflow.spec.target import Soc


@cache
def all_socs() -> tuple[Soc, ...]:
    rows = csv.DictReader(Path(__file__).with_suffix(".csv").read_text(encoding="utf-8").splitlines())
    return tuple(
        Soc(
            name=row["name"],
            aliases=tuple(row["aliases"].split()),
            id=int(row["id"]),
            arch=int(row["arch"]),
            vtcm_mb=int(row["vtcm_mb"]),
            fp16=row["fp16"] == "yes",
            hextimate=row["hextimate"] == "yes",
        )
        for row in rows
    )


def find_soc(name: str) -> Soc:
    """Find a SoC by name or alias, in any case."""
    by_name = {known: soc for soc in all_socs() for known in (soc.name, *soc.aliases)}
    if soc := by_name.get(name.strip().upper()):
        return soc
    raise InputError(
        f"unknown SoC {name!r}.{did_you_mean(name, by_name)} Known SoCs: {', '.join(sorted(by_name))}."
    )


def soc_by_id(soc_id: int) -> Soc | None:
    return next((soc for soc in all_socs() if soc.id == soc_id), None)


def soc_name(soc_id: int) -> str:
    soc = soc_by_id(soc_id)
    return soc.name if soc else f"SoC {soc_id}"


def require_hextimate(soc: Soc) -> None:
    if not soc.hextimate:
        able = ", ".join(known.name for known in all_socs() if known.hextimate)
        raise InputError(f"Hextimate has no model of {soc.name}. Use one of {able}, or the static route.")
