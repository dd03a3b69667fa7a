"""Runs the import passes on a model, until none of them fires."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache

import onnx_ir as ir

from htpflow.errors import HtpflowError
from htpflow.model.external_data import Spill
from htpflow.model.opset import nonstandard_nodes
from htpflow.model.passes.builder import Workspace
from htpflow.model.passes.outcome import Outcome
from htpflow.model.shapes import Folder
from htpflow.operators.op import Activations
from htpflow.passes import Selected, run_passes

# Decompositions feed each other a few levels deep. The bound stops two passes that undo each other.
MAX_ROUNDS = 8


def rewrite(
    folder: Folder,
    passes: Sequence[Selected],
    spill: Spill,
    activations: Activations,
    allow_float: Sequence[str],
) -> Outcome:
    """Run the table in rounds. Each pass sees the shapes and constants of what the ones before it wrote."""
    workspace, graph = Workspace(folder.model, spill, activations, allow_float), folder.model.graph
    swapped, idle = _put_constants_last(graph), 0
    for each in [*passes] * MAX_ROUNDS:
        if idle == len(passes) or folder.invalid:
            break
        idle += 1
        if counts := run_passes(workspace, [each]):
            workspace.outcome.counts.update(counts)
            folder.settle()
            swapped, idle = swapped ^ _put_constants_last(graph), 0
    for node in swapped.intersection(graph):
        _swap_operands(node)
    return workspace.outcome


def helpful_passes(model: ir.Model, passes: Sequence[Selected], spill: Spill) -> list[str]:
    """Those of `passes` that would replace a node that is not standard ONNX. Each is tried on a copy."""
    left, helpful = nonstandard_nodes(model).items(), []
    for each in passes if left else ():
        copy = model.clone()
        with suppress(HtpflowError):
            run_passes(Workspace(copy, spill), [each])
        if left - nonstandard_nodes(copy).items():
            helpful.append(each["name"])
    return helpful


def faulty_passes(fired: Iterable[str], is_right_without: Callable[[frozenset[str]], bool]) -> list[str]:
    """The passes to switch off for a right result. Empty if it is wrong even without any of them.

    They are switched off from the last that fired, so a pass is not blamed for feeding a faulty one.
    """
    suspects, is_right = list(fired), cache(is_right_without)
    starts = reversed(range(len(suspects)))
    first = next((start for start in starts if is_right(frozenset(suspects[start:]))), len(suspects))
    faulty = suspects[first : first + 1]
    for index in range(first + 1, len(suspects)):  # Bring the later ones back, in case there are more.
        if not is_right(frozenset(faulty + suspects[index + 1 :])):
            faulty.append(suspects[index])
    return faulty


def _put_constants_last(graph: ir.Graph) -> set[ir.Node]:
    """Make a constant the last operand of each Add and Mul, so that patterns need only one order.

    Returns the nodes whose operands it swapped.
    """
    nodes = {
        node
        for node in graph
        if node.op_type in ("Add", "Mul")
        and [value is not None and value.const_value is not None for value in node.inputs] == [True, False]
    }
    for node in nodes:
        _swap_operands(node)
    return nodes


def _swap_operands(node: ir.Node) -> None:
    for index, value in enumerate(node.inputs[::-1]):
        node.replace_input_with(index, value)
