"""Sensitivity analysis: ranks tensors by the error that each one's encoding adds to the model's output.

The tensors with the lowest SQNR of their own are measured one by one. That figure can hide a sensitive
tensor: one huge channel gives a high SQNR while all the others round to zero. So the remaining tensors are
measured as a group, which is halved for as long as a half could hold one of the worst.
"""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from htpflow.accuracy.evidence import RankedTensor, Ranking, Trial
from htpflow.accuracy.local_error import described, local_errors, new_lows
from htpflow.accuracy.mixed_precision import Remedies, Remedy, fault
from htpflow.accuracy.sensitivity import Study
from htpflow.accuracy.workload import multiplications
from htpflow.data.samples import Input
from htpflow.model.sqnr import Powers

Subset = tuple[str, ...]

_SUSPECTS = 16
_HALVINGS = 16
# A subset that adds less noise than this many others holds none of the worst tensors.
_WORST = 8
# One measurement takes as many samples as fit in this many multiplications: three for ResNet-50.
_PRODUCTS_PER_MEASUREMENT = 16e9
_MAX_SAMPLES = 16
_TRIAL_SIZES = (1, 2, 4, 8)


def rank(
    inputs: list[Input],
    kv: Mapping[str, str],
    count: int,
    wide_weights: bool,
    pinned: list[str],
    streamed: bool = False,
) -> Ranking:
    """Action: rank the tensors.

    It also writes ranking.json, with every tensor, worst first, measured or not.
    """
    study = Study(inputs, kv, [], streamed)
    study.samples = _noisiest_samples(study, count)
    local = local_errors(study)
    local_db = {name: found.powers.db for name, found in local.items()}
    subsets = measure(local_db, study.only)
    order = worst_first(subsets, local_db)
    Path("ranking.json").write_text(json.dumps(order))

    remedies = Remedies(study, wide_weights, pinned)
    measured = {name: remedies.best(name, local[name]) for name in order if (name,) in subsets}
    tensors: list[RankedTensor] = [
        {
            **described(study, name, subsets[name,]),
            "own_sqnr_db": local_db[name],
            "fault": fault(study.encodings[name], local[name]),
            "override": remedy.override if remedy else None,
        }
        for name, remedy in measured.items()
    ]
    return {
        "precision": study.precision,
        "count": len(order),
        "samples": study.samples,
        "sqnr_db": study.whole(),
        "tensors": tensors,
        "lows": new_lows(study),
        "trials": _trials(study, {name: remedy for name, remedy in measured.items() if remedy}),
    }


def measure(local_db: Mapping[str, float], only: Callable[[Subset], float]) -> dict[Subset, float]:
    """Disjoint subsets that cover all tensors, each with the output's SQNR when it alone is quantized."""
    few = len(local_db) <= _SUSPECTS + 2 * _HALVINGS
    suspects = sorted(local_db, key=local_db.__getitem__)[: None if few else _SUSPECTS]
    subsets: dict[Subset, float] = {(name,): only((name,)) for name in suspects}
    if rest := tuple(name for name in local_db if (name,) not in subsets):
        subsets[rest] = only(rest)
    for _ in range(_HALVINGS):
        noisiest = sorted(subsets, key=subsets.__getitem__)[:_WORST]
        if not (subset := next((each for each in noisiest if len(each) > 1), None)):
            break
        del subsets[subset]
        subsets |= {half: only(half) for half in (subset[: len(subset) // 2], subset[len(subset) // 2 :])}
    return subsets


def worst_first(subsets: Mapping[Subset, float], local_db: Mapping[str, float]) -> list[str]:
    """All tensors, worst first.

    A subset's noise is divided among its tensors in proportion to their own noise.
    """
    estimates: dict[str, float] = {}
    for subset, db in subsets.items():
        total = sum(10 ** (-local_db[name] / 10) for name in subset)
        estimates |= {name: round(db + local_db[name] + 10 * math.log10(total), 2) for name in subset}
    return sorted(local_db, key=estimates.__getitem__)


def _noisiest_samples(study: Study, count: int) -> list[int]:
    room = max(1, min(int(_PRODUCTS_PER_MEASUREMENT / max(multiplications(study.graph), 1)), _MAX_SAMPLES))
    if count <= room:
        return list(range(count))
    by_output: dict[str, list[Powers]] = defaultdict(list)
    for number in range(count):
        for name, found in study.errors(number, study.encodings).items():
            by_output[name].append(found)
    worst = min(by_output.values(), key=lambda each: sum(each, Powers()).db)
    return sorted(sorted(range(count), key=lambda number: Powers(1, worst[number].noise).db)[:room])


def _trials(study: Study, remedies: Mapping[str, Remedy]) -> list[Trial]:
    """The output's SQNR with the first few remedies. The gate picks the trial that its bound needs."""
    names = list(remedies)
    return [
        {"tensors": names[:size], "sqnr_db": study.whole(remedies[name].encodings for name in names[:size])}
        for size in sorted({min(size, len(names)) for size in _TRIAL_SIZES} - {0})
    ]
