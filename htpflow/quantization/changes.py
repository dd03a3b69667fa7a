"""Compares the encodings that the user gave with those that each node reads and writes.

It looks only at the outcome, so any code that changes an encoding is reported whether or not it is known
here.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from htpflow.model.sqnr import sqnr_db
from htpflow.operators.op import Role, Tie
from htpflow.quantization.assignment import Assignment
from htpflow.quantization.encoding import Encoding
from htpflow.quantization.evidence import Change
from htpflow.quantization.graph import QuantGraph, op_of
from htpflow.quantization.op_rules import Step, channel_axis


def find_changes(
    graph: QuantGraph, steps: list[Step], assignment: Assignment, causes: Mapping[str, str]
) -> list[Change]:
    """One change for each tensor and cause. `causes` explains those that a pass made."""
    found: dict[tuple[str, str], Change] = {}
    asked = assignment.asked

    def keeps(name: str, before: Encoding, after: Encoding) -> bool:
        if name in assignment.bits_only:
            return before.bits == after.bits and (after.centred or not before.symmetric)
        return _same(before, after)

    def note(name: str, before: Encoding, after: Encoding, cause: str, node: str | None = None) -> None:
        if (name, cause) not in found:
            found[name, cause] = _change(graph, name, before, after, cause, node)

    for name, encoding in asked.items():
        if not keeps(name, encoding, stored := graph.encodings[name]):
            note(name, encoding, stored, causes.get(name) or _cause_of_assignment(graph, name, encoding))
    for step in steps if asked else ():
        for name, used, cause in _uses(graph, step):
            if name not in asked:
                continue
            # A node reads and writes all its operands at its own bitwidth. That keeps every value.
            stored = graph.encodings[name]
            is_widened = used.bits > stored.bits and cause != "weight_form"
            if not keeps(name, stored.widened(used.bits) if is_widened else stored, used):
                note(name, stored, used, cause, step.node.name)
    return list(found.values())


def _uses(graph: QuantGraph, step: Step) -> Iterator[tuple[str, Encoding, str]]:
    """Each tensor of the node, the encoding that the kernel has for it, and why that would be another."""
    node, op = step.node, op_of(step.node)
    for position, (name, used) in enumerate(zip(node.input, step.inputs, strict=True)):
        if not used:
            continue
        if op.tie is Tie.SHARES:
            yield name, used, "tie"
        elif name not in graph.constants:
            yield name, used, "narrowed" if op.role(position) is Role.WEIGHT else "kernel"
        elif op.role(position) is Role.GAIN:
            yield name, used, "gain"
        elif not graph.encodings[name].per_tensor:
            yield name, used, "shared_weight"
        else:
            yield name, used, "weight_form" if op.role(position) is Role.WEIGHT else "kernel"
    cause = "moved" if op.moves_data else "fixed_output" if op.fixed_output else "kernel"
    for name, used in zip(node.output, step.outputs, strict=True):
        if used:
            yield name, used, "coarser_step" if op.failing_step else cause


def _cause_of_assignment(graph: QuantGraph, name: str, asked: Encoding) -> str:
    if name in graph.activations:
        return "other_graph"
    stored = graph.encodings[name]
    if asked.per_tensor or replace(stored, scale=asked.scale) == asked:
        return "bias"
    if not graph.is_weight(name):
        return "not_a_weight"
    if asked.block_size or asked.tile:
        return "blocks"
    axis = channel_axis(graph.parameters[name].node, len(graph.shape(name)))
    return "zero_points" if asked.axis == axis else "axis"


def _change(
    graph: QuantGraph, name: str, before: Encoding, after: Encoding, cause: str, node: str | None
) -> Change:
    cost = None
    if name in graph.constants and not (before.is_float or after.is_float):
        values = graph.value(name)
        given = before.rounded(values)
        cost = round(sqnr_db(given, after.rounded(given if node else values)), 1)
    return Change(
        tensor=name, node=node, given=_described(before), used=_described(after), cause=cause, sqnr_db=cost
    )


def _same(one: Encoding, other: Encoding) -> bool:
    """Whether two encodings have the same steps. Block scales are products, so their last bit may differ."""
    if one is other or one == other:
        return True
    alike = replace(one, scale=other.scale, signed=other.signed) == other
    return alike and one.scale.shape == other.scale.shape and np.allclose(one.scale, other.scale, 1e-6, 0)


def _described(encoding: Encoding) -> str:
    if encoding.is_float:
        return "float"
    if encoding.block_size or encoding.tile:
        size = encoding.block_size or "x".join(map(str, encoding.tile or ()))
        return f"{encoding.bits} bits in blocks of {size}"
    if encoding.per_tensor:
        return "{} bits over [{:.6g}, {:.6g}]".format(encoding.bits, *encoding.span)
    symmetry = "symmetric" if encoding.centred else "asymmetric"
    return f"{encoding.bits} bits, {symmetry}, with scales along axis {encoding.axis}"
