"""Widens the ranges that an attention mask reaches, where the calibration data masked nothing.

Data with no padding never selects the mask's constant, so the encodings would clip it away, and padding
would leak into real tokens. Interval arithmetic gives the values that a padded input would produce.
"""

import operator
from collections.abc import Callable, Mapping
from itertools import product

from htpflow.model.masks import MASK_MAGNITUDE, MASKED
from htpflow.operators.op import Role, Tie
from htpflow.quantization.calibration.ranges import Range
from htpflow.quantization.encoding import Span
from htpflow.quantization.graph import Node, QuantGraph, op_of
from htpflow.quantization.ties import clipped_inputs

_ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add, "Div": operator.truediv, "Max": max, "Min": min, "Mul": operator.mul,
    "Sub": operator.sub,
}  # fmt: skip
# A score this far below all real ones gets no weight from a Softmax.
_NEGLIGIBLE = 16


def with_masked_values(graph: QuantGraph, ranges: Mapping[str, Range]) -> dict[str, Range]:
    """`ranges`, with room for masked positions on every path from a mask to a Softmax."""
    possible, widened = _possible_spans(graph, ranges), dict(ranges)
    softmaxes = [node for node in graph.nodes if node.op_type == "Softmax" and node.output[0] in ranges]
    pending = [node.input[0] for node in softmaxes]
    while pending:
        if not (span := possible.pop(name := pending.pop(), None)):
            continue
        pending += graph.producers[name].input if name in graph.producers else ()
        low, high = ranges[name].seen
        if 2 * (high - low) < span[1] - span[0] and max(map(abs, span)) < MASK_MAGNITUDE:
            # Eight bits cannot spare the whole constant, and masked scores that saturate do as well.
            floor = max(span[0], low - max(_NEGLIGIBLE, high - low))
            widened[name] = Range(span, {8: (floor, span[1])} if low < high else {})
    for node in softmaxes:
        if widened.get(node.input[0]) != ranges.get(node.input[0]):  # Fewer tokens share a row's weight.
            widened[node.output[0]] = Range((0, 1), {8: (0, min(1, 2 * ranges[node.output[0]].seen[1]))})
    return widened


def _possible_spans(graph: QuantGraph, ranges: Mapping[str, Range]) -> dict[str, Span]:
    """The span of each tensor that depends on a mask, over all masks."""
    possible: dict[str, Span] = {}
    masks = set(clipped_inputs(graph).values())

    def span(name: str) -> Span:
        if name in graph.constants:
            return float(graph.value(name).min()), float(graph.value(name).max())
        return possible.get(name) or ranges[name].seen

    for name in (each for each in graph.activations if each in ranges):
        node, seen = graph.producers.get(name), ranges[name].seen
        operands = _operands(graph, node) if node else []
        is_known = operands and all(each in ranges or each in graph.constants for each in operands)
        values: list[float] = []
        if node and name in masks and node.input[1:2] and node.input[1] in graph.constants:
            values = [MASKED] if span(node.input[1])[0] == MASKED else []
        elif node and is_known and (node.op_type == "Where" or not possible.keys().isdisjoint(operands)):
            values = _extremes(node, [*map(span, operands)])
        elif seen in ((0, 0), (1, 1)):  # Flags, of which the data had one kind.
            values = [0, 1]
        if values:
            possible[name] = min(*seen, *values), max(*seen, *values)
    return possible


def _operands(graph: QuantGraph, node: Node) -> list[str]:
    """The float inputs of a node that can carry a mask's values to its output."""
    op = op_of(node)
    if not (node.op_type in (*_ARITHMETIC, "Where") or op.moves_data or op.tie is Tie.JOINS):
        return []
    operands = (name for position, name in enumerate(node.input) if op.role(position) is Role.OPERAND)
    return [name for name in operands if graph.is_float(name) and 0 not in graph.shape(name)]


def _extremes(node: Node, spans: list[Span]) -> list[float]:
    """Values among which are the lowest and the highest that the node can give."""
    if node.op_type not in _ARITHMETIC or len(spans) != 2:
        return [end for span in spans for end in span]
    if node.op_type == "Div" and spans[1][0] <= 0 <= spans[1][1]:
        return []
    return [_ARITHMETIC[node.op_type](*ends) for ends in product(*spans)]
