"""Runs the rules. onnxscript's rewriter finds the matches; they are spliced here, to keep names."""

import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import onnx_ir as ir
from onnxscript.rewriter.pattern import MatchResult, Pattern

from htpflow.model.external_data import Spill
from htpflow.model.passes.builder import Builder, Workspace
from htpflow.model.passes.outcome import Outcome
from htpflow.model.passes.rule import Declined, Replacement, Rule, inputs, is_used, require
from htpflow.model.passes.table import Rewrite
from htpflow.model.proto import pb
from htpflow.model.topology import all_graphs, tensor_names


def run_rules(proto: pb.ModelProto, rewrites: Iterable[Rewrite], spill: Spill) -> Outcome:
    outcome = Outcome()
    tensors = {name for graph in all_graphs(proto.graph) for name in tensor_names(graph)}
    workspace = Workspace(spill, outcome, {node.name for node in proto.graph.node}, tensors)
    model = ir.serde.deserialize_model(proto)
    with _constants_last(model.graph):
        for each in rewrites:
            if not each.ops or any(node.op_type in each.ops for node in model.graph):
                _run_rule(each.name, model, workspace)
    if outcome.counts:
        for value in (value for node in model.graph for value in node.outputs if value.type is None):
            value.shape = None  # Rules note shapes for each other, but a file cannot hold one without a type.
        proto.CopyFrom(ir.serde.serialize_model(model))
    return outcome


def _run_rule(name: str, model: ir.Model, workspace: Workspace) -> None:
    rule: Rule = importlib.import_module(f"{__package__}.{name}").RULE(workspace.outcome)
    matchers = [Pattern(pattern) for pattern in rule.patterns()]
    for node in model.graph:
        if any(_try(rule, matcher, model, node, workspace) for matcher in matchers):
            workspace.outcome.counts[name] += 1


@contextmanager
def _constants_last(graph: ir.Graph) -> Iterator[None]:
    """Spares the patterns both orders of every Add and Mul, which would make a thousand forms of Gelu."""
    swapped = [
        node
        for node in graph
        if node.op_type in ("Add", "Mul") and inputs(node, 1)[0].const_value is not None
    ]
    _swap_operands(swapped)
    yield
    _swap_operands(node for node in swapped if node.graph is not None)


def _swap_operands(nodes: Iterable[ir.Node]) -> None:
    for node in nodes:
        for index, value in enumerate(node.inputs[::-1]):
            node.replace_input_with(index, value)


def _try(rule: Rule, matcher: Pattern, model: ir.Model, node: ir.Node, workspace: Workspace) -> bool:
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


def _is_private(match: MatchResult, root: ir.Node) -> bool:
    """Whether the matched nodes, but for the last, serve the match alone."""
    nodes = set(match.nodes)
    inner = [value for node in nodes - {root} for value in node.outputs]
    return not any(value.is_graph_output() or set(value.consumers()) - nodes for value in inner)


def _require_used_outputs(node: ir.Node, replacement: Replacement) -> None:
    for index, old in enumerate(node.outputs):
        replaced = index < len(replacement) and replacement[index] is not None
        require(replaced or not is_used(old), f"its optional output {old.name} is in use")


def _splice(
    graph: ir.Graph, match: MatchResult, root: ir.Node, nodes: list[ir.Node], replacement: Replacement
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
