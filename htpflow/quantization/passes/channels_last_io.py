"""Makes the float inputs and outputs of rank 4 NHWC. The added Transposes cancel the compiler's own."""

from htpflow.quantization.graph import QuantGraph


def run(graph: QuantGraph) -> int:
    inner = {
        name: graph.tensor(f"{name}/nchw", name)
        for name in (*graph.inputs, *graph.outputs)
        if graph.is_float(name) and len(graph.shape(name)) == 4
    }
    for name in inner:
        batch, channels, height, width = graph.shape(name)
        graph.types[name] = graph.types[name]._replace(shape=(batch, height, width, channels))
    graph.wrap_io(inner, "Transpose", entering={"perm": [0, 3, 1, 2]}, leaving={"perm": [0, 2, 3, 1]})
    graph.channels_last.update(inner)
    return len(inner)
