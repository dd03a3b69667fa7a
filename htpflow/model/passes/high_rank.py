"""Computes at a lower rank what HTP refuses at a high one, by merging axes that an operator treats alike.

Each operator is put between two Reshapes. Where those meet, the tensor of high rank between them drops out.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

import onnx_ir as ir

from htpflow.model.graph import attributes_of
from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import (
    Pattern,
    Replacement,
    Rule,
    any_node,
    attribute,
    constant,
    inputs,
    is_used,
    require,
    shape,
)
from htpflow.model.ranks import MAX_RANK, rank_limit
from htpflow.model.topology import Shape

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
_ELEMENTWISE = (
    "Abs", "Add", "And", "Atan", "Cast", "Ceil", "Clip", "Cos", "Div", "Elu", "Equal", "Exp", "Floor", "Gelu",
    "Greater", "GreaterOrEqual", "HardSigmoid", "HardSwish", "Identity", "LeakyRelu", "Less", "LessOrEqual",
    "Log", "Max", "Min", "Mul", "Neg", "Not", "Or", "Pow", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign",
    "Sin", "Softplus", "Sqrt", "Sub", "Tanh", "Where", "Xor",
)  # fmt: skip
_ALONG_AXIS = {"Softmax": -1, "LogSoftmax": -1, "LpNormalization": -1, "Concat": 0}
_REDUCTIONS = ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum")


class HighRank(Rule):
    def patterns(self) -> list[Pattern]:
        return any_node(*_RESHAPES, *_LOWERINGS, "Split")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        values = filter(None, (*node.inputs, *node.outputs))
        require(any(len(value.shape or ()) > rank_limit(node.op_type) for value in values))
        require(not _is_quantized(node))
        dims = shape(node.outputs[0])
        if node.op_type == "Split":
            return [
                op.reshape(new, shape(old)) for new, old in zip(_split(op, node), node.outputs, strict=True)
            ]
        if node.op_type not in _RESHAPES:
            return [op.reshape(_LOWERINGS[node.op_type](op, node), dims)]
        [x] = inputs(node, 1)
        require(_before_reshapes(x) is not x)
        return [_view(op, x, dims)]


def _is_quantized(node: ir.Node) -> bool:
    """Whether the node is in QDQ form.

    Its Q and DQ nodes would keep their rank, and the compiler fuses some as is.
    """
    makers = (value.producer() for value in node.inputs if value)
    return any(maker and maker.op_type == "DequantizeLinear" for maker in makers)


def _before_reshapes(x: ir.Value) -> ir.Value:
    while len(x.shape or ()) > MAX_RANK and (node := x.producer()) and node.op_type in _RESHAPES:
        [x] = inputs(node, 1)
    return x


def _view(op: Builder, x: ir.Value, dims: Sequence[int]) -> ir.Value:
    return op.reshape(_before_reshapes(x), dims)


def _again(op: Builder, node: ir.Node, *operands: Any, **changes: Any) -> ir.Value:
    attributes = attributes_of(node) | changes
    return op.node(node.op_type, *operands, name=node.name, **attributes)


def _runs(dims: Shape, kinds: Sequence[object]) -> list[list[int]]:
    """Group neighbouring axes of one kind. Axes of size 1 are left out."""
    axes = [axis for axis, size in enumerate(dims) if size != 1] or [0]
    return [list(run) for _, run in groupby(axes, kinds.__getitem__)]


def _merged(dims: Shape, runs: list[list[int]]) -> list[int]:
    return [math.prod(dims[axis] for axis in run) for run in runs]


def _broadcast(dims: Shape, operands: list[Shape], limit: int = MAX_RANK) -> list[list[int]]:
    """The result's shape and each operand's, with the axes merged that broadcast alike."""
    padded = [(1,) * (len(dims) - len(each)) + each for each in operands]
    runs = _runs(dims, [[each[axis] == 1 for each in padded] for axis in range(len(dims))])
    require(len(runs) <= limit)
    if len(runs) == 1 < len(runs[0]) and limit == MAX_RANK:
        runs = [runs[0][:-1], runs[0][-1:]]  # HTP vectorises over the last axis, and tiles over the others.
    return [_merged(each, runs) for each in (dims, *padded)]


def _elementwise(op: Builder, node: ir.Node) -> ir.Value:
    tensors = [value for value in node.inputs if value and shape(value)]
    _, *shapes = _broadcast(shape(node.outputs[0]), [shape(value) for value in tensors])
    require(len(shapes[0]) <= rank_limit(node.op_type))
    views = {value: _view(op, value, dims) for value, dims in dict(zip(tensors, shapes, strict=True)).items()}
    return _again(op, node, *(value and views.get(value, value) for value in node.inputs))


def _expand(op: Builder, node: ir.Node) -> ir.Value:
    [x] = inputs(node, 1)
    after, before = _broadcast(shape(node.outputs[0]), [shape(x)])
    return _again(op, node, _view(op, x, before), after)


def _matmul(op: Builder, node: ir.Node) -> ir.Value:
    a, b = inputs(node, 2)
    require(min(len(shape(a)), len(shape(b))) >= 2)
    _, *batches = _broadcast(shape(node.outputs[0])[:-2], [shape(a)[:-2], shape(b)[:-2]], MAX_RANK - 2)
    require(len(batches[0]) + 2 < len(shape(node.outputs[0])))
    views = [
        x if len(shape(x)) == 2 else _view(op, x, (*batch, *shape(x)[-2:]))
        for x, batch in zip((a, b), batches, strict=True)
    ]
    return _again(op, node, *views)


def _layer_norm(op: Builder, node: ir.Node) -> ir.Value:
    x, *weights = inputs(node, len(node.inputs))
    dims = shape(x)
    require(attribute(node, "axis", -1) in (-1, len(dims) - 1) and not any(map(is_used, node.outputs[1:])))
    require(all(len(weight.shape or ()) <= 1 for weight in weights if weight))
    return _again(op, node, _view(op, x, (dims[0], math.prod(dims[1:-1]), dims[-1])), *weights, axis=-1)


def _around(op: Builder, x: ir.Value, axis: int) -> ir.Value:
    dims = shape(x)
    axis %= len(dims)
    return _view(op, x, (math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])))


def _along_axis(op: Builder, node: ir.Node) -> ir.Value:
    axis = attribute(node, "axis", _ALONG_AXIS[node.op_type])
    return _again(op, node, *(_around(op, x, axis) for x in filter(None, node.inputs)), axis=1)


def _gather(op: Builder, node: ir.Node) -> ir.Value:
    x, indices = inputs(node, 2)
    flat = _view(op, indices, [math.prod(shape(indices))])
    return _again(op, node, _around(op, x, attribute(node, "axis", 0)), flat, axis=1)


def _slice(op: Builder, node: ir.Node) -> ir.Value:
    """One axis at a time."""
    x, starts, ends, axes, steps = inputs(node, 5)
    dims, result, count = list(shape(x)), shape(node.outputs[0]), len(constant(starts))
    x = _before_reshapes(x)
    for start, end, axis, step in zip(
        constant(starts),
        constant(ends),
        constant(axes) % len(dims) if axes else range(count),
        constant(steps) if steps else [1] * count,
        strict=True,
    ):
        x = op.reshape(x, (math.prod(dims[:axis]), dims[axis], math.prod(dims[axis + 1 :])))
        x, dims[axis] = op.Slice(x, [start], [end], [1], [step]), result[axis]
    return x


def _split(op: Builder, node: ir.Node) -> list[ir.Value]:
    [x] = inputs(node, 1)
    axis = attribute(node, "axis", 0)
    sizes = [shape(part)[axis] for part in node.outputs]
    x, ends = _around(op, x, axis), accumulate(sizes)
    return [op.Slice(x, [end - size], [end], [1]) for size, end in zip(sizes, ends, strict=True)]


def _tile(op: Builder, node: ir.Node) -> ir.Value:
    """One axis at a time."""
    x, repeats = inputs(node, 2)
    dims, x = list(shape(x)), _before_reshapes(x)
    for axis, times in enumerate(constant(repeats).tolist()):
        if times != 1:
            x = op.Tile(op.reshape(x, (math.prod(dims[:axis]), math.prod(dims[axis:]))), [1, times])
            dims[axis] *= times
    return x


def _reduce(op: Builder, node: ir.Node) -> ir.Value:
    x, axes = inputs(node, 2)
    dims = shape(x)
    reduced = set(constant(axes) % len(dims))
    runs = _runs(dims, [axis in reduced for axis in range(len(dims))])
    merged = [index for index, run in enumerate(runs) if run[0] in reduced]
    require(merged and len(runs) <= MAX_RANK)
    return _again(op, node, _view(op, x, _merged(dims, runs)), merged, keepdims=1)


def _transpose(op: Builder, node: ir.Node) -> ir.Value:
    [x] = inputs(node, 1)
    dims = shape(x)
    order = [axis for axis in attribute(node, "perm", range(len(dims))[::-1]) if dims[axis] != 1] or [0]
    # Axes that stay neighbours all move by the same distance.
    moves = {axis: order.index(axis) - index for index, axis in enumerate(sorted(order))}
    runs = _runs(dims, [moves.get(axis) for axis in range(len(dims))])
    sizes, perm = _merged(dims, runs), sorted(range(len(runs)), key=lambda run: order.index(runs[run][0]))
    if len(runs) <= MAX_RANK:
        return _again(op, node, _view(op, x, sizes), perm=perm)
    # Still too many: bring one axis at a time to its place, which takes rank 4.
    x, present = _before_reshapes(x), list(range(len(runs)))
    for place, axis in enumerate(perm):
        if (now := present.index(axis)) != place:
            spans = (present[:place], present[place:now], [axis], present[now + 1 :])
            x = op.Transpose(op.reshape(x, _merged(tuple(sizes), list(spans))), perm=[0, 2, 1, 3])
            present.insert(place, present.pop(now))
    return x


_LOWERINGS = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_ALONG_AXIS, _along_axis),
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "Expand": _expand,
    "Gather": _gather,
    "LayerNormalization": _layer_norm,
    "MatMul": _matmul,
    "Slice": _slice,
    "Tile": _tile,
    "Transpose": _transpose,
}


run = HighRank.run
