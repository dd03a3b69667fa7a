"""RMSNormalization, spelt out, to one node. Quantized one by one, the squares lose the small values."""

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.norms import continues, is_weight, normalisations, require_last_axis
from htpflow.model.passes.rule import Pattern, Replacement, Rule, require, scalar, shape


def _scaled(normalise: Pattern) -> Pattern:
    return lambda op, x, axes, epsilon, scale: op.Mul(normalise(op, x, axes, epsilon), scale)


class RmsNormFusion(Rule):
    def patterns(self) -> list[Pattern]:
        return [*map(_scaled, normalisations()), *normalisations()]

    def rewrite(self, op: Builder, node: ir.Node, x: ir.Value, **bound: ir.Value) -> Replacement:
        scale = bound.get("scale")
        require_last_axis(bound["mean_square"])
        require(is_weight(scale, x) if scale else not continues(node, "Mul"))
        epsilon = scalar(bound["epsilon"])
        return [op.RMSNormalization(x, scale or np.ones(shape(x)[-1]), axis=-1, epsilon=epsilon)]


run = RmsNormFusion.run
