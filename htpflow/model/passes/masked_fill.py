"""Turns `x[mask] = constant` into a Where.

PyTorch exports it as a ScatterND at the positions that NonZero finds, and their number depends on the data.
"""

import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.mask_analysis import MOVES
from htpflow.model.passes.rule import (
    Pattern,
    Replacement,
    Rule,
    any_node,
    attribute,
    constant,
    inputs,
    require,
    shape,
)


class MaskedFill(Rule):
    def patterns(self) -> list[Pattern]:
        return any_node("ScatterND")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        x, indices, fill = inputs(node, 3)
        require(attribute(node, "reduction", "none") == "none")
        transpose = _made_by(indices, "Transpose")
        require(list(attribute(transpose, "perm", [1, 0])) == [1, 0])
        [mask] = inputs(_made_by(inputs(transpose, 1)[0], "NonZero"), 1)
        dims = shape(mask)
        require(mask.dtype == ir.DataType.BOOL and dims == shape(x)[: len(dims)])
        while (move := fill.producer()) is not None and move.op_type in MOVES - {"Concat", "Trilu"}:
            fill = move.inputs[0]
        require(constant(fill).size == 1 and len(shape(fill)) <= len(shape(x)))
        if missing := len(shape(x)) - len(dims):
            mask = op.reshape(mask, (*dims, *[1] * missing))
        return [op.Where(mask, fill, x)]


def _made_by(value: ir.Value, op_type: str) -> ir.Node:
    node = value.producer()
    require(node is not None and node.op_type == op_type)
    assert node is not None
    return node


run = MaskedFill.run
