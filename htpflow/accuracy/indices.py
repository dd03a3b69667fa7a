"""Judges the outputs of ArgMax, ArgMin and TopK by the scores that their indices point to."""

import hashlib
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from htpflow.model.masks import MASK_MAGNITUDE, MASK_RATIO
from htpflow.model.proto import attributes, pb
from htpflow.model.sqnr import Powers
from htpflow.model.tensors import Array

# Which output of each op holds the indices, and its default axis.
_PICKERS = {"ArgMax": (0, 0), "ArgMin": (0, 0), "TopK": (1, -1)}
_KEEP_ORDER = {"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"}
_INTEGERS = {getattr(pb.TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)}


class Pick(NamedTuple):
    """An output that holds indices along `axis` of the tensor `scores`."""

    scores: str
    axis: int

    def candidates(self, scores: Array) -> Array:
        """The scores reshaped to three axes, with the indexed axis in the middle."""
        axis = self.axis % scores.ndim
        return scores.reshape(math.prod(scores.shape[:axis]), scores.shape[axis], -1)


def find_picks(nodes: Iterable[pb.NodeProto], outputs: Iterable[str]) -> dict[str, Pick]:
    """Those of `outputs` that are indices, at most reshaped or cast. `nodes` are in topological order."""
    picks = {}
    for node in nodes:
        if node.op_type in _PICKERS:
            position, axis = _PICKERS[node.op_type]
            picks[node.output[position]] = Pick(node.input[0], attributes(node).get("axis", axis))
        elif _keeps_indices(node) and node.input[0] in picks:
            picks[node.output[0]] = picks[node.input[0]]
    return {name: picks[name] for name in outputs if name in picks}


def _keeps_indices(node: pb.NodeProto) -> bool:
    return node.op_type in _KEEP_ORDER or (node.op_type == "Cast" and attributes(node)["to"] in _INTEGERS)


def scores_file(output: str, sample: int) -> str:
    """The file for an output's scores.

    It is not named after the tensor, whose name may not be a valid file name.
    """
    return f"scores/{sample}/{hashlib.sha256(output.encode()).hexdigest()}.npy"


def index_powers(candidates: Array, expected: Array, actual: Array) -> Powers:
    """Signal and noise power for indices, measured on the scores that they point to.

    Noise is the distance from the scores at `expected` to those at `actual`, and signal the distance to the
    median. So a near tie costs little, and a guess gives about 0 dB, however the classes are numbered.
    """
    scores = np.nan_to_num(candidates).astype(np.float64)
    count, expected, actual = scores.shape[1], _rows(scores, expected), _rows(scores, actual)
    wanted, found = (np.take_along_axis(scores, each.clip(0, count - 1), 1) for each in (expected, actual))
    if (steps := np.diff(wanted, axis=1)).min(initial=0) < 0 < steps.max(initial=0):  # A TopK in any order
        wanted, found = np.sort(wanted, 1), np.sort(found, 1)
    miss = np.abs(wanted - found)
    impossible = (actual < 0) | (actual >= count) | _repeated(actual)
    miss = np.where(impossible, np.ptp(scores, 1, keepdims=True), miss)
    # Masked candidates would inflate the signal, so they are left out.
    masked = np.abs(scores) > np.maximum(MASK_MAGNITUDE, MASK_RATIO * np.abs(wanted).max(1, keepdims=True))
    lead = wanted - np.nanmedian(np.where(masked, np.nan, scores), 1, keepdims=True)
    return Powers(float(np.square(lead).sum()), float(np.square(miss).sum()))


def unchosen_count(candidates: Array, expected: Array, actual: Array) -> int:
    """How many of `actual` are not among the `expected` of their row, in any order."""
    expected, actual = _rows(candidates, expected), _rows(candidates, actual)
    chosen, places = np.zeros(candidates.shape, bool), actual.clip(0, candidates.shape[1] - 1)
    np.put_along_axis(chosen, expected, True, 1)
    return int(np.count_nonzero(~np.take_along_axis(chosen, places, 1) | (places != actual)))


def _rows(candidates: Array, indices: Array) -> Array:
    return indices.reshape(len(candidates), -1, candidates.shape[2]).astype(np.int64)


def _repeated(indices: Array) -> Array:
    """For each row, whether it names one candidate twice."""
    return np.asarray((np.diff(np.sort(indices, 1), axis=1) == 0).any(1, keepdims=True))
