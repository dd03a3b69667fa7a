"""Binds an encoding from a file or a QDQ model to the tensor that it names, and settles its axis."""

import math
from collections.abc import Mapping
from dataclasses import replace

from htpflow.errors import InputError
from htpflow.model.sqnr import sqnr_db
from htpflow.quantization.encoding import Encoding
from htpflow.quantization.graph import QuantGraph
from htpflow.quantization.op_rules import channel_axis, takes_blocks


def bind(graph: QuantGraph, encodings: Mapping[str, Encoding], label: str) -> dict[str, Encoding]:
    """Those of `encodings` that the graph uses, with their axes settled. A bias's is left out."""
    result = {}
    for name, encoding in encodings.items():
        if name in graph.activations or name in graph.parameters:
            try:
                result[name] = encoding if encoding.is_float else _fit(graph, name, encoding)
            except ValueError as error:
                raise InputError(f"{label}: tensor {name!r}: {error}") from None
    return {name: encoding for name, encoding in result.items() if encoding.bits != 32}


def _fit(graph: QuantGraph, name: str, encoding: Encoding) -> Encoding:
    if name in graph.activations:
        if encoding.bits not in (8, 16):
            raise ValueError(f"an activation has 8 or 16 bits on the HTP, not {encoding.bits}.")
        if not encoding.per_tensor:
            raise ValueError(f"an activation has one scale on the HTP, not {encoding.scale.size}.")
    if encoding.per_tensor and not encoding.block_size:
        return encoding
    shape, axis = graph.shape(name), _axis(graph, name, encoding.axis)
    channels = shape[axis] if shape else 1
    blocks, rest = divmod(encoding.scale.size, channels)
    if encoding.block_size:
        return _shaped(encoding, shape, axis, (channels, _blocks(graph, name, encoding.block_size)))
    if graph.is_weight(name) and len(shape) > 1 and blocks > 1 and not (rest or shape[1 - axis] % blocks):
        return _undeclared_blocks(graph, name, replace(encoding, block_size=shape[1 - axis] // blocks))
    return _shaped(encoding, shape, axis, (channels,))


def _axis(graph: QuantGraph, name: str, stated: int | None) -> int:
    rank, node = len(graph.shape(name)), graph.parameters[name].node
    axis = channel_axis(node, rank) if graph.is_weight(name) else None
    stated = None if stated is None else stated % max(rank, 1)
    if axis is None:
        return stated or 0
    if stated not in (None, axis):
        raise ValueError(
            f"its scales lie along axis {stated}, but the output channels of {node.op_type} {node.name} lie "
            f"along axis {axis}. Export it again with that axis."
        )
    return axis


def _shaped(encoding: Encoding, shape: tuple[int, ...], axis: int, layout: tuple[int, ...]) -> Encoding:
    if encoding.scale.size != math.prod(layout):
        raise ValueError(
            f"it has {encoding.scale.size} scales, but its shape {list(shape)} needs {math.prod(layout)} "
            f"along axis {axis}. Export the encodings again from this model."
        )
    return replace(
        encoding, scale=encoding.scale.reshape(layout), offset=encoding.offset.reshape(layout), axis=axis
    )


def _undeclared_blocks(graph: QuantGraph, name: str, flat: Encoding) -> Encoding:
    """Format 0.6.1 lists block scales with no block size, and in no stated order. The weight shows which."""
    by_channel = _fit(graph, name, flat)
    if by_channel.axis == 0:
        return by_channel
    layout, values = by_channel.scale.shape[::-1], graph.value(name)
    by_block = replace(by_channel, scale=flat.scale.reshape(layout).T, offset=flat.offset.reshape(layout).T)
    return max(by_channel, by_block, key=lambda each: sqnr_db(values, each.rounded(values)))


def _blocks(graph: QuantGraph, name: str, block_size: int) -> int:
    shape, node = graph.shape(name), graph.parameters[name].node
    if not (graph.is_weight(name) and takes_blocks(node, shape, block_size)):
        raise ValueError(
            f"blocks of {block_size} do not fit {node.op_type} {node.name} with shape {list(shape)}. They "
            "need a MatMul, Gemm or 1x1 Conv whose input channels come in whole blocks. Export it per "
            "channel."
        )
    return shape[0] * shape[1] // shape[channel_axis(node, len(shape)) or 0] // block_size
