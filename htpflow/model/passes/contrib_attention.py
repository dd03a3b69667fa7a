"""Decomposes ONNX Runtime's attention operators. GroupQueryAttention, with its cache, has its own module."""

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.attention import (
    append,
    attend,
    causal_bias,
    flag_bias,
    padding_bias,
    rotate,
    split_heads,
)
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
    """MultiHeadAttention to plain operators, with separate inputs, packed QKV or packed KV."""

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


class PackedAttention(Rule):
    """PackedMultiHeadAttention to attention over all tokens, masked so that each sees its own sequence."""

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
        output = attend(
            op, query, key, value, [_sequence_bias(op, starts, tokens)], scale=attribute(node, "scale")
        )
        return [op.reshape(output, (tokens, heads * sizes[2]))]


def _sequence_bias(op: Builder, starts: ir.Value, tokens: int) -> ir.Value:
    """An additive mask that keeps packed sequences apart.

    A token's sequence is the number of starts up to it.
    """
    reached = op.GreaterOrEqual(np.arange(tokens)[:, None], op.Cast(starts, to=ir.DataType.INT64))
    sequence = op.ReduceSum(op.Cast(reached, to=ir.DataType.INT32), [1], label="sequence")
    same = op.Equal(sequence, op.reshape(sequence, (1, tokens)))
    return flag_bias(op, op.Cast(same, to=ir.DataType.INT32), (1, 1, tokens, tokens))


class ProjectedAttention(Rule):
    """ONNX Runtime's Attention, which holds its own packed QKV projection, to plain operators."""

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


class RotaryEmbedding(Rule):
    """ONNX Runtime's RotaryEmbedding, which HTP refuses, to lookups and products."""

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
