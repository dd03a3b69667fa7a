"""Shape inference for ONNX Runtime's contrib operators, which ONNX lacks and the import passes need.

Only the hidden state is inferred, so that a pass can replace every layer in one sweep. The other shapes
follow from the replacement.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np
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


def _broadcast(node: ir.Node, *shapes: Shape) -> Shape:
    positions = (0, 1, 4) if node.op_type == "QLinearWhere" else (0, 3)
    return np.broadcast_shapes(*(shapes[position] for position in positions))


def _concat(node: ir.Node, *shapes: Shape) -> Shape:
    pieces, axis = shapes[2 : len(node.inputs) : 3], node.attributes["axis"].value
    sizes = list(pieces[0])
    sizes[axis] = sum(piece[axis] for piece in pieces)
    return tuple(sizes)


def _gemm(node: ir.Node, *shapes: Shape) -> Shape:
    return shapes[0][node.attributes.get_int("transA", 0)], shapes[3][
        1 - node.attributes.get_int("transB", 0)
    ]


def _average_pool(node: ir.Node, x: Shape, *_: Shape) -> Shape:
    given, rank = node.attributes, len(x) - 2
    strides, pads = given.get_ints("strides", [1] * rank), given.get_ints("pads", [0] * 2 * rank)
    sizes = []
    for axis, (size, kernel, stride) in enumerate(
        zip(x[2:], given["kernel_shape"].value, strides, strict=True)
    ):
        if given.get_string("auto_pad", "").startswith("SAME"):
            sizes.append(math.ceil(size / stride))
            continue
        rounding = math.ceil if given.get_int("ceil_mode") else math.floor
        windows = rounding((size + pads[axis] + pads[axis + rank] - kernel) / stride) + 1
        # No window starts in the padding.
        sizes.append(min(windows, math.ceil((size + pads[axis]) / stride)))
    return (*x[:2], *sizes)


# The input whose type the result has, where that is not the first.
_TYPE_FROM = {"QGemm": 8, "QLinearConcat": 2, "QLinearWhere": 1}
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
    # A QOperator model is cut for the CPU before it is rewritten, which needs its shapes.
    **dict.fromkeys(("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax"), lambda node, x, *_: x),
    **dict.fromkeys(("QLinearAdd", "QLinearMul", "QLinearWhere"), _broadcast),
    "QGemm": _gemm,
    "QLinearAveragePool": _average_pool,
    "QLinearConcat": _concat,
    "QLinearGlobalAveragePool": lambda node, x, *_: (*x[:2], *[1] * (len(x) - 2)),
}


def infer(node: ir.Node) -> None:
    """Set the outputs' type and shape, unless the operator is unknown here or the node is malformed."""
    operands = list(filter(None, node.inputs))
    if node.domain not in (CONTRIB, WITHDRAWN) or None in map(static_shape, operands):
        return
    if node.attributes.get_int("channels_last"):
        return
    with suppress(LookupError, TypeError, ValueError, ZeroDivisionError):
        shape = _SHAPES[node.op_type](node, *(static_shape(value) or () for value in node.inputs), (), ())
        kind = ir.TensorType(ir.DataType.FLOAT) if node.op_type == "DequantizeLinear" else operands[0].type
        if node.op_type == "QuantizeLinear":
            kind = operands[2].type if len(operands) > 2 else ir.TensorType(ir.DataType.UINT8)
        elif position := _TYPE_FROM.get(node.op_type):
            like = node.inputs[position] if position < len(node.inputs) else None
            kind = like.type if like else ir.TensorType(ir.DataType.FLOAT)
        for value in node.outputs[::3] if node.op_type in _SKIP_NORMS else node.outputs[:1]:
            value.type, value.shape = kind, ir.Shape(shape)
