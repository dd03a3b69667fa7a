"""Makes the quantized inputs and outputs float, so that the graph itself converts them."""

from htpflow.quantization.graph import QuantGraph


def run(graph: QuantGraph) -> int:
    inner = {
        name: graph.tensor(f"{name}/native", name)
        for name in (*graph.inputs, *graph.outputs)
        if name in graph.encodings and not graph.encodings[name].is_float
    }
    for name in inner:
        del graph.encodings[name]
    graph.wrap_io(inner, "Identity")
    return len(inner)
