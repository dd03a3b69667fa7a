"""Text for people: lists, counts and sizes in messages, and the layout of JSON files."""

import json
from collections.abc import Iterable
from pathlib import Path

_ONE_LINE = json.JSONEncoder(ensure_ascii=False).encode


def listing(names: Iterable[str], limit: int = 5) -> str:
    """Names for a message: "a, b, c and 4 more"."""
    every = list(names)
    shown = ", ".join(every[:limit])
    return f"{shown} and {len(every) - limit} more" if len(every) > limit else shown


def counted(count: int, noun: str) -> str:
    """A count for a message: "1 tensor", "2 tensors"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def byte_size(size: float) -> str:
    """A size for a message, in decimal units: "25.9 MB"."""
    for unit, factor in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(size) >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size:.0f} B"


def write_json(path: Path, value: object, levels: int = 2) -> None:
    path.write_bytes(json_bytes(value, levels))


def json_bytes(value: object, levels: int = 2) -> bytes:
    """JSON with a line for each member, down to `levels`: easy to diff, and far faster than `indent`."""
    return f"{_laid_out(value, levels, '')}\n".encode(errors="backslashreplace")


def _laid_out(value: object, levels: int, margin: str) -> str:
    if not (levels and value and isinstance(value, dict | list)):
        return _ONE_LINE(value)
    inner = f"{margin}  "
    if isinstance(value, list):
        ends, lines = "[]", [_laid_out(member, levels - 1, inner) for member in value]
    else:
        ends, lines = (
            "{}",
            [f"{_ONE_LINE(key)}: {_laid_out(it, levels - 1, inner)}" for key, it in value.items()],
        )
    return f"{ends[0]}\n{inner}" + f",\n{inner}".join(lines) + f"\n{margin}{ends[1]}"
