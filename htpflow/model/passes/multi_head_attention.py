"""MultiHeadAttention to plain operators, with separate inputs, packed QKV or packed KV."""

import onnx_ir as ir

from htpflow.model.passes.attention import append, attend, causal_bias, padding_bias, split_heads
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


class MultiHeadAttention(Rule):
    def patterns(self) -> list[Pattern]:
        return contrib_node("MultiHeadAttention")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        mask, extra_bias, past_key, past_value = inputs(node, 8)[4:]
        require(not any(node.inputs[8:]), "past and present share one buffer")
        query, key, value = _heads(op, node)
        key, value = append(op, past_key, key, "keys"), append(op, past_value, value, "values")
        (batch, _, length, _), total = shape(query), shape(key)[2]
        causal = causal_bias(op, length, total) if attribute(node, "unidirectional") else None
        biases = [extra_bias, padding_bias(op, mask, batch, total), causal]
        output = attend(op, query, key, value, biases, scale=attribute(node, "scale"))
        # Keys that came in already split into heads are passed on under the output's own name.
        presents = [op.Identity(x) if x in node.inputs else x for x in (key, value)]
        return [output, *presents]


def _heads(op: Builder, node: ir.Node) -> list[ir.Value]:
    *parts, bias = inputs(node, 4)
    heads = attribute(node, "num_heads")
    if len(shape(parts[0])) == 5:
        parts = _unpack(op, parts[0])
    elif len(shape(parts[1])) == 5:
        parts = [parts[0], *_unpack(op, parts[1])]
    result, start = [], 0
    for part, label in zip(parts, ("query", "key", "value"), strict=True):
        if len(shape(part)) == 4:
            result.append(part)
            continue
        batch, length, width = shape(part)
        if bias:
            part = op.Add(part, op.slice(bias, start, start + width, label=f"{label}_bias"), label=label)
        result.append(split_heads(op, part, (batch, length, heads, width // heads), label))
        start += width
    return result


def _unpack(op: Builder, packed: ir.Value) -> list[ir.Value]:
    batch, length, heads, count, size = shape(packed)
    flat = op.reshape(packed, (batch, length, heads, count * size), "packed")
    parts = [op.slice(flat, index * size, (index + 1) * size) for index in range(count)]
    return [op.reshape(part, (batch, length, heads * size), "unpacked") for part in parts]


run = MultiHeadAttention.run
