"""Tensor names across a DLC, whose reader keeps only ASCII letters, digits and underscores."""

import re
from collections.abc import Iterable

from htpflow.spec.pipeline import Graph


def qnn_name(name: str) -> str:
    """What the DLC's reader calls a tensor or graph: each other byte becomes an underscore."""
    plain = re.sub(rb"\W", b"_", name.encode()).decode()
    return f"_{plain}" if plain[:1].isdigit() else plain


def match_names(declared: Iterable[str], compiled: Iterable[str]) -> dict[str, str]:
    """The compiled name of each declared input, or of each output. One without a match is left out.

    The reader numbers a name that an inner tensor took first: "a_b_0".
    """
    free = dict.fromkeys(compiled)
    wanted = list(declared)
    matches: dict[str, str] = {}
    for spelling in (str, qnn_name):
        for name in wanted:
            if name not in matches and spelling(name) in free:
                matches[name] = spelling(name)
                del free[matches[name]]
    numbered = {re.sub(r"_\d+$", "", name): name for name in free}
    for name in wanted:
        if name not in matches and qnn_name(name) in numbered:
            matches[name] = numbered.pop(qnn_name(name))
    return matches


def graph_name(graph: Graph) -> str:
    """The graph's name in the DLC and in every context."""
    return qnn_name(graph.name or "model")
