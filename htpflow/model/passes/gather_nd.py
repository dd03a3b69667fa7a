"""Turns GatherND into a Gather of rows. HTP has no GatherND for flags, and runs it in float at 16 bits.

`hidden[arange(batch), last_token]`, with which CLIP and decoders pool their tokens, is exported this way.
"""

import math

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.constant_gather import is_weight
from htpflow.model.passes.rule import (
    Pattern,
    Replacement,
    Rule,
    any_node,
    attribute,
    constant,
    inputs,
    require,
    shape,
)


class GatherNd(Rule):
    def patterns(self) -> list[Pattern]:
        return any_node("GatherND")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        data, indices = inputs(node, 2)
        require(data.const_value is not None or not is_weight(data))
        dims, batch_dims, (*taken, depth) = shape(data), attribute(node, "batch_dims", 0), shape(indices)
        batches, indexed, row = dims[:batch_dims], dims[batch_dims:][:depth], dims[batch_dims + depth :]
        count = math.prod(taken)

        coordinates = op.reshape(indices, (count, depth), "coordinates")
        from_end = op.Cast(op.Less(coordinates, 0), to=ir.DataType.INT64)
        coordinates = op.Add(coordinates, op.Mul(from_end, indexed))
        offsets = op.Mul(coordinates, [math.prod(indexed[axis + 1 :]) for axis in range(depth)])
        rows = op.ReduceSum(offsets, [1], keepdims=0, label="rows")
        if batch_dims:
            starts = np.arange(math.prod(batches)) * math.prod(indexed)
            rows = op.Add(rows, starts.repeat(count // len(starts)))
        flat, result = (math.prod(batches + indexed), math.prod(row)), shape(node.outputs[0])
        if data.const_value is not None and data.dtype == ir.DataType.FLOAT:
            table = op.changed(data, constant(data).reshape(flat))  # Overrides can go on naming it.
        else:
            table = op.reshape(data, flat, "table")
        return [op.reshape(op.Gather(table, rows, name=node.name), result)]


run = GatherNd.run
