"""A division by the L2 norm, as F.normalize exports it, to one node. HTP has no integer ReduceL2."""

from typing import Any

import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import Pattern, Replacement, Rule, attribute, constant, require, scalar, shape

# Such a floor only keeps a vector of zeros from becoming NaN, as LpNormalization does too.
_MAX_FLOOR = 1e-8
_MAX_RANK = 4
_FLOORS: tuple[Pattern, ...] = (
    lambda op, norm, floor: op.Clip(norm, floor),
    lambda op, norm, floor: op.Clip(norm, floor, None),
    lambda op, norm, floor: op.Max(norm, floor),
    lambda op, norm, floor: op.Add(norm, floor),
)


def _norm(op: Any, x: Any, axes: Any) -> Any:
    return op.ReduceL2(x, axes, _outputs=["norm"])


def _floored(limit: Pattern) -> list[Pattern]:
    return [
        lambda op, x, axes, floor: op.Div(x, limit(op, _norm(op, x, axes), floor)),
        lambda op, x, axes, floor, size: op.Div(x, op.Expand(limit(op, _norm(op, x, axes), floor), size)),
    ]


class L2NormFusion(Rule):
    def patterns(self) -> list[Pattern]:
        return [
            lambda op, x, axes: op.Div(x, _norm(op, x, axes)),
            *(pattern for limit in _FLOORS for pattern in _floored(limit)),
        ]

    def rewrite(self, op: Builder, node: ir.Node, x: ir.Value, **bound: ir.Value) -> Replacement:
        reduce, axes = bound["norm"].producer(), constant(bound["axes"])
        assert reduce is not None
        require(axes.size == 1 and attribute(reduce, "keepdims", 1) and shape(x) == shape(node.outputs[0]))
        require(len(shape(x)) <= _MAX_RANK)
        require("floor" not in bound or 0 <= scalar(bound["floor"]) <= _MAX_FLOOR)
        return [op.LpNormalization(x, axis=int(axes.item()) % len(shape(x)), p=2)]


run = L2NormFusion.run
