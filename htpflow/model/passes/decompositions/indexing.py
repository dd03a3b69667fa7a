"""Decomposes operators that pick or place elements into Gathers along one axis.

Index arithmetic is written as nodes, whether the indices are constant or not. Constant ones then fold.
"""

import math
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.decompositions.base import (
    Decomposition,
    Emitter,
    dtype,
    is_float,
    require_size,
    setting,
)
from htpflow.model.passes.rule import attribute, constant, inputs, require, shape
from htpflow.model.tensors import Array
from htpflow.model.topology import Shape

_REDUCTIONS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_COMBINATIONS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_NEUTRAL = {"add": 0, "mul": 1}


def _strides(dims: Shape) -> Array:
    return np.array([math.prod(dims[axis + 1 :]) for axis in range(len(dims))])


def _from_the_start(op: Emitter, indices: ir.Value, sizes: Any) -> ir.Value:
    """Make negative indices positive, since HTP's kernels take no index that counts from the end."""
    return op.Where(op.Less(indices, 0), op.Add(indices, sizes), indices)


def _row_numbers(op: Emitter, indices: ir.Value, dims: Shape) -> ir.Value:
    """From tuples of coordinates in `dims` to one vector of row-major positions."""
    count = math.prod(shape(indices)[:-1])
    if indices.const_value is not None:
        return op.constant(constant(indices).reshape(count, -1) % dims @ _strides(dims), "rows")
    tuples = _from_the_start(op, op.reshape(indices, (count, len(dims))), dims)
    return op.reshape(
        tuples if len(dims) == 1 else op.ReduceSum(op.Mul(tuples, _strides(dims)), [1]), [count]
    )


def _as_rows(op: Emitter, x: ir.Value, count: int) -> ir.Value:
    return op.reshape(x, (count, math.prod(shape(x)) // count))


def _scatter_nd(op: Emitter, node: ir.Node) -> ir.Value:
    x, indices, updates = inputs(node, 3)
    reduction, indexed = attribute(node, "reduction", "none"), shape(x)[: shape(indices)[-1]]
    if reduction in ("none", "add", "mul") and is_float(x):
        op.keep_at("fp16")
    require(reduction != "none" or is_float(x) or x.dtype == ir.DataType.BOOL)
    require(math.prod(shape(updates)), "it has no updates")
    rows = _row_numbers(op, indices, indexed)
    data = _as_rows(op, x, math.prod(indexed))
    return op.reshape(_scatter(op, data, rows, _as_rows(op, updates, shape(rows)[0]), reduction), shape(x))


def _scatter_elements(op: Emitter, node: ir.Node) -> ir.Value:
    x, indices, updates = inputs(node, 3)
    reduction, dims = attribute(node, "reduction", "none"), shape(x)
    require(reduction != "none")
    axis, strides, count = attribute(node, "axis", 0), _strides(dims), math.prod(shape(indices))
    others = np.indices(shape(indices)).reshape(len(dims), count)
    others[axis] = 0
    if indices.const_value is not None:
        rows = op.constant(constant(indices).ravel() % dims[axis] * strides[axis] + strides @ others, "rows")
    else:
        own = _from_the_start(op, op.reshape(indices, [count]), dims[axis])
        rows = op.Add(op.scaled(own, strides[axis]), strides @ others)
    result = _scatter(op, _as_rows(op, x, math.prod(dims)), rows, _as_rows(op, updates, count), reduction)
    return op.reshape(result, dims)


def _scatter(op: Emitter, data: ir.Value, rows: ir.Value, updates: ir.Value, reduction: str) -> ir.Value:
    """Write the matrix `updates` into those `rows` of the matrix `data`."""
    require(reduction in ("none", *_REDUCTIONS), f"its reduction {reduction} is unknown")
    (height, width), count = shape(data), shape(rows)[0]
    if reduction == "none":
        return _overwrite(op, data, rows, updates)
    if rows.const_value is not None:
        table = _writers(constant(rows), height, width)
        missed = _NEUTRAL[reduction] if reduction in _NEUTRAL else op.reshape(data, (height, 1, width))
        candidates = op.Where((table < count)[..., None], op.Gather(updates, table % count), missed)
    elif reduction == "add" and is_float(data):
        require_size(count, height)
        hits = op.Where(op.Equal(op.reshape(rows, (count, 1)), np.arange(height)), 1.0, 0.0)
        # The ones and zeros are the second operand, since that may be narrowed to 8 bits.
        return op.Add(data, op.transpose(op.MatMul(op.transpose(updates, [1, 0]), hits), [1, 0]))
    else:
        require_size(count, height, width)
        hits = op.Equal(op.reshape(rows, (count, 1)), np.arange(height).reshape(height, 1, 1))
        missed = _NEUTRAL[reduction] if reduction in _NEUTRAL else op.reshape(data, (height, 1, width))
        candidates = op.Where(hits, updates, missed)
    return op.node(
        _COMBINATIONS[reduction], data, op.node(_REDUCTIONS[reduction], candidates, [1], keepdims=0)
    )


def _overwrite(op: Emitter, data: ir.Value, rows: ir.Value, updates: ir.Value) -> ir.Value:
    """Only row numbers are scattered, which needs no encoding."""
    (height, width), count = shape(data), shape(rows)[0]
    if rows.const_value is not None and width > 1:  # HTP's Concat of single columns is wrong, or hangs.
        sources = np.arange(height)
        sources[constant(rows)] = height + np.arange(count)
        return op.take(op.Concat(data, updates, axis=0), 0, sources)
    writers = op.ScatterElements(np.full(height, -1, np.int32), rows, np.arange(count, dtype=np.int32))
    written = op.reshape(op.Greater(writers, -1), (height, 1))
    return op.Where(written, op.Gather(updates, op.Max(writers, 0)), data)


def _writers(targets: Array, height: int, width: int) -> Array:
    """For each of `height` rows, the positions in `targets` that name it, filled up with len(targets)."""
    order = np.flatnonzero(targets >= 0)
    order = order[np.argsort(targets[order], kind="stable")]
    ranks = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])
    depth = int(ranks.max(initial=0)) + 1
    require_size(height, depth, width)
    table = np.full((height, depth), len(targets))
    table[targets[order], ranks] = order
    return table


def _tensor_scatter(op: Emitter, node: ir.Node) -> ir.Value:
    past, update, starts = inputs(node, 3)
    dims = shape(past)
    axis = attribute(node, "axis", -2) % len(dims)
    batch, slots, length = dims[0], dims[axis], shape(update)[axis]
    starts = op.constant(np.zeros(batch, np.int64), "starts") if starts is None else starts
    if circular := attribute(node, "mode") == "circular":
        starts = op.Mod(starts, slots)
    results = []
    items = (op.split(each, 0, [1] * batch) for each in (op.Concat(past, update, axis=axis), starts))
    for both, start in zip(*items, strict=True):
        offsets = op.Sub(np.arange(slots), start)
        offsets = _from_the_start(op, offsets, slots) if circular else offsets
        written = op.And(op.Greater(offsets, -1), op.Less(offsets, length))
        results.append(
            op.Gather(both, op.Where(written, op.Add(offsets, slots), np.arange(slots)), axis=axis)
        )
    return op.concat(results, 0)


def _slice(op: Emitter, node: ir.Node) -> ir.Value:
    """At a computed position, with a length that the export declares."""
    x, starts, ends, axes, steps = inputs(node, 5)
    if starts.const_value is not None and ends.const_value is not None:
        return _backward_slice(op, node)
    [count], dims = shape(starts), shape(node.outputs[0])
    settings = setting(axes, "axes", range(count)), setting(steps, "steps", [1] * count)
    result: ir.Value = x
    for start, axis, step in zip(op.split(starts, 0, [1] * count), *settings, strict=True):
        size = shape(x)[axis]
        first = op.Clip(_from_the_start(op, start, size), 0, size - 1)
        result = op.Gather(result, op.Add(first, np.arange(dims[axis]) * step), axis=axis)
    return result


def _backward_slice(op: Emitter, node: ir.Node) -> ir.Value:
    """At rank 5, a negative step can crash the kernel. One axis at a time takes rank 3."""
    x, starts, ends, axes, steps = inputs(node, 5)
    require(len(shape(x)) == 5 and steps is not None and constant(steps).min() < 0)
    op.keep_at()
    result: ir.Value = x
    listed = setting(axes, "axes", range(shape(starts)[0]))
    for start, end, axis, step in zip(constant(starts), constant(ends), listed, constant(steps), strict=True):
        dims = list(shape(result))
        part = op.Slice(op.around(result, axis), [start], [end], [1], [step])
        dims[axis] = shape(part)[1]
        result = op.reshape(part, dims)
    return result


def _reverse_sequence(op: Emitter, node: ir.Node) -> ir.Value:
    x, lengths = inputs(node, 2)
    time, dims = attribute(node, "time_axis", 0), shape(x)
    places = np.indices(dims[:2])
    lengths = op.reshape(lengths, (dims[0], 1) if time else (1, dims[1]))
    times = op.Where(op.Greater(lengths, places[time]), op.Sub(lengths, places[time] + 1), places[time])
    strides = _strides(dims[:2])
    rows = op.Add(op.scaled(times, strides[time]), places[1 - time] * strides[1 - time])
    return op.reshape(op.Gather(_as_rows(op, x, dims[0] * dims[1]), rows), dims)


def _one_hot(op: Emitter, node: ir.Node) -> ir.Value:
    indices, depth, values = inputs(node, 3)
    count, dims = int(np.asarray(setting(depth, "depth")).item()), shape(indices)
    axis = attribute(node, "axis", -1) % (len(dims) + 1)
    spread = op.reshape(indices, (math.prod(dims[:axis]), 1, math.prod(dims[axis:])))
    spread = spread if dtype(spread).kind == "i" else op.cast(spread, ir.DataType.INT32)
    hot = op.Equal(_from_the_start(op, spread, count), np.arange(count)[:, None])
    off, on = op.split(values, 0, [1, 1])
    return op.reshape(op.Where(hot, on, off), shape(node.outputs[0]))


def _trilu(op: Emitter, node: ir.Node) -> ir.Value:
    x, diagonal = inputs(node, 2)
    rows, columns = np.indices(shape(x)[-2:])
    distance = op.constant(columns - rows, "distance")
    comparison = "GreaterOrEqual" if attribute(node, "upper", 1) else "LessOrEqual"
    kept = op.node(comparison, distance, 0 if diagonal is None else diagonal)
    return op.And(kept, x) if x.dtype == ir.DataType.BOOL else op.Where(kept, x, 0)


def window_places(dims: Shape, kernel: Shape, node: ir.Node, starts: Shape, counts: Shape) -> Array:
    """The row-major position in `dims` of each tap of each window, as [windows, taps]. -1 is padding."""
    rank = len(dims)
    strides, dilations = (np.array(attribute(node, name, [1] * rank)) for name in ("strides", "dilations"))
    require_size(*counts, *kernel)
    windows, taps = (np.indices(each).reshape(rank, -1).T for each in (counts, kernel))
    places = (windows * strides - starts)[:, None] + taps * dilations
    return np.where(((places >= 0) & (places < dims)).all(axis=-1), places @ _strides(dims), -1)


def _col2im(op: Emitter, node: ir.Node) -> ir.Value:
    """Each pixel gathers and sums the column entries that fall on it."""
    x, _, block = inputs(node, 3)
    batch, channels, *image = shape(node.outputs[0])
    kernel, rank = setting(block, "block_shape"), len(image)
    pads = np.reshape(attribute(node, "pads", [0] * 2 * rank), (2, rank))
    reach = (np.array(kernel) - 1) * attribute(node, "dilations", 1) + 1
    counts = (image + pads.sum(axis=0) - reach) // attribute(node, "strides", 1) + 1
    targets = window_places(tuple(image), kernel, node, pads[0], tuple(counts)).T.ravel()
    entries = op.Concat(_as_rows(op, x, batch * channels), np.zeros((batch * channels, 1)), axis=1)
    table = _writers(targets, math.prod(image), batch * channels)
    return op.reshape(op.ReduceSum(op.Gather(entries, table.T, axis=1), [1]), (batch, channels, *image))


def _max_unpool(op: Emitter, node: ir.Node) -> ir.Value:
    x, indices, given = inputs(node, 3)
    dims = setting(given, "output_shape") or shape(node.outputs[0])
    count = math.prod(shape(x))
    sources = op.ScatterElements(
        np.full(math.prod(dims), count, np.int32),
        op.reshape(indices, [count]),
        np.arange(count, dtype=np.int32),
    )
    return op.reshape(op.Gather(op.Concat(op.reshape(x, [count]), [0], axis=0), sources), dims)


class Indexing(Decomposition):
    functions: ClassVar = {
        "Col2Im": _col2im,
        "MaxUnpool": _max_unpool,
        "OneHot": _one_hot,
        "ReverseSequence": _reverse_sequence,
        "ScatterElements": _scatter_elements,
        "ScatterND": _scatter_nd,
        "Slice": _slice,
        "TensorScatter": _tensor_scatter,
        "Trilu": _trilu,
    }
