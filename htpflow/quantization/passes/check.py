"""Checks a pass in float: each node that it replaced runs on the CPU beside its replacement."""

import math
from collections.abc import Sequence

import numpy as np

from htpflow.model.runtime import nodes_session
from htpflow.model.sqnr import agreement_db
from htpflow.model.tensors import DTYPES, Array
from htpflow.quantization.evidence import PassCheck
from htpflow.quantization.graph import Node, QuantGraph

# The check is on the path from an edit to its profile, so it stops after this many input values.
_BUDGET = 500_000


def check_replaced(graph: QuantGraph) -> PassCheck:
    """Takes the smallest nodes first, and at least one. It empties `graph.replaced`."""

    def size(node: Node) -> int:
        return sum(math.prod(graph.shape(name)) for name in node.input if name)

    figures: list[tuple[float, str]] = []
    spent = 0
    for node, nodes in sorted(graph.replaced, key=lambda pair: size(pair[0])):
        if (spent := spent + size(node)) > _BUDGET and figures:
            break
        figures.append((_agreement_db(graph, node, nodes), graph.origin(node)))
    graph.replaced.clear()
    sqnr_db, worst = min(figures)
    return PassCheck(checked=len(figures), node=worst, sqnr_db=sqnr_db)


def _agreement_db(graph: QuantGraph, node: Node, nodes: Sequence[Node]) -> float:
    """Values beyond the result's encoding saturate on HTP, so they count as its ends."""
    random, result = np.random.default_rng(0), node.output[0]
    made = {name for each in nodes for name in each.output}
    reads = dict.fromkeys(name for each in (node, *nodes) for name in each.input if name)
    feeds = {name: _values(graph, name, random) for name in reads if name not in made}

    def run(some: Sequence[Node]) -> Array:
        values: Array = feeds[node.input[0]]
        if some:
            [values] = nodes_session(graph.header, some, feeds, [result]).run(None, feeds)
        for encoding in (graph.source_encodings.get(result), graph.encodings.get(result)):
            values = values.clip(*encoding.span) if encoding and not encoding.is_float else values
        return values

    return agreement_db(run([node]), run(nodes))


def _values(graph: QuantGraph, name: str, random: np.random.Generator) -> Array:
    encoding = graph.encodings.get(name)
    encoding = None if encoding is None or encoding.is_float else encoding
    if name in graph.constants:
        values = encoding.rounded(graph.value(name)) if encoding else graph.value(name)
    elif graph.is_float(name):
        # Past both ends of its range, to show a clamp that was dropped wrongly.
        low, high = encoding.span if encoding else (-1, 1)
        values = random.uniform(low - (high - low) / 8, high + (high - low) / 8, graph.shape(name))
    else:
        values = np.zeros(graph.shape(name))
    return np.asarray(values, DTYPES[graph.types[name].code])
