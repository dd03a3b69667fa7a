"""What the two norm fusions share: the division by a root mean square, and the weights after it."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import onnx_ir as ir

from htpflow.model.passes.rule import Pattern, attribute, constant, require, shape

_SQUARES: tuple[Pattern, ...] = (lambda op, x: op.Pow(x, 2.0), lambda op, x: op.Mul(x, x))
_DIVISIONS: tuple[Pattern, ...] = (
    lambda op, x, root: op.Div(x, root),
    lambda op, x, root: op.Mul(x, op.Reciprocal(root)),
    lambda op, x, root: op.Mul(op.Reciprocal(root), x),
    lambda op, x, root: op.Mul(x, op.Div(1.0, root)),
    lambda op, x, root: op.Mul(op.Div(1.0, root), x),
)


def normalisations() -> Iterator[Pattern]:
    """Each way to spell x / sqrt(mean(x * x) + epsilon). The mean is bound as `mean_square`."""

    def spelling(square: Pattern, divide: Pattern) -> Pattern:
        def pattern(op: Any, x: Any, axes: Any, epsilon: Any) -> Any:
            mean = op.ReduceMean(square(op, x), axes, _outputs=["mean_square"])
            return divide(op, x, op.Sqrt(op.Add(mean, epsilon)))

        return pattern

    return (spelling(square, divide) for square, divide in product(_SQUARES, _DIVISIONS))


def require_last_axis(mean: ir.Value) -> None:
    node = mean.producer()
    assert node
    last = len(shape(node.inputs[0])) - 1
    require(constant(node.inputs[1]).tolist() in ([-1], [last]) and attribute(node, "keepdims", 1))


def is_weight(value: ir.Value | None, x: ir.Value) -> bool:
    """Whether it is a constant that varies along the last axis of `x` alone."""
    if value is None or value.const_value is None:
        return False
    dims = shape(value)
    return len(dims) <= len(shape(x)) and all(size == 1 for size in dims[:-1]) and dims[-1:] == shape(x)[-1:]


def continues(node: ir.Node, op_type: str) -> bool:
    """Whether a longer pattern will match, because the only reader applies a weight with `op_type`."""
    output = node.outputs[0]
    readers = output.consumers()
    if output.is_graph_output() or [reader.op_type for reader in readers] != [op_type]:
        return False
    return any(is_weight(value, output) for value in readers[0].inputs)
