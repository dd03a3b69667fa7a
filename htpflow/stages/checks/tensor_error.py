"""The tensor-error check: which tensors' encodings cost accuracy, and what to try."""

import json
from collections.abc import Mapping
from typing import Any, TypedDict

from htpflow.accuracy.evidence import LocalErrors, Override, RankedTensor, Ranking, TensorSqnr, Trial
from htpflow.accuracy.usual import decibels, tensor_decibels
from htpflow.checks import Check, failed, passed, skipped
from htpflow.text import counted, listing

Overrides = Mapping[str, Mapping[str, Any]]

_NOTHING_TO_RANK = "The model's own encodings are used as they are, and it has no float form to compare with."
_FAULTS = {"clipping": ", clipped", "wide range": ", range too wide", "rounding": ""}
# A longer list of overrides must gain this much to be worth it.
_LEAST_GAIN_DB = 1


class Findings(TypedDict):
    """A ranking, read against the gate's bound: the first activation below it, and the overrides to try."""

    basis: str
    precision: str
    sqnr_db: float
    samples: list[int]
    count: int
    tensors: list[RankedTensor]
    first_divergent: TensorSqnr | None
    overrides: dict[str, Override]
    overrides_sqnr_db: float


def screened(screening: LocalErrors | None) -> Check:
    if screening is None:
        return skipped(
            "tensor-error", "A split model's tensors are measured on a failure, or by `htpflow debug`."
        )
    if not screening["count"]:
        return skipped("tensor-error", _NOTHING_TO_RANK)
    worst = screening["tensors"][0]
    message = (
        f"Of {counted(screening['count'], 'encoding')}, {worst['name']} has the lowest SQNR of its own, "
        f"{tensor_decibels(worst['sqnr_db'], worst['bits'])}. `htpflow debug` measures what each costs the "
        "output."
    )
    return passed("tensor-error", message, basis="tensor", tensors=screening["tensors"])


def ranked(ranking: Ranking, least_db: float, *, to_blame: bool) -> Check:
    """The check for a ranking. It fails if the encodings are `to_blame` for a failure."""
    if not ranking["count"]:
        return skipped("tensor-error", _NOTHING_TO_RANK)
    data = findings(ranking, least_db)
    worst, precision = data["tensors"][:3], ranking["precision"]
    costs = listing(f"{each['name']} ({each['sqnr_db']:.1f} dB{_FAULTS[each['fault']]})" for each in worst)
    message = f"The output's SQNR with one encoding alone is lowest for {costs}."
    if not to_blame:
        whole = f"All encodings together leave {decibels(ranking['sqnr_db'], precision)} on the CPU."
        return passed("tensor-error", f"{whole} {message}", **data)
    if data["first_divergent"]:
        message += f" {divergence(data, least_db)}"
    if overrides := data["overrides"]:
        entries = ", ".join(override_entry(name, rule) for name, rule in overrides.items())
        message += (
            f" Under encodings.overrides, try {{{entries}}} for "
            f"{decibels(data['overrides_sqnr_db'], precision)} on the CPU. `htpflow tune` searches further."
        )
    elif worst[0]["bits"] is None:
        message += " fp16 has 11 bits and ends at 65,504: rescale those tensors in the model, or use w8a16."
    else:
        message += " No higher bitwidth helps: try better calibration data, or float: true for those tensors."
    return failed("tensor-error", message, (each["name"] for each in worst), **data)


def findings(ranking: Ranking, least_db: float) -> Findings:
    trial = _best_trial(ranking, least_db)
    rules = {each["name"]: each["override"] or {} for each in ranking["tensors"]}
    return {
        "basis": "output",
        "precision": ranking["precision"],
        "sqnr_db": ranking["sqnr_db"],
        "samples": ranking["samples"],
        "count": ranking["count"],
        "tensors": ranking["tensors"],
        "first_divergent": next((low for low in ranking["lows"] if low["sqnr_db"] < least_db), None),
        "overrides": {name: rules[name] for name in trial["tensors"]},
        "overrides_sqnr_db": trial["sqnr_db"],
    }


def divergence(found: Findings, least_db: float) -> str:
    if first := found["first_divergent"]:
        return (
            f"In graph order, {first['name']} is the first to fall below {least_db:g} dB, "
            f"with {first['sqnr_db']:.1f} dB."
        )
    return f"No activation falls below {least_db:g} dB."


def override_entry(name: str, rule: Mapping[str, Any]) -> str:
    """One entry of `encodings.overrides`, in YAML. JSON's quoting is YAML's too."""
    values = ", ".join(f"{key}: {json.dumps(value)}" for key, value in rule.items())
    return f"{json.dumps(name, ensure_ascii=not name.isprintable())}: {{{values}}}"


def overrides_yaml(overrides: Overrides) -> str:
    entries = (f"    {override_entry(name, rule)}" for name, rule in overrides.items())
    return "\n".join(("encodings:", "  overrides:", *entries))


def _best_trial(ranking: Ranking, least_db: float) -> Trial:
    """The first trial that helps and reaches the bound, or else the last that helps."""
    best: Trial = {"tensors": [], "sqnr_db": ranking["sqnr_db"]}
    for trial in ranking["trials"]:
        reaches = best["sqnr_db"] < least_db <= trial["sqnr_db"]
        if reaches or trial["sqnr_db"] >= best["sqnr_db"] + _LEAST_GAIN_DB:
            best = trial
            if best["sqnr_db"] >= least_db:
                break
    return best
