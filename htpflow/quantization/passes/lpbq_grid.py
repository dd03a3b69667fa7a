"""Moves block scales onto the LPBQ grid, since the compiler crashes on a DLC with any others."""

from htpflow.quantization.graph import QuantGraph
from htpflow.quantization.lpbq import moved_to_grid


def run(graph: QuantGraph) -> int:
    moved = {
        name: moved_to_grid(encoding)
        for name, encoding in graph.encodings.items()
        if encoding.block_size and encoding.rounding_scale is None
    }
    graph.encodings |= moved
    return sum(encoding.rounding_scale is not None for encoding in moved.values())
