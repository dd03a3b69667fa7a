"""Folds a Gemm's alpha and beta, which HTP lacks, into its weight and bias."""

import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import (
    Pattern,
    Replacement,
    Rule,
    any_node,
    attribute,
    constant,
    inputs,
    require,
)


class GemmFactors(Rule):
    def patterns(self) -> list[Pattern]:
        return any_node("Gemm")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        operands = inputs(node, 3)
        factors = {1: attribute(node, "alpha", 1), 2: attribute(node, "beta", 1)}
        require(any(factor != 1 for factor in factors.values()))
        scaled = {i: constant(operands[i]) * by for i, by in factors.items() if by != 1 and operands[i]}
        for index, values in scaled.items():
            operands[index] = op.changed(operands[index], values)
        layout = {name: attribute(node, name, 0) for name in ("transA", "transB")}
        return [op.Gemm(*operands, **layout)]


run = GemmFactors.run
