"""An encoding from a file or a QDQ model, laid onto the tensor that it names."""

import math
from collections.abc import Mapping
from dataclasses import replace

from htpflow.encodings.encoding import Encoding
from htpflow.encodings.network import Network
from htpflow.encodings.ops import channel_axis, takes_blocks
from htpflow.errors import InputError


def fitted(network: Network, encodings: Mapping[str, Encoding], label: str) -> dict[str, Encoding]:
    """Those of `encodings` that the network uses, with their axes settled. A bias's is never used."""
    result = {}
    for name, encoding in encodings.items():
        if name in network.activations or name in network.parameters:
            try:
                result[name] = encoding if encoding.is_float else _fit(network, name, encoding)
            except ValueError as error:
                raise InputError(f"{label}: tensor {name!r}: {error}") from None
    return {name: encoding for name, encoding in result.items() if encoding.bits != 32}


def _fit(network: Network, name: str, encoding: Encoding) -> Encoding:
    if name in network.activations:
        if encoding.bits not in (8, 16):
            raise ValueError(f"an activation has 8 or 16 bits on the HTP, not {encoding.bits}.")
        if not encoding.per_tensor:
            raise ValueError(f"an activation has one scale on the HTP, not {encoding.scale.size}.")
    if encoding.per_tensor and not encoding.block_size:
        return encoding
    shape, node = network.types[name].shape, network.parameters[name].node
    axis = channel_axis(node, len(shape)) if network.is_weight(name) else None
    stated = None if encoding.axis is None else encoding.axis % max(len(shape), 1)
    if axis is None:
        axis = stated or 0
    elif stated not in (None, axis):
        raise ValueError(
            f"its scales lie along axis {stated}, but the output channels of {node.op_type} {node.name} lie "
            f"along axis {axis}. Export it again with that axis."
        )
    channels = shape[axis] if shape else 1
    layout = (
        (channels,) if not encoding.block_size else (channels, _blocks(network, name, encoding.block_size))
    )
    if encoding.scale.size != (needed := math.prod(layout)):
        raise ValueError(
            f"it has {encoding.scale.size} scales, but its shape {list(shape)} needs {needed} along axis "
            f"{axis}. Export the encodings again from this model."
        )
    return replace(
        encoding, scale=encoding.scale.reshape(layout), offset=encoding.offset.reshape(layout), axis=axis
    )


def _blocks(network: Network, name: str, block_size: int) -> int:
    shape, node = network.types[name].shape, network.parameters[name].node
    if not (network.is_weight(name) and takes_blocks(node, shape, block_size)):
        raise ValueError(
            f"blocks of {block_size} do not fit {node.op_type} {node.name} with shape {list(shape)}. They "
            "need a MatMul, Gemm or 1x1 Conv whose input channels come in whole blocks. Export it per "
            "channel."
        )
    return shape[0] * shape[1] // shape[channel_axis(node, len(shape)) or 0] // block_size
