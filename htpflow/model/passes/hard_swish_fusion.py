"""Fuses HardSwish as exports before opset 14 spell it. In fp16, HTP refuses that form."""

import onnx_ir as ir
from numpy import isclose

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import Pattern, Replacement, Rule, attribute, require


class HardSwishFusion(Rule):
    def patterns(self) -> list[Pattern]:
        return [
            lambda op, x: op.Mul(x, op.HardSigmoid(x, _outputs=["gate"])),
            lambda op, x: op.Mul(op.HardSigmoid(x, _outputs=["gate"]), x),
        ]

    def rewrite(self, op: Builder, node: ir.Node, x: ir.Value, gate: ir.Value) -> Replacement:
        sigmoid = gate.producer()
        assert sigmoid is not None
        slope, middle = attribute(sigmoid, "alpha", 0.2), attribute(sigmoid, "beta", 0.5)
        require(isclose(slope, 1 / 6, rtol=1e-3) and middle == 0.5)
        return [op.HardSwish(x)]


run = HardSwishFusion.run
