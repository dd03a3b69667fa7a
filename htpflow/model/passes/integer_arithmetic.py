"""Moves arithmetic on whole numbers from float back to integers, where its result is compared or cast.

Exports compute positions, lengths and masks in float, as in `(mask.float().cumsum(1) * mask).long()`. Once
quantized, 3 may be 2.9999, and then the Cast, the Floor or the comparison is wrong by a whole step.
"""

from functools import cache

import numpy as np
import onnx_ir as ir

from htpflow.model.graph import attributes_of
from htpflow.model.passes.builder import Builder
from htpflow.model.passes.bypass import Bypass
from htpflow.model.passes.mask_analysis import MOVES
from htpflow.model.passes.rule import Declined, Pattern, Replacement, any_node, constant, inputs, require

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
# These give whole numbers for whole numbers, and HTP runs them on integers.
_CLOSED = {*MOVES, "Add", "CumSum", "Mul", "ReduceSum", "Sub", "Where"}
# Narrower integers hold images or sound, which are meant to be quantized.
_FLAGS_AND_COUNTS = (ir.DataType.BOOL, ir.DataType.INT32, ir.DataType.INT64)
# float32 holds every whole number up to this. A larger constant can only be a mask's, and saturates.
_EXACT = 2**24


class IntegerArithmetic(Bypass):
    def patterns(self) -> list[Pattern]:
        return any_node("Cast", *_COMPARISONS)

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        first, second = inputs(node, 2)
        result = node.outputs[0].dtype
        require(first.dtype == ir.DataType.FLOAT and result and not result.is_floating_point())

        @cache
        def whole(value: ir.Value) -> ir.Value:
            """`value` as int64."""
            if value.const_value is not None:
                array = constant(value).clip(-_EXACT, _EXACT)
                require((array == np.rint(array)).all())
                return op.constant(array.astype(np.int64), "whole")
            maker = _maker(value)
            x = inputs(maker, 1)[0]
            if maker.op_type == "Cast" and x.dtype in _FLAGS_AND_COUNTS:
                return x if x.dtype == ir.DataType.INT64 else op.Cast(x, to=ir.DataType.INT64)
            if maker.op_type == "Floor":
                dividend, divisor = quotient(x)
                truncated = op.Div(dividend, divisor)
                rounded_up = op.Less(dividend, op.Mul(truncated, divisor))
                return op.Sub(truncated, op.Cast(rounded_up, to=ir.DataType.INT64))
            require(maker.op_type in _CLOSED)
            operands = [whole(v) if v and v.dtype == ir.DataType.FLOAT else v for v in maker.inputs]
            attributes = attributes_of(maker)
            return op.node(maker.op_type, *operands, **attributes)

        def quotient(value: ir.Value) -> tuple[ir.Value, ir.Value]:
            dividend, divisor = inputs(maker := _maker(value), 2)
            require(
                maker.op_type == "Div" and divisor.const_value is not None and (constant(divisor) > 0).all()
            )
            return whole(dividend), whole(divisor)

        if second is not None:
            return [op.node(node.op_type, whole(first), whole(second))]
        truncates = result != ir.DataType.BOOL and _maker(first).op_type == "Div"
        return [op.Cast(op.Div(*quotient(first)) if truncates else whole(first), to=result)]


def _maker(value: ir.Value) -> ir.Node:
    if (node := value.producer()) is None:
        raise Declined
    return node


run = IntegerArithmetic.run
