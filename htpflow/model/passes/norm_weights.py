"""Gives a norm the only form that HTP accepts: over the last axis, with weights of rank 1."""

import math

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import (
    Pattern,
    Replacement,
    Rule,
    any_node,
    attribute,
    constant,
    is_used,
    require,
    shape,
)


class NormWeights(Rule):
    def patterns(self) -> list[Pattern]:
        return any_node("LayerNormalization", "RMSNormalization")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        x, *weights = filter(None, node.inputs)
        dims = shape(node.outputs[0])
        axis = attribute(node, "axis", -1) % len(dims)
        size, last = math.prod(dims[axis:]), axis == len(dims) - 1
        require(not (last and all(shape(weight) == (size,) for weight in weights)))
        require(not any(map(is_used, node.outputs[1:])))
        arrays = [constant(weight) for weight in weights]
        require(all(math.prod(array.shape[: axis - len(dims)]) == 1 for array in arrays))
        flat = [
            op.changed(weight, np.broadcast_to(array, (1,) * axis + dims[axis:]).ravel())
            for weight, array in zip(weights, arrays, strict=True)
        ]
        rows = x if last else op.reshape(x, (*dims[:axis], size))
        y = op.node(
            node.op_type, rows, *flat, axis=-1, epsilon=attribute(node, "epsilon", 1e-5), name=node.name
        )
        y.shape = ir.Shape([*dims[:axis], size])
        return [y if last else op.reshape(y, dims)]


run = NormWeights.run
