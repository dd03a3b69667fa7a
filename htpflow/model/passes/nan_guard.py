"""Bypasses the guard that replaces NaN after attention's Softmax, as in `Where(IsNaN(p), 0, p)`.

HTP runs the test in floating point only. With a finite mask the Softmax gives no NaN, so it is not needed.
"""

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.bypass import Bypass
from htpflow.model.passes.mask_analysis import MOVES
from htpflow.model.passes.rule import Pattern, Replacement, any_node, constant, inputs, require, shape

# Their first input may hold attention weights, and then their output is as finite as those.
_KEEP_FINITE = {*MOVES, "Cast", "DequantizeLinear", "MatMul", "QuantizeLinear"}


class NanGuard(Bypass):
    def patterns(self) -> list[Pattern]:
        return any_node("Where")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        condition, if_true, if_false = inputs(node, 3)
        require((outcome := _outcome(condition)) is not None)
        kept = if_true if outcome else if_false
        require(_follows_softmax(kept) and shape(kept) == shape(node.outputs[0]))
        return [op.Identity(kept)]


def _outcome(condition: ir.Value | None) -> bool | None:
    """The value of a test for NaN or infinity, given that attention is finite. None for other tests."""
    if condition is None or (node := condition.producer()) is None:
        return None
    first, second = inputs(node, 2)
    match node.op_type:
        case "IsNaN" | "IsInf" if _follows_softmax(first):
            return False
        case "Equal" if first is second and _follows_softmax(first):
            return True
        case "Equal" if _is_minus_infinity(second) and any(n.op_type == "Softmax" for n in first.consumers()):
            return False  # PyTorch's safe softmax looks for rows of scores that are all minus infinity.
        case "Not":
            return None if (inner := _outcome(first)) is None else not inner
        case "And" | "Or":
            decisive, outcomes = node.op_type == "Or", {_outcome(first), _outcome(second)}
            return decisive if decisive in outcomes else None if None in outcomes else not decisive
        case "Cast" | "Expand" | "Identity" | "ReduceMin" | "Reshape" | "Unsqueeze":
            return _outcome(first)
    return None


def _follows_softmax(value: ir.Value | None) -> bool:
    while value is not None and (node := value.producer()) is not None:
        if node.op_type not in _KEEP_FINITE:
            return node.op_type == "Softmax"
        value = node.inputs[0]
    return False


def _is_minus_infinity(value: ir.Value) -> bool:
    return value.const_value is not None and bool((constant(value) == -np.inf).all())


run = NanGuard.run
