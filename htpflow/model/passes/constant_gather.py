"""Turns Gather, GatherND and GatherElements at evenly spaced constant indices into plain data movement.

Exporters write views this way: `as_strided`, `select`, and the indexing with which transformers builds its
masks. HTP lacks these gathers for some types and ranks, unlike Reshape, Slice, Transpose and Expand.
"""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.bypass import Bypass
from htpflow.model.passes.rule import (
    Pattern,
    Replacement,
    any_node,
    attribute,
    constant,
    inputs,
    require,
    shape,
)
from htpflow.model.tensors import Array
from htpflow.model.topology import Shape

_MAX_RANK = 5


class _Axis(NamedTuple):
    """One axis of a strided view. A stride of 0 repeats."""

    length: int
    stride: int


class ConstantGather(Bypass):
    def patterns(self) -> list[Pattern]:
        return any_node("Gather", "GatherElements", "GatherND")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        data, indices = inputs(node, 2)
        require(indices.const_value is not None and indices.const_value.size and not is_weight(data))
        dims, result = shape(data), shape(node.outputs[0])
        require(math.prod(dims))  # A Reshape reads a size of 0 as "keep this axis".
        first, last, positions = _positions(node, dims, constant(indices).astype(np.int64))
        outer, size, inner = dims[:first], math.prod(dims[first:last]), dims[last:]
        view = _strided_view(positions)
        if len(outer) + len(view) + len(inner) > _MAX_RANK:
            outer, inner = (_merged(each) for each in (outer, inner))
        require(len(outer) + len(view) + len(inner) <= _MAX_RANK)

        moving = [axis for axis in view if axis.stride] or [_Axis(1, 1)]
        order = sorted(range(len(moving)), key=lambda index: -abs(moving[index].stride))
        x = _sliced(op, data, outer, size, inner, int(positions[0]), [moving[index] for index in order])
        if order != sorted(order):
            middle = len(outer) + np.argsort(order)
            perm = [*range(len(outer)), *middle.tolist(), *range(len(outer) + len(order), len(shape(x)))]
            x = _shaped(op.Transpose(x, perm=perm), [shape(x)[axis] for axis in perm])
        if not all(axis.stride for axis in view):
            x = _reshaped(op, x, (*outer, *(axis.length if axis.stride else 1 for axis in view), *inner))
            repeated = [*outer, *(axis.length for axis in view), *inner]
            x = _shaped(op.Expand(x, repeated), repeated)
        x = _reshaped(op, x, result)
        return [op.Identity(x) if x is data else x]


def is_weight(value: ir.Value) -> bool:
    """Whether it is a table, whose encoding may have scales along an axis that a Reshape would merge."""
    while (node := value.producer()) is not None and node.op_type in ("DequantizeLinear", "QuantizeLinear"):
        value = inputs(node, 1)[0]
    return value.const_value is not None


def _positions(node: ir.Node, dims: Shape, indices: Array) -> tuple[int, int, Array]:
    """The span of axes that the node indexes, and the flat positions that it takes within them."""
    axis = attribute(node, "axis", 0) % len(dims)
    if node.op_type == "Gather":
        first, coordinates = axis, [indices]
    elif node.op_type == "GatherElements":
        first, coordinates = 0, list(np.indices(indices.shape, sparse=True))
        coordinates[axis] = indices
    else:
        batches = np.indices(indices.shape[:-1], sparse=True)[: attribute(node, "batch_dims", 0)]
        first, coordinates = 0, [*batches, *np.moveaxis(indices, -1, 0)]
    last = first + len(coordinates)
    indexed = dims[first:last]
    require(
        all(((-size <= each) & (each < size)).all() for each, size in zip(coordinates, indexed, strict=True))
    )
    return first, last, np.ravel(np.ravel_multi_index(coordinates, indexed, mode="wrap"))


def _strided_view(positions: Array) -> list[_Axis]:
    """The fewest axes that step through `positions` from the first one, outermost first."""
    axes: list[_Axis] = []
    while len(positions) > 1:
        steps = np.diff(positions)
        length = int(np.argmax(steps != steps[0])) + 1 if (steps != steps[0]).any() else len(positions)
        require(len(positions) % length == 0 and (np.diff(positions.reshape(-1, length)) == steps[0]).all())
        axes.insert(0, _Axis(length, int(steps[0])))
        positions = positions[::length]
    return axes or [_Axis(1, 1)]


def _sliced(
    op: Builder, data: ir.Value, outer: Shape, size: int, inner: Shape, offset: int, view: list[_Axis]
) -> ir.Value:
    """Split the indexed axis into one for each of `view`, whose strides descend, and slice each of those."""
    pitches = [size]
    for axis in view[:-1]:
        pitches.append(math.gcd(pitches[-1], axis.stride))
    pitches.append(1)
    split = [pitches[index] // pitches[index + 1] for index in range(len(view))]
    cuts = []
    for index, (axis, start) in enumerate(zip(view, np.unravel_index(offset, split), strict=True)):
        step = axis.stride // pitches[index + 1]
        final = int(start) + (axis.length - 1) * step
        require(0 <= final < split[index])  # Overlapping windows are no slice.
        if (axis.length, step) != (split[index], 1):
            # Going backwards, an end of -1 would mean the last element.
            end = final + 1 if step > 0 else final - 1 - split[index]
            cuts.append((int(start), end, len(outer) + index, step))
    x = _reshaped(op, data, (*outer, *split, *inner))
    if not cuts:
        return x
    return _shaped(op.Slice(x, *zip(*cuts, strict=True)), [*outer, *(axis.length for axis in view), *inner])


def _merged(dims: Shape) -> Shape:
    return (math.prod(dims),) if math.prod(dims) > 1 else ()


def _reshaped(op: Builder, x: ir.Value, dims: Shape) -> ir.Value:
    """Reshape a value, merging with a Reshape before it."""
    if op.nodes and op.nodes[-1].op_type == "Reshape":
        last = op.nodes.pop()
        x = inputs(last, 1)[0]
        last.replace_input_with(0, None)
    return x if shape(x) == dims else op.reshape(x, dims)


def _shaped(x: ir.Value, dims: list[int]) -> ir.Value:
    x.shape = ir.Shape(dims)
    return x


run = ConstantGather.run
