"""The output shapes of ONNX Runtime's own operators, which ONNX cannot infer and the rewrites need."""

from collections.abc import Callable

from htpflow.model.proto import pb
from htpflow.model.topology import Shape, int_attribute

# An absent input has the empty shape.
Inputs = list[Shape]


def _like_input(node: pb.NodeProto, inputs: Inputs) -> list[Shape]:
    return [inputs[0]]


def _norm(node: pb.NodeProto, inputs: Inputs) -> list[Shape]:
    statistic = (*inputs[0][:-1], 1)
    return [inputs[0], statistic, statistic, inputs[0]]


def _matmul_nbits(node: pb.NodeProto, inputs: Inputs) -> list[Shape]:
    return [(*inputs[0][:-1], int_attribute(node, "N"))]


def _cache(batch: int, heads: int, past: Shape, new: int, size: int) -> Shape:
    return (batch, heads, new + (past[-2] if past else 0), size)


def _group_query_attention(node: pb.NodeProto, inputs: Inputs) -> list[Shape]:
    (batch, length, width), key, _, past = inputs[:4]
    heads, kv_heads = int_attribute(node, "num_heads"), int_attribute(node, "kv_num_heads")
    size = width // (heads if key else heads + 2 * kv_heads)
    present = _cache(batch, kv_heads, past, length, size)
    return [(batch, length, heads * size), present, present]


def _multi_head_attention(node: pb.NodeProto, inputs: Inputs) -> list[Shape]:
    query, key, value, past = *inputs[:3], inputs[6]
    heads = int_attribute(node, "num_heads")
    size = query[-1] if len(query) == 5 else query[-1] // heads
    value_size = size if not value else value[-1] if len(value) == 4 else value[-1] // heads
    new = key[2] if len(key) == 4 else (key or query)[1]
    presents = [_cache(query[0], heads, past, new, each) for each in (size, value_size)]
    return [(*query[:2], heads * value_size), *presents]


def _packed_attention(node: pb.NodeProto, inputs: Inputs) -> list[Shape]:
    query, _, value = inputs[:3]
    return [value or (query[0], query[1] * query[3])]


def _attention(node: pb.NodeProto, inputs: Inputs) -> list[Shape]:
    sizes = next((each.ints for each in node.attribute if each.name == "qkv_hidden_sizes"), None)
    return [(*inputs[0][:2], sizes[2] if sizes else inputs[1][1] // 3)]


_SHAPES: dict[str, Callable[[pb.NodeProto, Inputs], list[Shape]]] = {
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _like_input),
    **dict.fromkeys(("Gelu", "FastGelu", "BiasGelu", "QuickGelu", "RotaryEmbedding"), _like_input),
    "LayerNormalization": _norm,
    "SimplifiedLayerNormalization": _norm,
    "SkipLayerNormalization": _norm,
    "SkipSimplifiedLayerNormalization": _norm,
    "MatMulNBits": _matmul_nbits,
    "GroupQueryAttention": _group_query_attention,
    "MultiHeadAttention": _multi_head_attention,
    "PackedMultiHeadAttention": _packed_attention,
    "Attention": _attention,
}


def output_type(node: pb.NodeProto, inputs: list[int]) -> int:
    if node.op_type == "QuantizeLinear":
        return inputs[2] if len(inputs) > 2 else pb.TensorProto.UINT8
    return pb.TensorProto.FLOAT if node.op_type == "DequantizeLinear" else inputs[0]


def output_shapes(node: pb.NodeProto, inputs: Inputs) -> list[Shape]:
    """Empty for an operator that is unknown here, or malformed."""
    try:
        return _SHAPES[node.op_type](node, inputs + [()] * 8)
    except (LookupError, ValueError, ZeroDivisionError):
        return []
