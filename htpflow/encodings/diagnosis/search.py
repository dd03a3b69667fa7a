"""The search for a small set of wider tensors that reaches an SQNR."""

import json
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from htpflow.encodings.diagnosis.remedies import Remedies
from htpflow.encodings.diagnosis.study import Study
from htpflow.encodings.samples import Input

Names = tuple[str, ...]

_MAX_PRUNINGS = 48


def search(
    inputs: list[Input],
    kv: Mapping[str, str],
    samples: list[int],
    wide_weights: bool,
    pinned: list[str],
    goal_db: float,
    streamed: bool = False,
) -> dict[str, Any]:
    """Action: overrides that reach the goal, or else all that there are. It reads ranking.json."""
    study = Study(inputs, kv, samples, streamed)
    remedies = Remedies(study, wide_weights, pinned)
    ranked = json.loads(Path("ranking.json").read_bytes())
    wider = {name: remedy for name in ranked if (remedy := remedies.widened(name))}

    @cache
    def sqnr_db(names: Names) -> float:
        return study.whole(wider[name].encodings for name in names)

    chosen = smallest(list(wider), lambda names: sqnr_db(names) >= goal_db)
    return {"overrides": {name: wider[name].rule for name in chosen}, "sqnr_db": sqnr_db(chosen)}


def smallest(ranked: Sequence[str], suffices: Callable[[Names], bool]) -> Names:
    """The shortest head of `ranked` that suffices, less those that it can spare. All of it, if none does."""
    every = tuple(ranked)
    if not suffices(every):
        return every
    chosen = every[: bisect_left(range(len(every)), True, key=lambda size: suffices(every[:size]))]
    for name in chosen[::-1][:_MAX_PRUNINGS]:
        if suffices(fewer := tuple(other for other in chosen if other != name)):
            chosen = fewer
    return chosen
