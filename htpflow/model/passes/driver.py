"""Runs the rules. onnxscript's rewriter finds the matches; they are spliced here, to keep names."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import onnx_ir as ir

from htpflow.model.external_data import Spill
from htpflow.model.passes.builder import Workspace
from htpflow.model.passes.outcome import Outcome
from htpflow.model.passes.rule import inputs
from htpflow.model.proto import pb
from htpflow.model.topology import all_graphs, tensor_names
from htpflow.passes import Selected, run_passes


def run_rules(proto: pb.ModelProto, passes: Iterable[Selected], spill: Spill) -> Outcome:
    outcome = Outcome()
    tensors = {name for graph in all_graphs(proto.graph) for name in tensor_names(graph)}
    model = ir.serde.deserialize_model(proto)
    workspace = Workspace(model, spill, outcome, {node.name for node in proto.graph.node}, tensors)
    with _constants_last(model.graph):
        outcome.counts.update(run_passes(workspace, passes))
    if outcome.counts:
        for value in (value for node in model.graph for value in node.outputs if value.type is None):
            value.shape = None  # Rules note shapes for each other, but a file cannot hold one without a type.
        proto.CopyFrom(ir.serde.serialize_model(model))
    return outcome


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
