"""Resize in the forms that HTP refuses or computes wrongly, AffineGrid and DeformConv.

HTP takes a Resize's scales from its shapes, and ignores `nearest_mode`. Whether that matters is found by
resizing along each axis on the CPU, as the node asks and as HTP would.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from htpflow.model.graph import attributes_of
from htpflow.model.passes.decompositions.base import Decomposition, Emitter, evaluate, require_size, setting
from htpflow.model.passes.rule import attribute, inputs, require, shape
from htpflow.model.tensors import Array

_MAPPING = "coordinate_transformation_mode"
_ROUNDING = "nearest_mode"
_INTERPOLATED = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
# The rounding that HTP's nearest-neighbour kernel has with each mapping.
_HTP_ROUNDING = {
    "asymmetric": "floor",
    "half_pixel": "round_prefer_ceil",
    "pytorch_half_pixel": "round_prefer_ceil",
    "align_corners": "round_prefer_ceil",
}


@dataclass(frozen=True)
class _Line:
    """A Resize along one axis, from `before` to `after` elements. `scale` is None if the size is given."""

    attributes: dict[str, Any]
    before: int
    after: int
    scale: float | None = None
    roi: tuple[float, float] = (0, 1)

    def apply(self, rows: Array) -> Array:
        roi = np.array([0, self.roi[0], 1, self.roi[1]], np.float32)
        scale = self.scale
        if scale and int(np.float32(scale) * np.float32(self.before)) < self.after:
            # keep_aspect_ratio_policy rounded the size up. A longer input gives the last result too.
            mapping = self.attributes.get(_MAPPING, "half_pixel")
            require(mapping in _INTERPOLATED, "its keep_aspect_ratio_policy rounds a size up")
            if mapping == "align_corners" or (mapping, self.after) == ("pytorch_half_pixel", 1):
                scale = None  # These depend on the sizes alone.
            else:
                rows = np.pad(rows, ((0, 0), (0, math.ceil(1 / scale))), "edge")
        scales = None if scale is None else np.array([1, scale], np.float32)
        sizes = np.array([len(rows), self.after]) if scales is None else None
        result = evaluate("Resize", [rows.astype(np.float32), roi, scales, sizes], self.attributes)
        require(result.shape[1] >= self.after, "ONNX Runtime gives it another size than its shape says")
        return result[:, : self.after]

    def sources(self) -> Array:
        """In nearest mode, the element that each result copies. -1 is outside the region of interest."""
        return self.apply(np.arange(1, self.before + 1)[None]).ravel().astype(np.int64) - 1

    def weights(self) -> Array:
        """The matrix from the input to the result, as [after, before]."""
        require_size(self.before, max(self.before, self.after))
        return self.apply(np.eye(self.before)).T


def _lines(node: ir.Node) -> dict[int, _Line]:
    """A `_Line` for each axis whose size changes."""
    x, roi, scales, sizes = inputs(node, 4)
    before, after = shape(x), shape(node.outputs[0])
    axes = [axis % len(before) for axis in attribute(node, "axes", range(len(before)))]
    factors = setting(scales, "scales") or [None] * len(axes)
    if sizes is not None and (policy := attribute(node, "keep_aspect_ratio_policy", "stretch")) != "stretch":
        ratios = [size / before[axis] for size, axis in zip(setting(sizes, "sizes"), axes, strict=True)]
        factors = [min(ratios) if policy == "not_larger" else max(ratios)] * len(axes)
    crops = attribute(node, _MAPPING) == "tf_crop_and_resize"
    regions = np.reshape(setting(roi, "roi"), (2, -1)).T.tolist() if crops else [(0, 1)] * len(axes)
    dropped = ("axes", "keep_aspect_ratio_policy", "extrapolation_value")
    attributes = attributes_of(node, without=dropped)
    return {
        axis: _Line(attributes, before[axis], after[axis], factor, (start, end))
        for axis, factor, (start, end) in zip(axes, factors, regions, strict=True)
        if before[axis] != after[axis] or factor not in (None, 1) or (start, end) != (0, 1)
    }


def _resize(op: Emitter, node: ir.Node) -> ir.Value:
    [x], lines = inputs(node, 1), _lines(node)
    is_spatial = 3 <= len(shape(x)) <= 5 and all(axis >= 2 for axis in lines)
    is_nearest = attribute(node, "mode", "nearest") == "nearest"
    result = (_nearest if is_nearest else _interpolated)(op, node, lines, is_spatial)
    if attribute(node, _MAPPING) != "tf_crop_and_resize":
        return result
    inside = np.ones([1] * len(shape(x)), bool)
    for axis, line in lines.items():
        inside = inside & (line.apply(np.ones((1, line.before))) > 0.5).reshape(
            -1, *[1] * (inside.ndim - 1 - axis)
        )
    return result if inside.all() else op.Where(inside, result, attribute(node, "extrapolation_value", 0.0))


def _nearest(op: Emitter, node: ir.Node, lines: dict[int, _Line], is_spatial: bool) -> ir.Value:
    [x], sources = inputs(node, 1), {axis: line.sources() for axis, line in lines.items()}
    mapping, rounding = (
        attribute(node, _MAPPING, "half_pixel"),
        attribute(node, _ROUNDING, "round_prefer_floor"),
    )

    def htp_agrees(mapping: str) -> bool:
        attributes = {_MAPPING: mapping, _ROUNDING: _HTP_ROUNDING[mapping]}
        # With a batch, the kernel is wrong at scales that are not whole.
        fits = shape(x)[0] == 1 or all(line.after % line.before == 0 for line in lines.values())
        return (
            is_spatial
            and fits
            and all(
                np.array_equal(sources[axis], _Line(attributes, line.before, line.after).sources())
                for axis, line in lines.items()
            )
        )

    if len(shape(x)) == 4:
        accepted = mapping in _HTP_ROUNDING and (mapping != "asymmetric" or rounding == "floor")
    else:
        accepted = (mapping, rounding) == ("asymmetric", "floor")
    require(not (accepted and htp_agrees(mapping)))
    if htp_agrees("asymmetric"):
        return op.Resize(
            x, None, None, shape(node.outputs[0]), **{_MAPPING: "asymmetric", _ROUNDING: "floor"}
        )
    result: ir.Value = x
    for axis, indices in sources.items():
        result = op.take(result, axis, indices.clip(min=0))
    return result


def _interpolated(op: Emitter, node: ir.Node, lines: dict[int, _Line], is_spatial: bool) -> ir.Value:
    """Resize as a weighted sum of a few gathered taps. A MatMul would round the weights to 8 bits."""
    [x], is_cubic = inputs(node, 1), attribute(node, "mode") == "cubic"

    def htp_agrees(line: _Line) -> bool:
        if line.after == 1 and attribute(node, _MAPPING) == "pytorch_half_pixel":
            return False
        if line.scale is None or math.isclose(line.scale * line.before, line.after, rel_tol=1e-6):
            return True
        # The provider refuses a cubic Resize whose scales are not those of its shapes.
        return not is_cubic and np.allclose(line.weights(), replace(line, scale=None).weights(), atol=1e-4)

    filters = attribute(node, "antialias") or (is_cubic and attribute(node, "exclude_outside"))
    accepted = is_spatial and attribute(node, _MAPPING, "half_pixel") in _INTERPOLATED and not filters
    if accepted and all(map(htp_agrees, lines.values())):
        require(len(shape(x)) == 5)
        op.keep_at("8-bit", "16-bit")  # In fp16 the kernel for three axes is wrong.
    result: ir.Value = x
    for axis, line in lines.items():
        weights, dims = line.weights(), shape(result)
        places = np.argsort(weights == 0, axis=1, kind="stable")[
            :, : max((weights != 0).sum(axis=1).max(), 1)
        ]
        taps = op.Gather(op.around(result, axis), places, axis=1)
        total = op.ReduceSum(op.Mul(taps, np.take_along_axis(weights, places, axis=1)[..., None]), [2])
        result = op.reshape(total, (*dims[:axis], line.after, *dims[axis + 1 :]))
    return result


def _affine_grid(op: Emitter, node: ir.Node) -> ir.Value:
    """Decompose AffineGrid into a sum over the axes, since a MatMul would round the coordinates to 8 bits."""
    theta, size = inputs(node, 2)
    batch, _, *space = setting(size, "size")
    rank = len(space)
    columns = (op.reshape(each, (batch, *[1] * rank, rank)) for each in op.split(theta, 2, [1] * (rank + 1)))
    *factors, grid = columns
    for trailing, (factor, length) in enumerate(zip(factors, reversed(space), strict=True), 1):
        edge = 1 if attribute(node, "align_corners") else 1 - 1 / length
        grid = op.Add(op.Mul(factor, np.linspace(-edge, edge, length).reshape(-1, *[1] * trailing)), grid)
    return grid


def _deform_conv(op: Emitter, node: ir.Node) -> ir.Value:
    """GridSample fetches every tap, and a 1x1 Conv weighs them."""
    x, weight, offsets, bias, mask = inputs(node, 5)
    require(len(shape(x)) == 4, "only two spatial axes are supported")
    (batch, channels, *image), (filters, depth, *kernel) = shape(x), shape(weight)
    result, taps = shape(node.outputs[0])[2:], math.prod(kernel)
    planes, area = batch * attribute(node, "offset_group", 1), math.prod(result)
    strides, dilations = (np.array(attribute(node, name, [1, 1])) for name in ("strides", "dilations"))
    starts = np.indices(result).reshape(2, -1).T * strides - attribute(node, "pads", [0, 0])[:2]
    places = starts + (np.indices(kernel).reshape(2, -1).T * dilations)[:, None]
    # GridSample wants (x, y) from -1 to 1, and the offsets are (y, x) in pixels.
    moves = op.Transpose(op.reshape(offsets, (planes, taps, 2, area)), perm=[0, 1, 3, 2])
    pixel = 2 / np.array(image[::-1])
    grid = op.Add(op.Mul(op.take(moves, 3, np.array([1, 0])), pixel), (places[..., ::-1] + 0.5) * pixel - 1)
    samples = op.GridSample(op.reshape(x, (planes, batch * channels // planes, *image)), grid)
    if mask is not None:
        samples = op.Mul(samples, op.reshape(mask, (planes, 1, taps, area)))
    columns = op.reshape(samples, (batch, channels * taps, *result))
    flat = op.reshape(weight, (filters, depth * taps, 1, 1))
    return op.Conv(columns, flat, bias, group=attribute(node, "group", 1))


class Resampling(Decomposition):
    functions: ClassVar = {"AffineGrid": _affine_grid, "DeformConv": _deform_conv, "Resize": _resize}
