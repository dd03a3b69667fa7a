"""What calibration keeps of a tensor, and how each method chooses a range from that.

Histogram bins are the leading bits of each float32. They are the same for all data, and counts are integers,
so merging is exact and gives the same result in any order.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from htpflow.model.tensors import Array
from htpflow.quantization.calibration.ranges import Range
from htpflow.quantization.encoding import Span

# Sign, exponent and 6 bits of mantissa: no bin is wider than 1.6% of its values.
_SHIFT = 17
_BINS = 1 << (32 - _SHIFT)
_CHUNK_ELEMENTS = 1 << 16
_SHRINKS = np.geomspace(1, 1 / 256, 97)


@dataclass(frozen=True)
class Statistics:
    """The statistics of all tensors, over one sample or several.

    Attributes:
        extremes: Each tensor's minimum and maximum.
        bins: The bins that are not empty, ascending, as tensor number * bins per tensor + bin.
    """

    extremes: Array
    bins: Array
    counts: Array

    def merged(self, other: "Statistics") -> "Statistics":
        lows = np.minimum(self.extremes[:, 0], other.extremes[:, 0])
        highs = np.maximum(self.extremes[:, 1], other.extremes[:, 1])
        bins, counts = np.concatenate([self.bins, other.bins]), np.concatenate([self.counts, other.counts])
        order = np.argsort(bins, kind="stable")
        starts = np.flatnonzero(np.diff(bins[order], prepend=-1))
        return Statistics(
            np.stack([lows, highs], 1), bins[order][starts], np.add.reduceat(counts[order], starts)
        )

    def to_bytes(self) -> bytes:
        stream = io.BytesIO()
        for array in (self.extremes, self.bins, self.counts):
            dtype = array.dtype if array.dtype.kind == "f" else np.min_scalar_type(array.max(initial=0))
            np.save(stream, array.astype(dtype))
        return stream.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Statistics":
        stream = io.BytesIO(data)
        return cls(np.load(stream), np.load(stream).astype(np.int64), np.load(stream).astype(np.int64))

    def range(self, tensor: int, method: str, percentile: float) -> Range:
        # Adding zero turns -0.0, which depends on the order of the samples, into 0.0.
        low, high = (float(end) + 0.0 for end in self.extremes[tensor])
        own = slice(*np.searchsorted(self.bins, [tensor * _BINS, (tensor + 1) * _BINS]))
        bins, counts = self.bins[own] % _BINS, self.counts[own]
        if method == "minmax" or not bins.size:
            return Range((low, high))
        edges = _edges()[bins].clip(low, high)
        order = np.argsort(edges.sum(axis=1), kind="stable")
        edges, counts = edges[order], counts[order]
        if method == "percentile":
            return Range((low, high), dict.fromkeys((8, 16), _percentile_span(edges, counts, percentile)))
        return Range((low, high), {bits: _least_error_span(edges, counts, bits) for bits in (8, 16)})


def measure(tensors: Sequence[Array], *, histograms: bool) -> Statistics:
    ends = [(tensor.min(), tensor.max()) if tensor.size else (0, 0) for tensor in tensors]
    extremes = np.array(ends, np.float32).reshape(-1, 2)
    bins, counts = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
    for number, tensor in enumerate(tensors if histograms else ()):
        bits = tensor.astype(np.float32, copy=False).reshape(-1).view(np.uint32)
        histogram = np.zeros(_BINS, np.int64)
        for start in range(0, bits.size, _CHUNK_ELEMENTS):
            histogram += np.bincount(bits[start : start + _CHUNK_ELEMENTS] >> _SHIFT, minlength=_BINS)
        filled = np.flatnonzero(histogram)
        bins.append(filled + number * _BINS)
        counts.append(histogram[filled])
    return Statistics(extremes, np.concatenate(bins), np.concatenate(counts))


@cache
def _edges() -> Array:
    """The lowest and the highest value of each bin."""
    first = np.arange(_BINS, dtype=np.uint32) << _SHIFT
    with np.errstate(invalid="ignore"):
        return np.sort(np.stack([first, first + (1 << _SHIFT) - 1], 1).view(np.float32).astype(np.float64))


def _percentile_span(edges: Array, counts: Array, percentile: float) -> Span:
    """Each tail loses at most (100 - percentile)% of the values."""
    spare = counts.sum() * (100 - percentile) / 100
    first = np.searchsorted(counts.cumsum(), spare, "right")
    last = np.searchsorted(counts[::-1].cumsum(), spare, "right")
    return float(edges[first, 0]) + 0.0, float(edges[-1 - last, 1]) + 0.0


def _least_error_span(edges: Array, counts: Array, bits: int) -> Span:
    """The range with the least squared error: it trades clipping the outliers against rounding the rest."""
    values = edges.mean(axis=1)
    lows, highs = min(edges[0, 0], 0) * _SHRINKS, max(edges[-1, 1], 0) * _SHRINKS
    below = (np.square(np.maximum(lows[:, None] - values, 0)) * counts).sum(axis=1)
    above = (np.square(np.maximum(values - highs[:, None], 0)) * counts).sum(axis=1)
    # Every encoding holds zero exactly, so the many zeros after a Relu have no rounding noise.
    rounded = counts[np.abs(values) > np.finfo(np.float32).tiny].sum()
    noise = rounded * np.square((highs - lows[:, None]) / ((1 << bits) - 1)) / 12
    low, high = np.unravel_index(np.argmin(below[:, None] + above + noise), noise.shape)
    return float(lows[low]) + 0.0, float(highs[high]) + 0.0
