"""The output shapes of ONNX Runtime's own operators, which ONNX cannot infer and the rewrites need.

Only the hidden state is inferred, so that one sweep rewrites every layer. The rest follows from the rewrite.
"""

from collections.abc import Callable
from contextlib import suppress

import onnx_ir as ir

from htpflow.model.graph import static_shape
from htpflow.model.opset import CONTRIB, QDQ_OPS, WITHDRAWN
from htpflow.model.topology import Shape


def _group_query_attention(node: ir.Node, query: Shape, key: Shape, *_: Shape) -> Shape:
    heads, kv_heads = (node.attributes[name].value for name in ("num_heads", "kv_num_heads"))
    return query if key else (*query[:2], query[2] // (heads + 2 * kv_heads) * heads)


def _multi_head_attention(node: ir.Node, query: Shape, key: Shape, value: Shape, *_: Shape) -> Shape:
    last = value or query
    return (*query[:2], last[-1] * (node.attributes["num_heads"].value if len(last) > 3 else 1))


def _attention(node: ir.Node, x: Shape, weight: Shape, *_: Shape) -> Shape:
    sizes = node.attributes.get_ints("qkv_hidden_sizes")
    return (*x[:2], sizes[2] if sizes else weight[1] // 3)


_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_LIKE_INPUT = (
    *QDQ_OPS, *_SKIP_NORMS, "BiasGelu", "FastGelu", "Gelu", "GroupNormalization", "LayerNormalization",
    "QuickGelu", "RotaryEmbedding", "SimplifiedLayerNormalization",
)  # fmt: skip
# From the node and the shapes of its inputs. An absent input has the empty shape.
_SHAPES: dict[str, Callable[..., Shape]] = {
    **dict.fromkeys(_LIKE_INPUT, lambda node, x, *_: x),
    "MatMulNBits": lambda node, x, *_: (*x[:-1], node.attributes["N"].value),
    "GroupQueryAttention": _group_query_attention,
    "MultiHeadAttention": _multi_head_attention,
    "PackedMultiHeadAttention": lambda node, query, key, value, *_: value or (query[0], query[1] * query[3]),
    "Attention": _attention,
}


def infer(node: ir.Node) -> None:
    """Set the outputs' type and shape, unless the operator is unknown here or the node is malformed."""
    operands = list(filter(None, node.inputs))
    if node.domain not in (CONTRIB, WITHDRAWN) or None in map(static_shape, operands):
        return
    with suppress(LookupError, TypeError, ZeroDivisionError):
        shape = _SHAPES[node.op_type](node, *(static_shape(value) or () for value in node.inputs), (), ())
        kind = ir.TensorType(ir.DataType.FLOAT) if node.op_type == "DequantizeLinear" else operands[0].type
        if node.op_type == "QuantizeLinear":
            kind = operands[2].type if len(operands) > 2 else ir.TensorType(ir.DataType.UINT8)
        for value in node.outputs[::3] if node.op_type in _SKIP_NORMS else node.outputs[:1]:
            value.type, value.shape = kind, ir.Shape(shape)
