"""Finds where a Rule's patterns match.

onnxscript's rewriter does the matching, but it is slow to import and to try on every node. So each pattern is
first traced into a tree of operators, and onnxscript is asked only about nodes whose producers form that
tree.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import onnx_ir as ir

Pattern = Callable[..., Any]
# The matched nodes, and the value of each of the pattern's variables.
Match = tuple[list[ir.Node], dict[str, Any]]


@dataclass(frozen=True)
class _Call:
    """An operator in a traced pattern."""

    op_type: str
    operands: tuple[object, ...]
    keywords: dict[str, Any]

    def fits(self, node: ir.Node | None) -> bool:
        if node is None or (node.op_type, node.domain) != (self.op_type, self.keywords.get("_domain", "")):
            return False
        pairs = zip(self.operands, node.inputs, strict=False)
        return all(
            call.fits(value.producer() if value else None) for call, value in pairs if isinstance(call, _Call)
        )


class _Tracer:
    def __getattr__(self, op_type: str) -> Pattern:
        return lambda *operands, **keywords: _Call(op_type, operands, keywords)


def _any_node(op_type: str, domain: str, op: Any) -> Any:
    return getattr(op, op_type)(_domain=domain)


def any_node(*op_types: str, domain: str = "") -> list[Pattern]:
    """Patterns for single nodes, whatever their inputs and attributes."""
    return [partial(_any_node, op_type, domain) for op_type in op_types]


class Matcher:
    """One pattern. `root` is its last operator. A root without operands matches any node of that operator."""

    def __init__(self, pattern: Pattern) -> None:
        variables = len(inspect.signature(pattern).parameters) - 1
        self._pattern = pattern
        self.root: _Call = pattern(_Tracer(), *[None] * variables)

    def match(self, model: ir.Model, node: ir.Node) -> Match | None:
        """Match at a node.

        None if it does not match, or if a node outside the match reads an intermediate value.
        """
        if not self.root.fits(node):
            return None
        if not self.root.operands and self.root.keywords.keys() <= {"_domain"}:
            return [node], {}
        match = self._compiled.match(model, model.graph, node)
        return (list(dict.fromkeys(match.nodes)), match.bindings) if match else None

    @cached_property
    def _compiled(self) -> Any:
        from onnxscript.rewriter import pattern

        return pattern.Pattern(self._pattern)
