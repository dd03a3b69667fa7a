"""ranges.json: what calibration saw, in a form that can be pinned beside a spec."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from htpflow.errors import InputError
from htpflow.model.tensors import Array
from htpflow.operators.op import Role
from htpflow.quantization.encoding import Span
from htpflow.quantization.graph import QuantGraph
from htpflow.text import read_json, write_json

_SKETCH_PERIOD = 1024
_SKETCH_SIZE = 6


@dataclass(frozen=True)
class Range:
    """One tensor's range.

    `clipped` has the narrower range that the method chose for each bitwidth, if any.
    """

    seen: Span
    clipped: Mapping[int, Span] = field(default_factory=dict)

    def span(self, bits: int) -> Span:
        return self.clipped.get(bits, self.seen)


@dataclass(frozen=True)
class Ranges:
    """The contents of ranges.json.

    `weights` has a fingerprint of each weight, to detect that the model has changed.
    """

    tensors: Mapping[str, Range]
    weights: Mapping[str, list[float]]


def union(first: Range, second: Range) -> Range:
    def hull(one: Span, other: Span) -> Span:
        return min(one[0], other[0]), max(one[1], other[1])

    widths = sorted({*first.clipped, *second.clipped})
    return Range(
        hull(first.seen, second.seen), {bits: hull(first.span(bits), second.span(bits)) for bits in widths}
    )


def write_ranges(path: Path, ranges: Ranges, method: str, samples: int) -> None:
    tensors = {
        name: {
            "min": _short(found.seen[0]),
            "max": _short(found.seen[1]),
            **{f"clip{bits}": [_short(end) for end in span] for bits, span in found.clipped.items()},
        }
        for name, found in ranges.tensors.items()
    }
    header = {"schema": 1, "method": method, "samples": samples}
    write_json(path, {**header, "tensors": tensors, "weights": dict(ranges.weights)})


def _short(value: float) -> float:
    """The fewest digits that give the same float32."""
    return float(str(np.float32(value)))


def read_ranges(path: Path, label: str) -> Ranges:
    document = read_json(path, label)
    if not (
        isinstance(document, dict)
        and document.get("schema") == 1
        and isinstance(document.get("tensors"), dict)
    ):
        raise InputError(f"{label} is not a ranges file of schema 1. Write one with `htpflow freeze`.")
    tensors = {}
    for name, entry in document["tensors"].items():
        try:
            clipped = {bits: _span(entry[f"clip{bits}"]) for bits in (8, 16) if f"clip{bits}" in entry}
            tensors[name] = Range(_span([entry["min"], entry["max"]]), clipped)
        except (KeyError, TypeError, ValueError, OverflowError):
            raise InputError(
                f"{label}: tensor {name!r} needs a finite min and a max that is no lower."
            ) from None
    try:
        weights = {name: [float(x) for x in row] for name, row in document.get("weights", {}).items()}
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise InputError(f"{label}: its weights section is damaged. Run `htpflow freeze` again.") from None
    return Ranges(tensors, weights)


def _span(ends: Any) -> Span:
    low, high = map(float, ends)
    if not -3.5e38 < low <= high < 3.5e38:
        raise ValueError
    return low, high


def sketch_weights(graph: QuantGraph) -> dict[str, list[float]]:
    """A fingerprint of every float constant that is the same in all graphs: weights, gains and biases."""
    return {
        name: _sketch(graph.value(name))
        for name, uses in graph.uses.items()
        if name in graph.constants and any(use.role in (Role.WEIGHT, Role.GAIN, Role.BIAS) for use in uses)
    }


def _sketch(values: Array) -> list[float]:
    """A weight's fingerprint: its norm, then sums under fixed random signs, which move as far as it does."""
    flat = values.reshape(-1)
    whole = flat.size - flat.size % _SKETCH_PERIOD
    folded = flat[:whole].reshape(-1, _SKETCH_PERIOD).sum(axis=0, dtype=np.float64)
    folded[: flat.size - whole] += flat[whole:]
    sums = (_SIGNS * folded).sum(axis=1)
    norm = math.sqrt(np.einsum("i,i", flat, flat, dtype=np.float64))
    return [float(f"{number:.4g}") for number in np.nan_to_num([norm, *sums], posinf=0, neginf=0)]


def drift(pinned: list[float], now: list[float]) -> float:
    """About how far a weight moved, as a share of its norm."""
    if len(pinned) != len(now):
        return 1.0
    moved = max(abs(pinned[0] - now[0]), math.dist(pinned[1:], now[1:]) / math.sqrt(_SKETCH_SIZE))
    return moved / max(pinned[0], now[0], 1e-30)


# SHAKE, unlike numpy's generators, promises the same stream for ever.
_SIGNS = (
    np.frombuffer(hashlib.shake_128(b"htpflow").digest(_SKETCH_SIZE * _SKETCH_PERIOD), np.uint8) % 2 * 2.0 - 1
).reshape(_SKETCH_SIZE, _SKETCH_PERIOD)
