"""What a rule is, and how it reads the graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.rewriter import pattern as matching

from htpflow.model.opset import CONTRIB
from htpflow.model.passes.builder import Builder, Workspace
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

    @classmethod
    def run(cls, workspace: Workspace, **options: Any) -> int:
        """The pass: rewrite every match."""
        rule, model = cls(workspace.outcome, **options), workspace.model
        matchers = [matching.Pattern(pattern) for pattern in rule.patterns()]
        return sum(any(_try(rule, each, model, node, workspace) for each in matchers) for node in model.graph)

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


def _try(rule: Rule, matcher: matching.Pattern, model: ir.Model, node: ir.Node, workspace: Workspace) -> bool:
    match = matcher.match(model, model.graph, node, check_nodes_are_removable=False)
    if not match or not _is_private(match, node):
        return False
    builder = Builder(node, workspace)
    try:
        replacement = rule.rewrite(builder, node, **match.bindings)
        if replacement:
            _require_used_outputs(node, replacement)
    except Declined as declined:
        if str(declined):
            workspace.outcome.declined[str(node.name)] = str(declined)
        for new in builder.nodes:
            for index in range(len(new.inputs)):
                new.replace_input_with(index, None)
        return False
    for value in builder.constants:
        model.graph.register_initializer(value)
    if replacement:
        _splice(model.graph, match, node, builder.nodes, replacement)
    return True


def _is_private(match: matching.MatchResult, root: ir.Node) -> bool:
    """Whether the matched nodes, but for the last, serve the match alone."""
    nodes = set(match.nodes)
    inner = [value for node in nodes - {root} for value in node.outputs]
    return not any(value.is_graph_output() or set(value.consumers()) - nodes for value in inner)


def _require_used_outputs(node: ir.Node, replacement: Replacement) -> None:
    for index, old in enumerate(node.outputs):
        replaced = index < len(replacement) and replacement[index] is not None
        require(replaced or not is_used(old), f"its optional output {old.name} is in use")


def _splice(
    graph: ir.Graph,
    match: matching.MatchResult,
    root: ir.Node,
    nodes: list[ir.Node],
    replacement: Replacement,
) -> None:
    """New outputs take the old ones' names. So does the node that makes the first, unless the rule chose."""
    made = set(nodes)
    inherited = {node.name for node in match.nodes}.intersection(node.name for node in nodes)
    if not inherited and replacement[0] and (main := replacement[0].producer()) in made:
        main.name = root.name
    for old, new in zip(root.outputs, replacement, strict=False):
        if new is None or not old.name:
            continue
        if new.producer() in made:
            new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.insert_after(root, nodes)
    graph.remove(list(dict.fromkeys(match.nodes)), safe=True)
