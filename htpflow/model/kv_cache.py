"""Finds the KV cache of an export that is written in plain operators."""

import re

from htpflow.model.proto import pb

# Only the name tells a cache from an input that happens to be joined into an output.
_CACHE = re.compile("past|cache", re.IGNORECASE)
_SPELLINGS = (("past_key_values", "present"), ("past", "present"), ("_in$", "_out"))
_TRIMS = ("Identity", "Slice")


def cache_pairs(graph: pb.GraphProto) -> dict[str, str]:
    """For each past input, the output that becomes it: one named alike, or else the one it is joined into."""
    outputs = {value.name for value in graph.output}
    pasts = [
        value.name
        for value in graph.input
        if _CACHE.search(value.name) and value.type.tensor_type.elem_type == pb.TensorProto.FLOAT
    ]
    joined = _joined(graph, pasts, outputs)
    pairs = {}
    for past in pasts:
        names = [*(re.sub(old, new, past) for old, new in _SPELLINGS), joined.get(past)]
        if present := next((name for name in names if name in outputs and name != past), None):
            pairs[past] = present
    return pairs


def _joined(graph: pb.GraphProto, pasts: list[str], outputs: set[str]) -> dict[str, str]:
    holds = {past: past for past in pasts}
    for node in graph.node:
        if (node.op_type == "Concat" or node.op_type in _TRIMS) and node.input[0] in holds:
            holds[node.output[0]] = holds[node.input[0]]
    return {past: name for name, past in holds.items() if name in outputs}
