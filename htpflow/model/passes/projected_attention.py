"""ONNX Runtime's Attention, which holds its own packed QKV projection, to plain operators."""

import onnx_ir as ir

from htpflow.model.passes.attention import attend, causal_bias, padding_bias, split_heads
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


class ProjectedAttention(Rule):
    def patterns(self) -> list[Pattern]:
        return contrib_node("Attention")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        x, weight, bias, mask, past, extra_bias = inputs(node, 6)
        require(
            not (past or attribute(node, "do_rotary")), "Attention with a past or rotary is not supported"
        )
        (batch, length, _), heads = shape(x), attribute(node, "num_heads")
        widths = attribute(node, "qkv_hidden_sizes", [shape(weight)[1] // 3] * 3)
        packed = op.MatMul(x, weight, label="projection")
        if bias:
            packed = op.Add(packed, bias, label="projection_biased")
        parts = []
        for index, label in enumerate(("query", "key", "value")):
            part = op.slice(packed, sum(widths[:index]), sum(widths[: index + 1]), label=label)
            parts.append(split_heads(op, part, (batch, length, heads, widths[index] // heads), label))
        causal = causal_bias(op, length, length) if attribute(node, "unidirectional") else None
        biases = [extra_bias, padding_bias(op, mask, batch, length), causal]
        query, key, value = parts
        return [attend(op, query, key, value, biases, scale=attribute(node, "scale"))]


run = ProjectedAttention.run
