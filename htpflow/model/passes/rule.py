"""Rule, the base class of an import pass that replaces what a pattern matches, and its helpers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from htpflow.model.external_data import array_of
from htpflow.model.graph import static_shape
from htpflow.model.opset import CONTRIB
from htpflow.model.passes.builder import Builder, Workspace
from htpflow.model.passes.matching import Matcher
from htpflow.model.passes.matching import Pattern as Pattern
from htpflow.model.passes.matching import any_node as any_node
from htpflow.model.passes.outcome import Outcome
from htpflow.model.tensors import Array
from htpflow.model.topology import Shape

# A value for each output of the matched node. No values at all mean that the rule edited the graph itself.
Replacement = Sequence[ir.Value | None]


class Declined(Exception):
    """The rule leaves this match alone. A reason, if given, completes "No pass applies because ..."."""


class Rule(ABC):
    """An import pass that replaces what its patterns match. One instance serves one sweep over a model."""

    builder: ClassVar[type[Builder]] = Builder

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome

    @classmethod
    def run(cls, workspace: Workspace, **options: Any) -> int:
        """The pass: rewrite every match."""
        rule = cls(workspace.outcome, **options)
        by_root: dict[str, list[Matcher]] = {}
        for matcher in map(Matcher, rule.patterns()):
            by_root.setdefault(matcher.root.op_type, []).append(matcher)
        nodes = (node for node in workspace.model.graph if node.op_type in by_root)
        return sum(any(_try(rule, each, node, workspace) for each in by_root[node.op_type]) for node in nodes)

    @abstractmethod
    def patterns(self) -> Iterable[Pattern]:
        """Patterns for onnxscript's rewriter. A constant is always the last operand of Add and Mul."""

    @abstractmethod
    def rewrite(self, op: Any, node: ir.Node, /, *args: Any, **bound: Any) -> Replacement:
        """Build the replacement for one match.

        `op` is a Builder, `node` is the last node of the match, and `bound` holds the pattern's values.
        """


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
    if (dims := static_shape(value)) is None:
        raise Declined("the shape of an input or output is unknown")
    return dims


def constant(value: ir.Value | None) -> Array:
    if value is None or value.const_value is None:
        raise Declined("its weights are not constant")
    return array_of(value.const_value)


def scalar(value: ir.Value) -> float:
    require(value.const_value is not None and value.const_value.size == 1)
    return float(constant(value).item())


def require_near(*pairs: tuple[ir.Value, float]) -> None:
    """Decline unless each scalar is near its expected value.

    The tolerance allows for constants that were float16.
    """
    require(all(np.isclose(scalar(value), expected, rtol=1e-3, atol=0) for value, expected in pairs))


def _try(rule: Rule, matcher: Matcher, node: ir.Node, workspace: Workspace) -> bool:
    matched, bound = matcher.match(workspace.model, node) or ([], {})
    if not matched:
        return False
    builder, graph = rule.builder(node, workspace), workspace.model.graph
    try:
        replacement = rule.rewrite(builder, node, **bound)
        if replacement:
            _require_used_outputs(node, replacement)
    except Declined as declined:
        if str(declined):
            workspace.outcome.declined[str(node.name)] = str(declined)
        for new in builder.nodes:
            new.resize_inputs(0)
        return False
    for value in builder.constants:
        graph.register_initializer(value)
    if replacement:
        _splice(graph, matched, node, builder.nodes, replacement)
    return True


def _require_used_outputs(node: ir.Node, replacement: Replacement) -> None:
    for index, old in enumerate(node.outputs):
        replaced = index < len(replacement) and replacement[index] is not None
        require(replaced or not is_used(old), f"its optional output {old.name} is in use")


def _splice(
    graph: ir.Graph, matched: list[ir.Node], root: ir.Node, nodes: list[ir.Node], replacement: Replacement
) -> None:
    """Put the replacement in the graph. Unlike onnxscript's rewriter, this keeps names.

    New outputs take the old ones' names. The node that makes the first takes the root's, unless the Rule
    named one.
    """
    made = set(nodes)
    inherited = {node.name for node in matched}.intersection(node.name for node in nodes)
    if not inherited and replacement[0] and (main := replacement[0].producer()) in made:
        main.name = root.name
    for old, new in zip(root.outputs, replacement, strict=False):
        if new is None or not old.name:
            continue
        if new.producer() in made:
            new.name, new.type, new.shape = old.name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)
    graph.insert_after(root, nodes)
    graph.remove(matched, safe=True)
