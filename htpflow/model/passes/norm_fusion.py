"""Fuses norms that an export writes as several operators.

Quantized one by one, the squares lose small values.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import Pattern, Replacement, Rule, attribute, constant, require, scalar, shape

_SQUARES: tuple[Pattern, ...] = (lambda op, x: op.Pow(x, 2.0), lambda op, x: op.Mul(x, x))
_DIVISIONS: tuple[Pattern, ...] = (
    lambda op, x, root: op.Div(x, root),
    lambda op, x, root: op.Mul(x, op.Reciprocal(root)),
    lambda op, x, root: op.Mul(op.Reciprocal(root), x),
    lambda op, x, root: op.Mul(x, op.Div(1.0, root)),
    lambda op, x, root: op.Mul(op.Div(1.0, root), x),
)


def _normalisations() -> Iterator[Pattern]:
    """Each way to spell x / sqrt(mean(x * x) + epsilon). The mean is bound as `mean_square`."""

    def spelling(square: Pattern, divide: Pattern) -> Pattern:
        def pattern(op: Any, x: Any, axes: Any, epsilon: Any) -> Any:
            mean = op.ReduceMean(square(op, x), axes, _outputs=["mean_square"])
            return divide(op, x, op.Sqrt(op.Add(mean, epsilon)))

        return pattern

    return (spelling(square, divide) for square, divide in product(_SQUARES, _DIVISIONS))


def _require_last_axis(mean: ir.Value) -> None:
    node = mean.producer()
    assert node
    last = len(shape(node.inputs[0])) - 1
    require(constant(node.inputs[1]).tolist() in ([-1], [last]) and attribute(node, "keepdims", 1))


def _is_weight(value: ir.Value | None, x: ir.Value) -> bool:
    """Whether it is a constant that varies along the last axis of `x` alone."""
    if value is None or value.const_value is None:
        return False
    dims = shape(value)
    return len(dims) <= len(shape(x)) and all(size == 1 for size in dims[:-1]) and dims[-1:] == shape(x)[-1:]


def _continues(node: ir.Node, op_type: str) -> bool:
    """Whether a longer pattern will match, because the only reader applies a weight with `op_type`."""
    output = node.outputs[0]
    readers = output.consumers()
    if output.is_graph_output() or [reader.op_type for reader in readers] != [op_type]:
        return False
    return any(_is_weight(value, output) for value in readers[0].inputs)


def _layer_norms(normalise: Pattern) -> list[Pattern]:
    def plain(op: Any, x: Any, mean_axes: Any, axes: Any, epsilon: Any) -> Any:
        return normalise(op, op.Sub(x, op.ReduceMean(x, mean_axes, _outputs=["mean"])), axes, epsilon)

    def scaled(op: Any, x: Any, mean_axes: Any, axes: Any, epsilon: Any, scale: Any) -> Any:
        return op.Mul(plain(op, x, mean_axes, axes, epsilon), scale)

    def shifted(op: Any, x: Any, mean_axes: Any, axes: Any, epsilon: Any, scale: Any, bias: Any) -> Any:
        return op.Add(scaled(op, x, mean_axes, axes, epsilon, scale), bias)

    return [shifted, scaled, plain]


class LayerNormFusion(Rule):
    """LayerNormalization, spelled out, to one node."""

    def patterns(self) -> list[Pattern]:
        return [pattern for normalise in _normalisations() for pattern in _layer_norms(normalise)]

    def rewrite(self, op: Builder, node: ir.Node, x: ir.Value, **bound: ir.Value) -> Replacement:
        scale, bias = bound.get("scale"), bound.get("bias")
        _require_last_axis(bound["mean"])
        _require_last_axis(bound["mean_square"])
        require(all(_is_weight(each, x) for each in (scale, bias) if each))
        require(bias or not _continues(node, "Add" if scale else "Mul"))
        epsilon = scalar(bound["epsilon"])
        return [op.LayerNormalization(x, scale or np.ones(shape(x)[-1]), bias, axis=-1, epsilon=epsilon)]


def _scaled(normalise: Pattern) -> Pattern:
    return lambda op, x, axes, epsilon, scale: op.Mul(normalise(op, x, axes, epsilon), scale)


class RmsNormFusion(Rule):
    """RMSNormalization, spelled out, to one node."""

    def patterns(self) -> list[Pattern]:
        return [*map(_scaled, _normalisations()), *_normalisations()]

    def rewrite(self, op: Builder, node: ir.Node, x: ir.Value, **bound: ir.Value) -> Replacement:
        scale = bound.get("scale")
        _require_last_axis(bound["mean_square"])
        require(_is_weight(scale, x) if scale else not _continues(node, "Mul"))
        epsilon = scalar(bound["epsilon"])
        return [op.RMSNormalization(x, scale or np.ones(shape(x)[-1]), axis=-1, epsilon=epsilon)]


# Such a floor only keeps a vector of zeros from becoming NaN, as LpNormalization does too.
_MAX_FLOOR = 1e-8
_MAX_RANK = 4
_FLOORS: tuple[Pattern, ...] = (
    lambda op, norm, floor: op.Clip(norm, floor),
    lambda op, norm, floor: op.Clip(norm, floor, None),
    lambda op, norm, floor: op.Max(norm, floor),
    lambda op, norm, floor: op.Add(norm, floor),
)


def _l2_norm(op: Any, x: Any, axes: Any) -> Any:
    return op.ReduceL2(x, axes, _outputs=["norm"])


def _floored(limit: Pattern) -> list[Pattern]:
    return [
        lambda op, x, axes, floor: op.Div(x, limit(op, _l2_norm(op, x, axes), floor)),
        lambda op, x, axes, floor, size: op.Div(x, op.Expand(limit(op, _l2_norm(op, x, axes), floor), size)),
    ]


class L2NormFusion(Rule):
    """A division by the L2 norm, as F.normalize exports it, to one node. HTP has no integer ReduceL2."""

    def patterns(self) -> list[Pattern]:
        return [
            lambda op, x, axes: op.Div(x, _l2_norm(op, x, axes)),
            *(pattern for limit in _FLOORS for pattern in _floored(limit)),
        ]

    def rewrite(self, op: Builder, node: ir.Node, x: ir.Value, **bound: ir.Value) -> Replacement:
        reduce, axes = bound["norm"].producer(), constant(bound["axes"])
        assert reduce is not None
        require(axes.size == 1 and attribute(reduce, "keepdims", 1) and shape(x) == shape(node.outputs[0]))
        require(len(shape(x)) <= _MAX_RANK)
        require("floor" not in bound or 0 <= scalar(bound["floor"]) <= _MAX_FLOOR)
        return [op.LpNormalization(x, axis=int(axes.item()) % len(shape(x)), p=2)]
