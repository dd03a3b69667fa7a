"""Finds the KV cache of an export that is written in plain operators."""

import re

import onnx_ir as ir

# Match by name, since other inputs may also be concatenated into an output.
_CACHE = re.compile("past|cache", re.IGNORECASE)
_SPELLINGS = (("past_key_values", "present"), ("past", "present"), ("_in$", "_out"))
_JOINS = ("Concat", "Identity", "Slice")


def cache_pairs(graph: ir.Graph) -> dict[str, str]:
    """Each past input's present output: the one named alike, or else the one it is concatenated into."""
    outputs = {str(value.name) for value in graph.outputs}
    pasts = [v for v in graph.inputs if _CACHE.search(str(v.name)) and v.dtype == ir.DataType.FLOAT]
    holds = {past: str(past.name) for past in pasts}
    for node in graph:
        if node.op_type in _JOINS and node.inputs[0] in holds:
            holds[node.outputs[0]] = holds[node.inputs[0]]
    joined = {past: value.name for value, past in holds.items() if value.is_graph_output()}
    pairs = {}
    for past in (str(value.name) for value in pasts):
        names = [*(re.sub(old, new, past) for old, new in _SPELLINGS), joined.get(past)]
        if present := next((name for name in names if name in outputs and name != past), None):
            pairs[past] = present
    return pairs
