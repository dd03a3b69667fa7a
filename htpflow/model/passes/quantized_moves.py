"""Puts data movement on quantized integers, such as a MaxPool between two QLinearConv, into QDQ form.

The node then moves floats, so later passes and the encodings treat it like any other.
"""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.builder import Builder, Workspace
from htpflow.model.passes.rule import attribute, constant, inputs
from htpflow.operators.op import Tie
from htpflow.operators.table import OPS, PLAIN

_PICKS = ("ArgMax", "ArgMin")


class Grid(NamedTuple):
    """The one scale and zero point of a QuantizeLinear or DequantizeLinear."""

    scale: ir.Value
    zero_point: ir.Value | None


def run(workspace: Workspace) -> int:
    graph, count = workspace.model.graph, 0
    later = _grids_from_readers(graph)
    for node in list(graph):
        x = inputs(node, 1)[0]
        if not (x and x.dtype and x.dtype.is_integer() and x.dtype.bitwidth <= 16):
            continue
        grid = _grid(x.producer(), "QuantizeLinear") or later.get(x)
        if grid and (_moves(node) or node.op_type in _PICKS):
            _wrap(workspace, node, grid, x.dtype)
            count += 1
    return count


def _moves(node: ir.Node) -> bool:
    row = OPS.get(node.op_type, PLAIN)
    return not node.domain and (row.moves_data or row.tie is Tie.JOINS or row.fill is not None)


def _grid(node: ir.Node | None, op_type: str) -> Grid | None:
    if node is None or node.op_type != op_type:
        return None
    _, scale, zero_point = inputs(node, 3)
    is_fixed = all(
        each is None or (each.const_value and each.const_value.size == 1) for each in (scale, zero_point)
    )
    return Grid(scale, zero_point) if is_fixed and not attribute(node, "block_size") else None


def _grids_from_readers(graph: ir.Graph) -> dict[ir.Value, Grid]:
    """The Grid of each integer tensor that reaches a DequantizeLinear, such as a table or an input."""
    grids: dict[ir.Value, Grid] = {}
    for node in reversed(graph):
        moved = (grids.get(each) for each in node.outputs if _moves(node))
        if grid := _grid(node, "DequantizeLinear") or next(filter(None, moved), None):
            grids[inputs(node, 1)[0]] = grid
    return grids


def _wrap(workspace: Workspace, node: ir.Node, grid: Grid, dtype: ir.DataType) -> None:
    op, graph, row = Builder(node, workspace), workspace.model.graph, OPS[node.op_type]
    for position, value in enumerate(node.inputs if row.tie is Tie.JOINS else node.inputs[:1]):
        node.replace_input_with(position, op.DequantizeLinear(value, *grid))
    if row.fill and attribute(node, "mode", "constant") == "constant":
        node.resize_inputs(max(len(node.inputs), row.fill + 1))
        node.replace_input_with(row.fill, _real(op, node.inputs[row.fill], grid))
    elif row.fill and len(node.inputs) > row.fill:
        node.replace_input_with(row.fill, None)
    graph.insert_before(node, op.nodes)
    for value in op.constants:
        graph.register_initializer(value)
    for result in (each for each in node.outputs if each.dtype == dtype):
        uses = list(result.uses())
        integers = op.QuantizeLinear(result, *grid, output_dtype=None if grid.zero_point else int(dtype))
        graph.insert_after(node, op.nodes[-1])
        integers.type, integers.shape = ir.TensorType(dtype), result.shape
        result.type = ir.TensorType(ir.DataType.FLOAT)
        for reader, position in uses:
            reader.replace_input_with(position, integers)
        if result.is_graph_output():
            result.name, integers.name = integers.name, result.name
            graph.outputs[graph.outputs.index(result)] = integers


def _real(op: Builder, steps: ir.Value | None, grid: Grid) -> ir.Value:
    """The real value of an integer pad value. An absent one is the integer 0."""
    if steps and steps.const_value is None:
        return op.DequantizeLinear(steps, *grid)
    value, zero = (int(constant(each).item()) if each else 0 for each in (steps, grid.zero_point))
    return op.constant(np.float32((value - zero) * constant(grid.scale).item()), "fill")
