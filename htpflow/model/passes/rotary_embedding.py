"""ONNX Runtime's RotaryEmbedding, which HTP refuses, to lookups and products."""

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.attention import rotate
from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import (
    Pattern,
    Replacement,
    Rule,
    attribute,
    contrib_node,
    inputs,
    require,
    shape,
)


class RotaryEmbedding(Rule):
    def patterns(self) -> list[Pattern]:
        return contrib_node("RotaryEmbedding")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        x, positions, *tables = inputs(node, 4)
        require(not attribute(node, "is_packed_batching"), "packed batches are not supported")
        dims, columns = shape(x), shape(tables[0])[1]
        length = dims[-2]
        if len(dims) == 3:
            heads = attribute(node, "num_heads") or dims[2] // (2 * columns)
            x = op.reshape(x, (*dims[:2], heads, dims[2] // heads), "heads")
        half = (attribute(node, "rotary_embedding_dim") or shape(x)[3]) // 2
        require(half == columns, "its tables do not have one column for each rotated pair")
        if len(shape(positions)) < 2:  # The position of the first token.
            batch, positions = 1, op.Add(positions, np.arange(length), label="positions")
        else:
            batch = shape(positions)[0]
        angles = (batch, length, 1, half) if len(dims) == 3 else (batch, 1, length, half)
        cos, sin = (op.reshape(op.Gather(table, positions), angles, "angles") for table in tables)
        rotated = rotate(op, x, cos, sin, bool(attribute(node, "interleaved")), "pair")
        return [op.reshape(rotated, dims) if len(dims) == 3 else rotated]


run = RotaryEmbedding.run
