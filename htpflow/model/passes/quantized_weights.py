"""Rewrites two uses of quantized weights into forms whose scales can become encodings."""

import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import (
    Pattern,
    Replacement,
    Rule,
    any_node,
    attribute,
    contrib_node,
    inputs,
    require,
    shape,
)


class WeightFirst(Rule):
    """MatMul(W, x) to the transpose of MatMul(x^T, W^T), if W is quantized with a scale for each row.

    HTP has several scales only for the second operand.
    """

    def patterns(self) -> list[Pattern]:
        return any_node("MatMul")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        weight, x = inputs(node, 2)
        require(_has_row_scales(weight) and len(shape(x)) > 1)
        product = op.MatMul(_transposed(op, x), _transposed(op, weight), name=node.name)
        return [_transposed(op, product, len(shape(node.outputs[0])))]


def _has_row_scales(weight: ir.Value) -> bool:
    """Whether it has a scale for each row, or blocks along each row.

    Only a constant can have several scales.
    """
    maker = weight.producer()
    if maker is None or maker.op_type != "DequantizeLinear" or (rank := len(shape(weight))) < 2:
        return False
    axis = attribute(maker, "axis", 1) % rank - rank
    is_single = shape(maker.inputs[1]) in ((), (1,))
    return not is_single and axis == (-1 if attribute(maker, "block_size") else -2)


def _transposed(op: Builder, x: ir.Value, rank: int = 0) -> ir.Value:
    *batch, rows, columns = range(rank or len(shape(x)))
    return op.Transpose(x, perm=[*batch, columns, rows])


class GatherBlockQuantized(Rule):
    """ONNX Runtime's lookup in a 4-bit table to DequantizeLinear and Gather."""

    def patterns(self) -> list[Pattern]:
        return contrib_node("GatherBlockQuantized")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        table, indices, scales, zero_points = inputs(node, 4)
        require(table.dtype.bitwidth == 4, "its table is packed into uint8")
        axis, size = attribute(node, "quantize_axis", 1), attribute(node, "block_size", 128)
        values = op.DequantizeLinear(table, scales, zero_points, axis=axis, block_size=size)
        return [op.Gather(values, indices, axis=attribute(node, "gather_axis", 0))]
