"""The error that each tensor's encoding adds to its own values, from one pass over the samples."""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from htpflow.accuracy.evidence import LocalErrors, TensorError, TensorSqnr
from htpflow.accuracy.sensitivity import Study
from htpflow.accuracy.simulator import FP16_SPAN, rounded
from htpflow.model.sqnr import Powers, powers
from htpflow.model.tensors import Array
from htpflow.quantization.encoding import Encoding

# A gate's evidence is read in every run, so it lists only the worst tensors.
_MAX_LISTED = 200
_ENOUGH_ELEMENTS = 1 << 14


@dataclass(frozen=True)
class Local:
    """What a tensor's encoding does to its own exact values.

    Attributes:
        clipping: The part of the noise that comes from values outside the encoding's range.
    """

    powers: Powers = field(default_factory=Powers)
    clipping: float = 0.0
    low: float = 0.0
    high: float = 0.0

    def __add__(self, other: "Local") -> "Local":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Local(self.powers + other.powers, self.clipping + other.clipping, low, high)


def screen(study: Study) -> LocalErrors:
    """Each tensor's own SQNR, worst first."""
    found = local_errors(study)
    worst = sorted(found, key=lambda name: found[name].powers.db)[:_MAX_LISTED]
    return {"count": len(found), "tensors": [described(study, name, found[name].powers.db) for name in worst]}


def described(study: Study, name: str, sqnr_db: float) -> TensorError:
    encoding, is_weight = study.encodings[name], name in study.graph.constants
    bits = None if encoding.is_float else encoding.bits
    return {"name": name, "kind": "weight" if is_weight else "activation", "bits": bits, "sqnr_db": sqnr_db}


def local_errors(study: Study) -> dict[str, Local]:
    found = dict.fromkeys(study.groups, Local())
    for name in study.groups.keys() & study.graph.constants.keys():
        found[name] = _local(study.simulator.constant(name), study.encodings[name])
    for number in study.samples if found else ():
        for name, values in study.simulator.trace(study.sample(number), study.source):
            if name in found:
                found[name] += _local(values, study.encodings[name])
    return found


def new_lows(study: Study) -> list[TensorSqnr]:
    """With every tensor quantized, each activation whose SQNR is lower than any before it in graph order.

    Whatever the bound, the first activation to fall below it is among these.
    """
    pooled: dict[str, Powers] = defaultdict(Powers)
    for sample in map(study.sample, study.samples):
        exact, actual = (study.simulator.trace(sample, each) for each in (study.source, study.encodings))
        for (name, reference), (_, values) in zip(exact, actual, strict=True):
            if name in study.groups or (name in study.graph.outputs and name not in study.picks):
                pooled[name] += powers(reference, values)
    lows: list[TensorSqnr] = []
    for name, found in pooled.items():
        if not lows or found.db < lows[-1]["sqnr_db"]:
            lows.append({"name": name, "sqnr_db": found.db})
    return lows


def _local(values: Array, encoding: Encoding) -> Local:
    """One tensor's own error.

    Signal and clipping are exact, since outliers dominate them. Rounding is sampled.
    """
    flat = values.ravel()
    low, high = float(flat.min(initial=0)), float(flat.max(initial=0))
    least, most = FP16_SPAN if encoding.is_float else encoding.span
    beyond = flat[(flat < least) | (flat > most)] if low < least or high > most else flat[:0]
    clipping = powers(beyond, beyond.clip(least, most)).noise
    some = np.asarray(_thinned(values, encoding).clip(least, most))
    rounding = powers(some, rounded(some, encoding)).noise * flat.size / max(some.size, 1)
    signal = float(np.einsum("i,i", flat, flat))
    return Local(Powers(signal, clipping + rounding), clipping, low, high)


def _thinned(values: Array, encoding: Encoding) -> Array:
    """A subsample of evenly spaced values, from every channel."""
    stride = values.size // _ENOUGH_ELEMENTS
    if stride < 2 or encoding.block_size or encoding.tile:
        return values
    if encoding.axis is None:
        return values.ravel()[:: next(n for n in itertools.count(stride) if math.gcd(n, values.size) == 1)]
    across = encoding.axis - 1 if encoding.axis else 1
    return values.take(range(0, values.shape[across], stride), across) if values.ndim > 1 else values
