"""Statistics of a tensor's slices, and the test that tells a collapsed slice from one that does not matter.

A tensor has one scale for all its values, and its largest values decide its SQNR. So its small channels can
round to zero while the SQNR stays high. That is harmless for a dead or nearly constant channel, an improbable
class, or a few weak channels among hundreds. It is a fault for a detector's scores beside its boxes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from htpflow.accuracy.evidence import Slice, Verdict
from htpflow.model.masks import MASK_MAGNITUDE, is_masked
from htpflow.model.sqnr import BEST_DB, WORST_DB
from htpflow.model.tensors import Array

# A slice with fewer values, such as one logit of a few samples, says nothing.
FEWEST_VALUES = 4
# Below this, half of a slice's power is noise.
_LOST_DB = 3
# A slice that varies by less than this share of its size is nearly constant, and only its size counts.
_NEARLY_CONSTANT = 0.1
# Values from 0 up to this are taken for improbable classes.
IMPROBABLE = 0.05
# A slice that varies by this much is of ordinary size. Models are trained towards outputs of about 1.
_ORDINARY_SPAN = 0.1
# A smaller slice is dead if it is also under this share of the tensor's largest value.
_DEAD = 1e-4
# A slice is hidden in the average if another varies this many times as much.
_DWARFED = 32
# With so few channels, each is taken to have a meaning of its own.
_FEW_CHANNELS = 16
_MOST_RUNS = 4


@dataclass(frozen=True)
class Moments:
    """Sums over each slice of a float tensor and its quantized form. Adding them pools samples.

    Attributes:
        sums: By row: the count, the zeros, the values, their squares, the errors and their squares.
        lows: By row: the lowest float value, and the lowest quantized one. `highs` is alike.
    """

    sums: Array
    lows: Array
    highs: Array

    @classmethod
    def of(cls, exact: Array, actual: Array, axis: int | None = None) -> "Moments":
        """One slice for each index along `axis`, or else one for the whole."""
        exact, actual = (_rows(each, axis) for each in _without_masks(exact, actual))
        errors = actual - exact
        sums = (
            np.full(len(exact), exact.shape[1]),
            exact.shape[1] - np.count_nonzero(exact, 1),
            *(
                total
                for each in (exact, errors)
                for total in (each.sum(1), np.einsum("ij,ij->i", each, each))
            ),
        )
        lows, highs = np.array([exact.min(1), actual.min(1)]), np.array([exact.max(1), actual.max(1)])
        return cls(np.array(sums), lows, highs)

    def __add__(self, other: "Moments") -> "Moments":
        lows, highs = np.minimum(self.lows, other.lows), np.maximum(self.highs, other.highs)
        return Moments(self.sums + other.sums, lows, highs)

    @property
    def count(self) -> int:
        return int(self.sums[0, 0])

    @property
    def span(self) -> Array:
        return np.asarray(self.highs[0] - self.lows[0])

    @property
    def magnitude(self) -> Array:
        return np.asarray(np.maximum(self.highs[0], -self.lows[0]))

    @property
    def varies(self) -> Array:
        return np.asarray(self.span > self.magnitude / 256)

    @property
    def improbable(self) -> Array:
        return np.asarray((self.lows[0] >= 0) & (self.highs[0] <= IMPROBABLE))

    @property
    def sqnr_db(self) -> Array:
        return _db(self.sums[3], self.sums[5])

    @property
    def kept_db(self) -> Array:
        """Each slice's SQNR, or that of its variation about the mean if that is lower."""
        count, _, total, squares, error, error_squares = self.sums
        centred = _db(squares - total**2 / count, error_squares - error**2 / count)
        nearly_constant = self.span <= _NEARLY_CONSTANT * self.magnitude
        return np.where(nearly_constant, self.sqnr_db, np.minimum(self.sqnr_db, centred))

    @property
    def live(self) -> Array:
        """The slices that hold a signal: not dead, constant, improbable, or nearly all zeros."""
        is_dead = (self.span < _ORDINARY_SPAN) & (self.span < _DEAD * self.magnitude.max())
        is_sparse = self.sums[1] > 0.9 * self.sums[0]
        return np.asarray(
            self.varies & ~(is_dead | is_sparse | self.improbable) & (self.count >= FEWEST_VALUES)
        )


def judge_channels(moments: Moments) -> tuple[Verdict, Array]:
    """The verdict on the slices along one axis, and the indices of those that are lost."""
    live, span = moments.live, moments.span
    # Quantized to one value, though it is too large for a step to explain that: clipped, or beside a mask.
    is_flat = (moments.lows[1] == moments.highs[1]) & (64 * span >= moments.magnitude.max())
    lost = live & (moments.kept_db < _LOST_DB) & (is_flat | (_DWARFED * span <= span.max()))
    count, ordinary, every = lost.sum(), (lost & (span >= _ORDINARY_SPAN)).sum(), live.sum()
    are_few = every <= _FEW_CHANNELS
    verdict: Verdict = "kept"
    if count and ((are_few and ordinary) or 2 * ordinary >= every or 4 * count >= 3 * every):
        verdict = "lost"
    elif count and (are_few or 4 * ordinary >= every):
        verdict = "doubtful"
    return verdict, np.flatnonzero(lost)


def lost_channels(name: str, pairs: Callable[[], Iterable[tuple[Array, Array]]]) -> Slice | None:
    """The collapsed channels along the first axis that has any.

    `pairs` gives each sample, in float and quantized.
    """
    shape = next(iter(pairs()))[0].shape
    for axis in axes_of(shape):
        moments = reduce(add, (Moments.of(exact, actual, axis) for exact, actual in pairs()))
        verdict, indices = judge_channels(moments)
        if verdict == "lost":
            return channel_slice(name, len(shape), axis, indices, moments, verdict)
    return None


def channel_slice(
    name: str, rank: int, axis: int, indices: Array, moments: Moments, verdict: Verdict
) -> Slice:
    figures = moments.sqnr_db if verdict == "kept" else moments.kept_db
    return Slice(
        output=name,
        tensor=name,
        index=_subscript(rank, axis, indices.tolist()),
        concat=None,
        sqnr_db=round(float(np.median(figures[indices])), 2),
        span=[float(moments.lows[0, indices].min()), float(moments.highs[0, indices].max())],
        step=None,
        verdict=verdict,
    )


def axes_of(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1 and 0 not in shape]


def _subscript(rank: int, axis: int, indices: Sequence[int]) -> str:
    """An index in NumPy's notation: "[:, 4:84, :]". Scattered indices are listed in brackets."""
    runs = [str(start) if stop == start + 1 else f"{start}:{stop}" for start, stop in _runs(indices)]
    shown = ", ".join(runs[:_MOST_RUNS]) + (", ..." if len(runs) > _MOST_RUNS else "")
    chosen = shown if len(runs) == 1 else f"[{shown}]"
    return f"[{', '.join(chosen if each == axis else ':' for each in range(rank))}]"


def _runs(indices: Sequence[int]) -> Iterator[tuple[int, int]]:
    for run in np.split(np.asarray(indices), np.flatnonzero(np.diff(indices) != 1) + 1):
        yield int(run[0]), int(run[-1]) + 1


def _without_masks(exact: Array, actual: Array) -> tuple[Array, Array]:
    """Masked and infinite positions become zeros in both."""
    ignored = ~np.isfinite(exact)
    if is_masked(float(exact.min(initial=0, where=~ignored)), float(exact.max(initial=0, where=~ignored))):
        ignored |= (exact <= -MASK_MAGNITUDE) & (exact == exact.min(where=~ignored, initial=0))
    if ignored.any() or not np.isfinite(actual).all():
        return np.where(ignored, 0, exact), np.where(ignored, 0, np.nan_to_num(actual))
    return exact, actual


def _rows(values: Array, axis: int | None) -> Array:
    moved = values.reshape(1, -1) if axis is None else np.moveaxis(values, axis, 0)
    return np.ascontiguousarray(moved, np.float64).reshape(len(moved), -1)


def _db(signal: Array, noise: Array) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        figures = 10 * np.log10(np.maximum(signal, 0) / noise)
    return np.where(noise <= 0, BEST_DB, figures).clip(WORST_DB, BEST_DB)
