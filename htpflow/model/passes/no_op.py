"""Bypasses nodes that return an input unchanged, such as the Add of an attention mask that hides nothing."""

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

# The second operand that changes nothing.
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": True, "Or": False, "Xor": False}
_COMMUTATIVE = ("Add", "Mul", "And", "Or", "Xor")
# These do nothing if their output has the shape and the type of their input.
_RESHAPING = ("Cast", "Expand", "Flatten", "Reshape", "Split", "Squeeze", "Tile")


class NoOp(Bypass):
    def patterns(self) -> list[Pattern]:
        return any_node(*_NEUTRAL, *_RESHAPING, "Concat", "Pad", "Slice", "Transpose", "Where")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        x, output = _passed_through(node), node.outputs[0]
        require(x is not None and x.dtype == output.dtype and shape(x) == shape(output))
        # An Identity that writes a graph output cannot be removed, and HTP has none for some integer types.
        require(output.dtype == ir.DataType.FLOAT or not output.is_graph_output())
        return [op.Identity(x)]


def _passed_through(node: ir.Node) -> ir.Value | None:
    """The input that the node returns, provided that it has the output's shape and type."""
    first, second, third, _, fifth = inputs(node, 5)
    x: ir.Value | None = None
    match node.op_type:
        case kind if kind in _NEUTRAL and _is_filled(second, _NEUTRAL[kind]):
            x = first
        case kind if kind in _COMMUTATIVE and _is_filled(first, _NEUTRAL[kind]):
            x = second
        case "Where" if _is_filled(first, True) or second is third:
            x = second
        case "Where" if _is_filled(first, False):
            x = third
        case "Concat":
            x = max(node.inputs, key=lambda each: np.prod(shape(each)))
        case "Pad" if _is_filled(second, 0):
            x = first
        case "Slice" if fifth is None or _is_filled(fifth, 1):
            x = first
        case "Transpose" if list(attribute(node, "perm", [0])) == list(range(len(shape(first)))):
            x = first
        case kind if kind in _RESHAPING:
            x = first
    return x


def _is_filled(value: ir.Value | None, number: float) -> bool:
    return value is not None and value.const_value is not None and bool((constant(value) == number).all())


run = NoOp.run
