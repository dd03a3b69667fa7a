"""Binds an encoding from a file or a QDQ model to its tensor, and infers its axis and blocks."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

from htpflow.errors import InputError
from htpflow.model.sqnr import sqnr_db
from htpflow.quantization.encoding import Encoding, moved
from htpflow.quantization.graph import QuantGraph, Shape
from htpflow.quantization.op_rules import block_axis, channel_axis, takes_blocks


def bind(graph: QuantGraph, encodings: Mapping[str, Encoding], label: str) -> dict[str, Encoding]:
    """Those of `encodings` that the graph uses, with their axes and blocks inferred. Biases are left out."""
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
    if encoding.tile:
        return _from_tiles(graph, name, encoding)
    shape, usual = graph.shape(name) or (1,), _channel_axis(graph, name)
    axis = (usual or 0) if encoding.axis is None else encoding.axis % len(shape)
    if size := encoding.block_size:
        return _from_tiles(graph, name, _tiles(encoding, shape, axis, size, by_channel=True))
    if encoding.scale.size == shape[axis]:
        return replace(encoding, axis=axis)
    if not (readings := list(_readings(graph, name, encoding, axis))):
        raise _miscount(encoding, shape, shape[axis], axis)
    values = graph.value(name)
    return max(readings, key=lambda each: sqnr_db(values, each.rounded(values)))


def _channel_axis(graph: QuantGraph, name: str) -> int | None:
    return (
        channel_axis(graph.parameters[name].node, len(graph.shape(name))) if graph.is_weight(name) else None
    )


def _readings(graph: QuantGraph, name: str, flat: Encoding, axis: int) -> Iterator[Encoding]:
    """The possible layouts of a list of scales that is not one per channel. The weight's values decide which.

    The older formats record no axis, and 0.6.1 lists block scales with no block size and in no stated order.
    """
    shape = graph.shape(name)
    blocks, rest = divmod(flat.scale.size, shape[axis] if shape else 1)
    is_usual = len(shape) > 1 and axis == (_channel_axis(graph, name) or 0)
    if is_usual and blocks > 1 and not (rest or shape[block_axis(axis)] % blocks):
        for by_channel in (True, False) if axis else (True,):
            size = shape[block_axis(axis)] // blocks
            yield _from_tiles(graph, name, _tiles(flat, shape, axis, size, by_channel=by_channel))
    if flat.axis is None:
        yield from (replace(flat, axis=other) for other, size in enumerate(shape) if size == flat.scale.size)


def _tiles(flat: Encoding, shape: Shape, axis: int, size: int, *, by_channel: bool) -> Encoding:
    """A list of block scales, in the rank of their tensor."""
    along = block_axis(axis)
    if along >= len(shape):
        raise ValueError(f"blocks do not fit its shape {list(shape)}. Export it per tensor.")
    channels, blocks = shape[axis], math.ceil(shape[along] / size)
    if flat.scale.size != channels * blocks:
        raise _miscount(flat, shape, channels * blocks, axis)
    layout = [{axis: channels, along: blocks}.get(each, 1) for each in range(len(shape))]
    scale, offset = (
        (array.reshape(channels, blocks).T if axis and by_channel else array).reshape(layout)
        for array in (flat.scale, flat.offset)
    )
    tile = tuple({axis: 1, along: size}.get(each, whole) for each, whole in enumerate(shape))
    return replace(flat, scale=scale, offset=offset, axis=None, block_size=None, tile=tile)


def _from_tiles(graph: QuantGraph, name: str, encoding: Encoding) -> Encoding:
    """Convert tiled scales to blocks of each output channel, if they fit and the consumer takes blocks."""
    shape, axis, tile = graph.shape(name), _channel_axis(graph, name), encoding.tile or ()
    # Exporters leave out the trailing ones of a 1x1 convolution's shape, or the leading ones of a matrix's.
    ones = (1,) * (len(shape) - len(tile))
    tile = ones + tile if axis else tile + ones
    needed = [math.ceil(whole / size) for whole, size in zip(shape, tile, strict=False)]
    if len(tile) != len(shape) or [n for n in encoding.scale.shape if n > 1] != [n for n in needed if n > 1]:
        raise ValueError(
            f"its scales have shape {list(encoding.scale.shape)}, but its shape {list(shape)} needs "
            f"{needed}. Export the encodings again from this model."
        )
    scale, offset = encoding.scale.reshape(needed), encoding.offset.reshape(needed)
    if axis is not None and tile[axis] == 1:
        size = tile[block_axis(axis)]
        if takes_blocks(graph.parameters[name].node, shape, size):
            scale, offset = (each.swapaxes(0, axis).reshape(shape[axis], -1) for each in (scale, offset))
            return replace(encoding, scale=scale, offset=offset, axis=axis, block_size=size, tile=None)
    return moved(replace(encoding, scale=scale, offset=offset, tile=tile), shape, lambda same: same)


def _miscount(encoding: Encoding, shape: Shape, needed: int, axis: int) -> ValueError:
    return ValueError(
        f"it has {encoding.scale.size} scales, but its shape {list(shape)} needs {needed} along axis {axis}. "
        "Export the encodings again from this model."
    )
