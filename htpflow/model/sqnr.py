"""The ratio of signal to quantization noise."""

import math
from dataclasses import dataclass

import numpy as np

from htpflow.model.tensors import Array

# JSON has no infinity. One of these stands for no error, the other for no signal or an infinite error.
BEST_DB, WORST_DB = 200.0, -200.0
_CHUNK_ELEMENTS = 1 << 15


@dataclass(frozen=True)
class Powers:
    """Sums of squares. Adding them pools samples."""

    signal: float = 0.0
    noise: float = 0.0

    def __add__(self, other: "Powers") -> "Powers":
        return Powers(self.signal + other.signal, self.noise + other.noise)

    @property
    def db(self) -> float:
        if self.noise == 0:
            return BEST_DB
        if not (0 < self.signal < math.inf and math.isfinite(self.noise)):
            return WORST_DB
        return round(min(max(10 * (math.log10(self.signal) - math.log10(self.noise)), WORST_DB), BEST_DB), 2)


def powers(reference: Array, other: Array) -> Powers:
    """Signal and noise power.

    Elements where both hold the same infinity, as masked scores do, are left out.
    """
    reference, other, total = reference.ravel(), other.ravel(), Powers()
    for start in range(0, reference.size, _CHUNK_ELEMENTS):
        part = slice(start, start + _CHUNK_ELEMENTS)
        found = _sums(reference[part], other[part])
        if not math.isfinite(found.signal):
            counts = np.isfinite(reference[part]) | (reference[part] != other[part])
            found = _sums(reference[part][counts], other[part][counts])
        total += found
    return total


def sqnr_db(reference: Array, other: Array) -> float:
    return powers(reference, other).db


def agreement_db(expected: Array, actual: Array) -> float:
    """The SQNR between two forms of one model. NaN in both counts as equal."""
    if np.shape(expected) != np.shape(actual):
        return WORST_DB
    expected, actual = np.asarray(expected, np.float64), np.asarray(actual, np.float64)
    counts = ~(np.isnan(expected) & np.isnan(actual))
    return round(sqnr_db(expected[counts], actual[counts]), 1)


def _sums(reference: Array, other: Array) -> Powers:
    # Not np.dot: BLAS sums in an order that depends on the number of cores.
    values = reference.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        signal = float(np.einsum("i,i", values, values))
        values -= other
        return Powers(signal, float(np.einsum("i,i", values, values)))
