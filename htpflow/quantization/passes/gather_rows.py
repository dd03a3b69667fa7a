"""Widens the rows of a Gather by one element where HTP's kernel for short rows would pick wrong ones.

That kernel runs for integer rows of 8, 16 or 32 bytes, from a table of up to 64 kB, at 32 indices or more.
"""

import math

import numpy as np

from htpflow.model.proto import attributes
from htpflow.model.tensors import dtype_name
from htpflow.quantization.graph import Node, QuantGraph
from htpflow.quantization.op_rules import bitwidth
from htpflow.quantization.passes.builder import Builder

_ROW_BYTES = (8, 16, 32)
_MAX_TABLE_BYTES = 2**16
_MIN_INDICES = 32
# HTP computes with int64 as int32.
_MAX_ITEM_BYTES = 4


def run(graph: QuantGraph) -> int:
    matches = [node for node in graph.nodes if node.op_type == "Gather" and _is_at_risk(graph, node)]
    for node in matches:
        (table, indices), (outer, rows, width) = node.input, _view(graph, node)
        count = math.prod(graph.shape(indices))
        with Builder(graph, node) as op:
            narrow = op.reshape(table, (outer, rows, width))
            wide = op.add(
                "Concat", [narrow, _columns(op, narrow, (outer, rows, 1))], (outer, rows, width + 1), axis=2
            )
            picked = op.main(
                [wide, op.reshape(indices, (count,))], (outer, count, width + 1), "Gather", axis=1
            )
            op.reshape(_columns(op, picked, (outer, count, width)), graph.shape(node.output[0]))
    return len(matches)


def _view(graph: QuantGraph, node: Node) -> tuple[int, int, int]:
    """The table's shape as [all before the axis, the axis, all after it]."""
    dims, axis = graph.shape(node.input[0]), attributes(node).get("axis", 0)
    return math.prod(dims[:axis]), dims[axis], math.prod(dims[axis:][1:])


def _is_at_risk(graph: QuantGraph, node: Node) -> bool:
    table, indices = node.input
    if graph.is_float(table):
        item_bytes = (bitwidth(node, graph.encodings) or 0) // 8
    else:
        item_bytes = min(np.dtype(dtype_name(graph.types[table].code)).itemsize, _MAX_ITEM_BYTES)
    _, rows, width = _view(graph, node)
    is_short = width * item_bytes in _ROW_BYTES and rows * width * item_bytes <= _MAX_TABLE_BYTES
    return is_short and math.prod(graph.shape(indices)) >= _MIN_INDICES


def _columns(op: Builder, x: str, shape: tuple[int, int, int]) -> str:
    """The first columns of `x`."""
    bounds = {"starts": 0, "ends": shape[2], "axes": 2}
    return op.add("Slice", [x, *(op.constant(name, np.array([n])) for name, n in bounds.items())], shape)
