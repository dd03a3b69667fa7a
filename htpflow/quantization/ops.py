"""What quantization needs to know about ONNX operators."""

from enum import Enum
from typing import Any

from htpflow.model.proto import pb


class Role(Enum):
    """What a constant is to the node that reads it."""

    WEIGHT = "weight"  # Signed and symmetric, per output channel.
    GAIN = "gain"  # A normalisation's weight. The HTP wants it unsigned, per tensor.
    BIAS = "bias"  # int32, at the scale of the accumulator.
    OPERAND = "operand"  # Encoded like an activation.
    SETTING = "setting"  # Read when the graph is compiled, and never encoded.


LINEAR = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
RMS_NORMS = frozenset({"RMSNormalization", "SimplifiedLayerNormalization"})
NORMS = RMS_NORMS | {
    "BatchNormalization",
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
}
# Their outputs hold values of their first input, or values between those, so they keep its encoding.
MOVERS = frozenset({
    "DepthToSpace", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "GlobalMaxPool", "Identity",
    "MaxPool", "Reshape", "Resize", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile", "TopK", "Transpose",
    "Unsqueeze",
})  # fmt: skip
CLAMPS = frozenset({"Clip", "Relu"})
_ONE_OPERAND = MOVERS | CLAMPS | {"Pad"}


def role(node: pb.NodeProto, index: int) -> Role:
    op = node.op_type
    if index == 0:
        return Role.OPERAND
    if op in LINEAR:
        return Role.WEIGHT if index == 1 else Role.BIAS
    if op in NORMS:
        return {1: Role.GAIN, 2: Role.BIAS}.get(index, Role.SETTING)
    return Role.SETTING if op in _ONE_OPERAND else Role.OPERAND


def channel_axis(node: pb.NodeProto, rank: int) -> int | None:
    """The axis of a weight along which the node's output channels lie, if it has one."""
    match node.op_type:
        case "Conv":
            return 0
        case "ConvTranspose":
            return 1 if attribute(node, "group", 1) == 1 else None
        case "Gemm":
            return 0 if attribute(node, "transB", 0) else 1
        case _:
            return 1 if rank == 2 else None


def takes_blocks(node: pb.NodeProto, shape: tuple[int, ...], block_size: int) -> bool:
    """Whether the weight is a matrix whose input channels come in whole blocks."""
    axis = channel_axis(node, len(shape))
    is_matrix = all(size == 1 for size in shape[2:]) and attribute(node, "group", 1) == 1
    return (
        axis is not None
        and node.op_type != "ConvTranspose"
        and is_matrix
        and not shape[1 - axis] % block_size
    )


def attribute(node: pb.NodeProto, name: str, default: int) -> int:
    return next((found.i for found in node.attribute if found.name == name), default)


def make_node(op: str, name: str, inputs: list[str], output: str, **attributes: Any) -> pb.NodeProto:
    """Attributes are integers or lists of them. Those that are None are left out."""
    node = pb.NodeProto(op_type=op, name=name, input=inputs, output=[output])
    for key, value in attributes.items():
        if isinstance(value, list):
            node.attribute.add(name=key, type=pb.AttributeProto.INTS, ints=value)
        elif value is not None:
            node.attribute.add(name=key, type=pb.AttributeProto.INT, i=value)
    return node
