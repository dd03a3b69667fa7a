"""The provider's BatchNormalization is often far off. As a depthwise Conv it is exact to a step."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from htpflow.model.proto import pb
from htpflow.model.tensors import Array
from htpflow.quantization.encoding import Encoding, covering
from htpflow.quantization.graph import Network, TensorType, add_constant
from htpflow.quantization.op_rules import BIAS_ROOM, width
from htpflow.quantization.ops import make_node


def with_batch_norms_as_convs(
    network: Network, encodings: dict[str, Encoding], added: dict[str, str]
) -> Network:
    """For those that no layer absorbed, as in DenseNet or a QDQ model. The Conv keeps the node's name."""
    nodes, types, constants = [], dict(network.types), dict(network.constants)
    constant = partial(add_constant, constants, types)

    for node in network.nodes:
        if not (bits := _integer_bits(network, encodings, node)):
            nodes.append(node)
            continue
        x, y, stem = node.input[0], node.output[0], node.name
        gain, shift = _gain_and_shift(network, encodings, node)
        operands = [constant(f"{stem}/gain", gain.reshape(-1, 1, 1, 1)), constant(f"{stem}/shift", shift)]
        encodings[operands[0]] = _gain_encoding(gain, shift, encodings[x].widened(bits))
        shape = types[x].shape
        if len(shape) == 4:
            nodes.append(make_node("Conv", stem, [x, *operands], y, group=len(gain)))
            continue
        image, before, after = (*shape[:2], 1, math.prod(shape[2:])), f"{stem}/x_nchw", f"{stem}/y_nchw"
        for name, like in ((before, x), (after, y)):
            types[name], encodings[name] = TensorType(pb.TensorProto.FLOAT, image), encodings[like]
            added[name] = stem
        nodes += [
            make_node("Reshape", before, [x, constant(f"{before}/shape", np.array(image))], before),
            make_node("Conv", stem, [before, *operands], after, group=len(gain)),
            make_node("Reshape", after, [after, constant(f"{after}/shape", np.array(shape))], y),
        ]
    return replace(network, nodes=nodes, types=types, constants=constants)


def _integer_bits(network: Network, encodings: dict[str, Encoding], node: pb.NodeProto) -> int | None:
    """None for any node but a BatchNormalization with constant statistics that runs in integers."""
    if node.op_type != "BatchNormalization" or any(node.output[1:]):
        return None
    is_encoded = node.input[0] in encodings and node.output[0] in encodings
    is_fixed = all(name in network.constants for name in node.input[1:])
    return width(node, encodings) if is_encoded and is_fixed else None


def _gain_and_shift(
    network: Network, encodings: dict[str, Encoding], node: pb.NodeProto
) -> tuple[Array, Array]:
    gamma, beta, mean, variance = map(network.value, node.input[1:])
    if own := encodings.get(node.input[1]):
        gamma = own.rounded(gamma)
    epsilon = next((each.f for each in node.attribute if each.name == "epsilon"), 1e-5)
    gain = gamma / np.sqrt(variance.astype(np.float64) + epsilon)
    return gain.astype(np.float32), (beta - mean * gain).astype(np.float32)


def _gain_encoding(gain: Array, shift: Array, source: Encoding) -> Encoding:
    """Each channel's one value is its last step, unless its int32 bias needs a coarser scale."""
    reach = np.maximum(np.abs(gain), np.abs(shift) / source.scale * (127 / BIAS_ROOM))
    if len(gain) == 1:
        return covering(0, reach[0], 8, symmetric=True)
    return replace(covering(0, reach, 8, symmetric=True), axis=0)
