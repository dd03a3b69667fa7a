"""Fuses activations that an export spells out."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import Pattern, Replacement, Rule, attribute, require, require_near, shape

_CUBES: tuple[Pattern, ...] = (
    lambda op, x: op.Pow(x, 3.0),
    lambda op, x: op.Mul(op.Mul(x, x), x),
    lambda op, x: op.Mul(x, op.Mul(x, x)),
)
# Exporters group the three factors in every way.
_GROUPINGS: tuple[Pattern, ...] = (
    lambda op, x, gate, half: op.Mul(op.Mul(x, gate), half),
    lambda op, x, gate, half: op.Mul(op.Mul(gate, x), half),
    lambda op, x, gate, half: op.Mul(op.Mul(x, half), gate),
    lambda op, x, gate, half: op.Mul(gate, op.Mul(x, half)),
    lambda op, x, gate, half: op.Mul(op.Mul(gate, half), x),
    lambda op, x, gate, half: op.Mul(x, op.Mul(gate, half)),
)


def _gelus(group: Pattern) -> Iterator[Pattern]:
    yield lambda op, x, half, one, root: group(op, x, op.Add(op.Erf(op.Div(x, root)), one), half)
    yield lambda op, x, half, one, inverse: group(op, x, op.Add(op.Erf(op.Mul(x, inverse)), one), half)
    for cube in _CUBES:
        yield _with_tanh(group, cube)


def _with_tanh(group: Pattern, cube: Pattern) -> Pattern:
    def pattern(op: Any, x: Any, half: Any, one: Any, cubic: Any, slope: Any) -> Any:
        inner = op.Mul(op.Add(x, op.Mul(cube(op, x), cubic)), slope)
        return group(op, x, op.Add(op.Tanh(inner), one), half)

    return pattern


_GELU_CONSTANTS = {
    "half": 0.5,
    "one": 1.0,
    "root": math.sqrt(2),
    "inverse": math.sqrt(0.5),
    "cubic": 0.044715,
    "slope": math.sqrt(2 / math.pi),
}


class GeluFusion(Rule):
    """Fuses a Gelu written with Erf or Tanh. HTP has no integer Erf, and x cubed needs too wide a range."""

    def patterns(self) -> list[Pattern]:
        return [pattern for group in _GROUPINGS for pattern in _gelus(group)]

    def rewrite(self, op: Builder, node: ir.Node, x: ir.Value, **constants: ir.Value) -> Replacement:
        require_near(*((value, _GELU_CONSTANTS[name]) for name, value in constants.items()))
        require(shape(x) == shape(node.outputs[0]))
        return [op.Gelu(x, approximate="tanh" if "cubic" in constants else "none")]


class HardSwishFusion(Rule):
    """Fuses HardSwish as exports before opset 14 spell it. In fp16, HTP refuses that form."""

    def patterns(self) -> list[Pattern]:
        return [
            lambda op, x: op.Mul(x, op.HardSigmoid(x, _outputs=["gate"])),
            lambda op, x: op.Mul(op.HardSigmoid(x, _outputs=["gate"]), x),
        ]

    def rewrite(self, op: Builder, node: ir.Node, x: ir.Value, gate: ir.Value) -> Replacement:
        sigmoid = gate.producer()
        assert sigmoid is not None
        slope, middle = attribute(sigmoid, "alpha", 0.2), attribute(sigmoid, "beta", 0.5)
        require(np.isclose(slope, 1 / 6, rtol=1e-3) and middle == 0.5)
        return [op.HardSwish(x)]
