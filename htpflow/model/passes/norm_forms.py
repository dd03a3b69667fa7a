"""Gives normalizations the forms that HTP accepts and computes correctly."""

import math

import numpy as np
import onnx_ir as ir

from htpflow.model.opset import WITHDRAWN
from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import (
    Pattern,
    Replacement,
    Rule,
    any_node,
    attribute,
    constant,
    inputs,
    is_used,
    require,
    shape,
)


class NormWeights(Rule):
    """Gives a norm the only form that HTP accepts: over the last axis, with weights of rank 1."""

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


class RmsNormRank(Rule):
    """RMSNormalization of rank 4 or more to rank 3.

    Devices compute the rank-4 form wrongly while the emulator gets it right, so no numeric gate would see it.
    """

    def patterns(self) -> list[Pattern]:
        return any_node("RMSNormalization")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        x, scale = inputs(node, 2)
        dims = shape(node.outputs[0])
        require(len(dims) > 3 and attribute(node, "axis", -1) in (-1, len(dims) - 1))
        require(scale.shape is None or len(scale.shape) <= 1)
        rows = op.reshape(x, (dims[0], math.prod(dims[1:-1]), dims[-1]))
        y = op.RMSNormalization(
            rows, scale, axis=-1, epsilon=attribute(node, "epsilon", 1e-5), name=node.name
        )
        return [op.reshape(y, dims)]


class OldGroupNorm(Rule):
    """GroupNormalization before opset 21 to InstanceNormalization, which also has a weight for each group."""

    def patterns(self) -> list[Pattern]:
        return any_node("GroupNormalization", domain=WITHDRAWN)

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        (x, *weights), epsilon = inputs(node, 3), attribute(node, "epsilon", 1e-5)
        grouped = op.Reshape(x, [0, attribute(node, "num_groups"), -1], label="grouped")
        normed = op.InstanceNormalization(grouped, *weights, epsilon=epsilon, label="normed", name=node.name)
        return [op.Reshape(normed, op.Shape(x))]
