"""How each node runs, given the encodings of its tensors.

An HTP kernel reads and writes activations of one width. So a node runs at the widest of its tensors, or in
float if any of them is float, and a tensor that is stored otherwise is converted at that node's edge.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from htpflow.model.proto import pb
from htpflow.model.tensors import Array
from htpflow.quantization.encoding import Encoding, affine, centre, covering
from htpflow.quantization.graph import Network
from htpflow.quantization.lpbq import channel_scale
from htpflow.quantization.ops import MOVERS, RMS_NORMS, Role, channel_axis, role

# The HTP's 16-bit kernels for these ops write no other encoding.
FIXED_OUTPUTS = {
    "Sigmoid": affine(16, 2.0**-16, 0),
    "HardSigmoid": affine(16, 2.0**-16, 0),
    "Tanh": affine(16, 2.0**-15, -32768),
}
# Its 16-bit Log writes one value throughout if the output's step is this fine, or finer.
FAILING_LOG_STEP = 2.0**-14
_SAFE_LOG_STEP = np.float32(1.02 * FAILING_LOG_STEP)
# Half of int32 is left for the products that the accumulator adds to the bias.
BIAS_ROOM = 2**30
_CONVS = ("Conv", "ConvTranspose")


@dataclass(frozen=True)
class Step:
    """The encodings in which `node` reads and writes each tensor. None where it is not quantized.

    Attributes:
        bits: None for a node that runs in float.
        bias_scale: Of its int32 bias, if it has one.
    """

    node: pb.NodeProto
    bits: int | None
    inputs: list[Encoding | None]
    outputs: list[Encoding | None]
    bias_scale: Array | None = None


def width(node: pb.NodeProto, encodings: Mapping[str, Encoding]) -> int | None:
    """The bits that the node computes in, or None for float."""
    own = [encodings[name] for name in (*node.input, *node.output) if name in encodings]
    if any(encoding.is_float for encoding in own):
        return None
    if node.op_type in MOVERS and node.input[0] in encodings and encodings[node.input[0]].per_tensor:
        own = own[:1]
    return max([8, *(encoding.bits for encoding in own)])


def plan_step(network: Network, encodings: Mapping[str, Encoding], node: pb.NodeProto) -> Step:
    bits = width(node, encodings)
    stored = [encodings.get(name) for name in node.output]
    if bits is None:
        outputs = [None if encoding is None or encoding.is_float else encoding for encoding in stored]
        return Step(node, None, [None] * len(node.input), outputs)
    inputs = [_read_as(network, encodings, node, position, bits) for position in range(len(node.input))]
    outputs = [encoding and _written_as(node, encoding, inputs, bits) for encoding in stored]
    return Step(node, bits, inputs, outputs, _bias_scale(network, node, inputs))


def _read_as(
    network: Network, encodings: Mapping[str, Encoding], node: pb.NodeProto, position: int, bits: int
) -> Encoding | None:
    name = node.input[position]
    encoding, use = encodings.get(name), role(node, position)
    if encoding is None or (name in network.constants and use in (Role.BIAS, Role.SETTING)):
        return None
    if name not in network.constants:
        return _runtime_factor(encoding) if use is Role.WEIGHT else encoding.widened(bits)
    if use is Role.WEIGHT:
        if encoding.axis not in (None, channel_axis(node, len(network.types[name].shape))):
            encoding = covering(*network.value_span(name), 8, symmetric=True)
        if encoding.bits == 4 and encoding.per_tensor and node.op_type in _CONVS and any(node.input[2:]):
            encoding = _beside_a_bias(encoding, node, network.types[name].shape)
        return replace(encoding, signed=encoding.centred)
    if not encoding.per_tensor:
        # Only a weight can have several scales. This is a table, or a weight that another node shares.
        encoding = covering(*network.value_span(name), 8 if use is Role.GAIN else bits)
    if use is not Role.GAIN:
        return encoding.widened(bits)
    if encoding.bits == 16 and node.op_type not in RMS_NORMS and not encoding.centred:
        return covering(*encoding.span, 16, symmetric=True)
    return encoding.widened(8)


def _beside_a_bias(weight: Encoding, node: pb.NodeProto, shape: tuple[int, ...]) -> Encoding:
    """The same values in another form: the provider refuses a bias beside a single 4-bit scale."""
    axis = channel_axis(node, len(shape))
    if weight.centred and axis is not None and shape[axis] > 1:
        return affine(4, np.full(shape[axis], weight.scale), weight.offset, symmetric=True, axis=axis)
    return affine(8, weight.scale, centre(8) if weight.centred else weight.offset)


def _runtime_factor(encoding: Encoding) -> Encoding:
    """The second operand of a product has 8 bits, or 16 that are signed and symmetric.

    The compiler would narrow any other by itself. Doing it here keeps the oracle true to what runs.
    """
    if encoding.bits == 8:
        return encoding
    return replace(encoding, signed=True) if encoding.centred else covering(*encoding.span, 8)


def _written_as(node: pb.NodeProto, stored: Encoding, inputs: list[Encoding | None], bits: int) -> Encoding:
    if node.op_type in MOVERS and inputs[0]:
        return inputs[0]
    if bits == 16 and node.op_type in FIXED_OUTPUTS:
        return FIXED_OUTPUTS[node.op_type]
    return fit_for_log(stored.widened(bits)) if node.op_type == "Log" else stored.widened(bits)


def written_by_logs(network: Network, leaders: Mapping[str, str]) -> set[str]:
    """The leaders whose encoding a Log may have to write. The compiler hands a Concat's to its inputs."""
    found: set[str] = set()
    for node in network.nodes:
        joins_one = node.op_type == "Concat" and any(leaders.get(name, name) in found for name in node.input)
        if joins_one or node.op_type == "Log":
            found.add(leaders.get(node.output[0], node.output[0]))
    return found


def fit_for_log(encoding: Encoding) -> Encoding:
    """`encoding`, with coarser steps if a Log cannot write such fine ones."""
    if encoding.bits == 16 and encoding.scale < _SAFE_LOG_STEP:
        return replace(encoding, scale=np.full_like(encoding.scale, _SAFE_LOG_STEP))
    return encoding


def _bias_scale(network: Network, node: pb.NodeProto, inputs: list[Encoding | None]) -> Array | None:
    has_bias = len(inputs) > 2 and role(node, 2) is Role.BIAS and node.input[2] in network.constants
    if not (has_bias and inputs[0] and inputs[1]):
        return None
    return np.asarray(np.maximum(inputs[0].scale * channel_scale(inputs[1]), np.finfo(np.float32).tiny))


def bias_steps(network: Network, step: Step) -> Array:
    """The bias in units of its scale, rounded but not yet limited to int32."""
    assert step.bias_scale is not None
    steps: Array = np.rint(network.value(step.node.input[2]).astype(np.float64) / step.bias_scale)
    return steps
