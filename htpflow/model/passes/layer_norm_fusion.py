"""LayerNormalization, spelt out, to one node. Quantized one by one, the squares lose the small values."""

from typing import Any

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.norms import continues, is_weight, normalisations, require_last_axis
from htpflow.model.passes.rule import Pattern, Replacement, Rule, require, scalar, shape


def _patterns(normalise: Pattern) -> list[Pattern]:
    def plain(op: Any, x: Any, mean_axes: Any, axes: Any, epsilon: Any) -> Any:
        return normalise(op, op.Sub(x, op.ReduceMean(x, mean_axes, _outputs=["mean"])), axes, epsilon)

    def scaled(op: Any, x: Any, mean_axes: Any, axes: Any, epsilon: Any, scale: Any) -> Any:
        return op.Mul(plain(op, x, mean_axes, axes, epsilon), scale)

    def shifted(op: Any, x: Any, mean_axes: Any, axes: Any, epsilon: Any, scale: Any, bias: Any) -> Any:
        return op.Add(scaled(op, x, mean_axes, axes, epsilon, scale), bias)

    return [shifted, scaled, plain]


class LayerNormFusion(Rule):
    def patterns(self) -> list[Pattern]:
        return [pattern for normalise in normalisations() for pattern in _patterns(normalise)]

    def rewrite(self, op: Builder, node: ir.Node, x: ir.Value, **bound: ir.Value) -> Replacement:
        scale, bias = bound.get("scale"), bound.get("bias")
        require_last_axis(bound["mean"])
        require_last_axis(bound["mean_square"])
        require(all(is_weight(each, x) for each in (scale, bias) if each))
        require(bias or not continues(node, "Add" if scale else "Mul"))
        epsilon = scalar(bound["epsilon"])
        return [op.LayerNormalization(x, scale or np.ones(shape(x)[-1]), bias, axis=-1, epsilon=epsilon)]


run = LayerNormFusion.run
