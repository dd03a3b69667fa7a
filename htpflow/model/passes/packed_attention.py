"""PackedMultiHeadAttention to attention over all tokens, masked so that each sees its own sequence."""

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.attention import attend, flag_bias, split_heads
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


class PackedAttention(Rule):
    def patterns(self) -> list[Pattern]:
        return contrib_node("PackedMultiHeadAttention")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        *parts, bias, _, starts, extra_bias = inputs(node, 7)
        require(bias is None and extra_bias is None, "biases on packed sequences are not supported")
        heads, tokens = attribute(node, "num_heads"), shape(parts[0])[0]
        if parts[1]:
            sizes = [shape(part)[1] // heads for part in parts]
        else:
            sizes = [size := shape(parts[0])[3]] * 3
            flat = op.reshape(parts[0], (tokens, heads, 3 * size), "packed")
            parts = [op.slice(flat, index * size, (index + 1) * size) for index in range(3)]
        query, key, value = (
            split_heads(op, part, (1, tokens, heads, size), label)
            for part, size, label in zip(parts, sizes, ("query", "key", "value"), strict=True)
        )
        output = attend(op, query, key, value, [_bias(op, starts, tokens)], scale=attribute(node, "scale"))
        return [op.reshape(output, (tokens, heads * sizes[2]))]


def _bias(op: Builder, starts: ir.Value, tokens: int) -> ir.Value:
    """A token's sequence is the number of starts at or before it."""
    reached = op.GreaterOrEqual(np.arange(tokens)[:, None], op.Cast(starts, to=ir.DataType.INT64))
    sequence = op.ReduceSum(op.Cast(reached, to=ir.DataType.INT32), [1], label="sequence")
    same = op.Equal(sequence, op.reshape(sequence, (1, tokens)))
    return flag_bias(op, op.Cast(same, to=ir.DataType.INT32), (1, 1, tokens, tokens))


run = PackedAttention.run
