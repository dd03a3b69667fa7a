"""Two ops that the provider gets right only where it has moved the channels last, as it does behind a Conv.

Each goes wrong at one precision, so they are mended here and not in the model stage, which knows none.
"""

import math
from dataclasses import replace

import numpy as np

from htpflow.model.proto import pb
from htpflow.model.tensors import Array
from htpflow.model.topology import Shape
from htpflow.quantization.encoding import FLOAT, Encoding
from htpflow.quantization.graph import Network, TensorType, add_constant, rewired
from htpflow.quantization.op_rules import width
from htpflow.quantization.ops import LINEAR, MOVERS, make_node

_TURN_CHANNELS = {
    "AveragePool", "Conv", "ConvTranspose", "DepthToSpace", "GlobalAveragePool", "GlobalMaxPool",
    "InstanceNormalization", "MaxPool", "SpaceToDepth",
}  # fmt: skip
_LOSE_LAYOUT = (MOVERS | LINEAR) - {"Identity", "Resize", "Slice", "Split"}


def with_last_axes_mended(network: Network, encodings: dict[str, Encoding], added: dict[str, str]) -> Network:
    """For a 16-bit PRelu with a slope for each channel, and an fp16 Pad in edge mode."""
    draft = _Draft(network, encodings, added)
    turned: set[str] = set()
    for node in network.nodes:
        is_turned = node.op_type not in _LOSE_LAYOUT and not turned.isdisjoint(node.input)
        if is_turned or node.op_type in _TURN_CHANNELS:
            turned.update(node.output)
            draft.nodes.append(node)
        elif not (_prelu_on_rows(draft, node) or _pad_by_gather(draft, node)):
            draft.nodes.append(node)
    return replace(network, nodes=draft.nodes, types=draft.types, constants=draft.constants)


class _Draft:
    """The network that is being written."""

    def __init__(self, source: Network, encodings: dict[str, Encoding], added: dict[str, str]) -> None:
        self.source, self.encodings, self.added = source, encodings, added
        self.types, self.constants = dict(source.types), dict(source.constants)
        self.nodes: list[pb.NodeProto] = []

    def constant(self, name: str, values: Array) -> str:
        return add_constant(self.constants, self.types, name, values)

    def tensor(self, name: str, shape: Shape, encoding: Encoding) -> str:
        self.types[name], self.encodings[name] = TensorType(pb.TensorProto.FLOAT, shape), encoding
        return name

    def add(self, served: pb.NodeProto, op: str, inputs: list[str], result: str, **attributes: object) -> str:
        name = f"{result}/{op}"
        self.nodes.append(make_node(op, name, inputs, result, **attributes))
        self.added[name] = served.name
        return result

    def reshape(self, served: pb.NodeProto, source: str, result: str) -> str:
        shape = self.constant(f"{result}/shape", np.array(self.types[result].shape))
        return self.add(served, "Reshape", [source, shape], result)


def _prelu_on_rows(draft: _Draft, node: pb.NodeProto) -> bool:
    """The 16-bit kernel takes slopes along the last axis alone. The Reshapes keep the Transposes apart."""
    network, encodings = draft.source, draft.encodings
    tensors = (*node.input, *node.output)
    if node.op_type != "PRelu" or not all(name in encodings for name in tensors):
        return False
    x, slope, y = tensors
    shape = network.types[x].shape
    axes = [axis for axis, size in enumerate(network.types[slope].shape[::-1], 1) if size > 1]
    if width(node, encodings) != 16 or slope not in network.constants or len(axes) != 1:
        return False
    before, channels = math.prod(shape[: -axes[0]]), shape[-axes[0]]
    after = math.prod(shape) // (before * channels)
    if axes[0] == 1 or not encodings[slope].per_tensor:
        return False
    forms: dict[str, Shape] = {
        "first": (before, channels, after),
        "last": (before, after, channels),
        "rows": (before * after, channels),
    }
    x_first, x_last, x_rows, y_first, y_last, y_rows = (
        draft.tensor(f"{node.name}/{side}_{form}", sizes, encodings[like])
        for side, like in (("x", x), ("y", y))
        for form, sizes in forms.items()
    )
    flat = draft.constant(f"{node.name}/slope", network.value(slope).ravel())
    encodings[flat] = encodings[slope]
    draft.add(node, "Transpose", [draft.reshape(node, x, x_first)], x_last, perm=[0, 2, 1])
    draft.nodes.append(rewired(node, [draft.reshape(node, x_last, x_rows), flat], [y_rows]))
    draft.add(node, "Transpose", [draft.reshape(node, y_rows, y_last)], y_first, perm=[0, 2, 1])
    draft.reshape(node, y_first, y)
    return True


def _pad_by_gather(draft: _Draft, node: pb.NodeProto) -> bool:
    """In fp16, an edge Pad fills the last axis with garbage. A Gather repeats the same edge."""
    network = draft.source
    is_edge = node.op_type == "Pad" and any(each.s == b"edge" for each in node.attribute)
    if not is_edge or width(node, draft.encodings) is not None:
        return False
    x, sizes, _, axes = (*node.input, "", "")[:4]
    if not all(name in network.constants for name in (sizes, axes) if name):
        return False
    shape = network.types[x].shape
    pads = np.zeros((2, len(shape)), np.int64)
    pads[:, network.value(axes) if axes else slice(None)] = network.value(sizes).reshape(2, -1)
    if pads[:, -1].max() <= 0:
        return False
    places = np.arange(-pads[0, -1], shape[-1] + pads[1, -1]).clip(0, shape[-1] - 1)
    operands, last = [x, draft.constant(f"{node.name}/places", places)], len(shape) - 1
    pads[:, -1] = 0
    if not pads.any():
        draft.nodes.append(make_node("Gather", node.name, operands, node.output[0], axis=last))
        return True
    wide = draft.tensor(f"{node.name}/wide", (*shape[:-1], len(places)), FLOAT)
    draft.add(node, "Gather", operands, wide, axis=last)
    draft.nodes.append(rewired(node, [wide, draft.constant(f"{node.name}/pads", pads.ravel())], node.output))
    return True
