"""What a rule is, and how it reads the graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from htpflow.model.opset import CONTRIB
from htpflow.model.passes.outcome import Outcome
from htpflow.model.tensors import Array, to_array
from htpflow.model.topology import Shape

Pattern = Callable[..., Any]
# A value for each output of the matched node. No values at all mean that the rule edited the graph itself.
Replacement = Sequence[ir.Value | None]


class Declined(Exception):
    """The rule leaves this match alone. A reason, if given, completes "No rewrite applies because ..."."""


class Rule(ABC):
    """One instance serves one model."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome

    @abstractmethod
    def patterns(self) -> Iterable[Pattern]:
        """Patterns for onnxscript's rewriter. A constant is always the last operand of Add and Mul."""

    @abstractmethod
    def rewrite(self, op: Any, node: ir.Node, /, *args: Any, **bound: Any) -> Replacement:
        """`op` is a Builder, `node` is the last node of the match, and `bound` holds the pattern's values."""


def any_node(*op_types: str, domain: str = "") -> list[Pattern]:
    """Patterns for single nodes, whatever their inputs and attributes."""

    def pattern(op_type: str) -> Pattern:
        return lambda op: getattr(op, op_type)(
            _domain=domain, _allow_other_inputs=True, _allow_other_attributes=True
        )

    return [pattern(op_type) for op_type in op_types]


def contrib_node(*op_types: str) -> list[Pattern]:
    return any_node(*op_types, domain=CONTRIB)


def require(condition: object, reason: str = "") -> None:
    if not condition:
        raise Declined(reason)


def inputs(node: ir.Node, count: int) -> list[Any]:
    """The first `count` inputs, with None for each that is absent."""
    return [*node.inputs, *[None] * count][:count]


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def shape(value: ir.Value | None) -> Shape:
    if value is None or value.shape is None or not value.shape.is_static():
        raise Declined("the shape of an input or output is unknown")
    return tuple(value.shape.numpy())


def constant(value: ir.Value | None) -> Array:
    if value is None or value.const_value is None:
        raise Declined("its weights are not constant")
    return to_array(ir.serde.serialize_tensor(value.const_value))


def scalar(value: ir.Value) -> float:
    require(value.const_value is not None and value.const_value.size == 1)
    return float(constant(value).item())


def require_near(*pairs: tuple[ir.Value, float]) -> None:
    """Loose enough for constants that were once float16."""
    require(all(np.isclose(scalar(value), expected, rtol=1e-3, atol=0) for value, expected in pairs))
