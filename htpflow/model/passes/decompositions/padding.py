"""The forms of Pad that HTP refuses, as Slices, Gathers and Concats."""

import math
from typing import ClassVar, Literal

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.decompositions.base import (
    Decomposition,
    Emitter,
    dtype,
    is_float,
    is_static,
    setting,
)
from htpflow.model.passes.rule import attribute, inputs, require, shape
from htpflow.model.tensors import Array

# An edge or reflect Pad needs its whole input in VTCM, of which no SoC has more than 8 MB.
_LARGEST_MIRRORED = 2**22


def pad_widths(node: ir.Node) -> Array:
    """A Pad's widths before and after each axis of its input, as [2, rank]."""
    x, sizes, _, axes = inputs(node, 4)
    widths = np.zeros((2, len(shape(x))), np.int64)
    widths[:, setting(axes, "axes", slice(None))] = np.reshape(setting(sizes, "pads"), (2, -1))
    return widths


def _pad(op: Emitter, node: ir.Node) -> ir.Value:
    x, _, fill, axes = inputs(node, 4)
    mode: Literal["constant", "edge", "reflect", "wrap"] = attribute(node, "mode", "constant")
    dims, widths = shape(x), pad_widths(node)
    if mode == "constant":
        has_kernel = is_static(fill)
    else:
        has_kernel = mode != "wrap" and (mode == "edge" or widths.min() >= 0)
        has_kernel = has_kernel and len(dims) <= 4 and math.prod(dims) <= _LARGEST_MIRRORED
    if has_kernel and is_float(x):
        require(axes is not None)
        return op.again(node, x, widths.ravel(), fill)
    result: ir.Value = x
    for axis, (before, after) in enumerate(widths.T.tolist()):
        require(dims[axis] + min(before, 0) + min(after, 0) > 0, "it crops all of an axis")
        result = op.span(result, axis, max(-before, 0), dims[axis] + min(after, 0))
        before, after = max(before, 0), max(after, 0)
        if mode != "constant":
            result = op.take(result, axis, np.pad(np.arange(shape(result)[axis]), (before, after), mode))
            continue
        parts = [result]
        for place, width in ((1, after), (0, before)):
            if width:
                block = [width if index == axis else size for index, size in enumerate(shape(result))]
                parts.insert(place, op.Expand(np.zeros((), dtype(x)) if fill is None else fill, block))
        result = op.concat(parts, axis)
    return result


class Padding(Decomposition):
    functions: ClassVar = {"Pad": _pad}
