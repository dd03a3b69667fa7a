"""Gives 16 bits to an 8-bit tensor that only passes from one 16-bit Mul to another.

In a gated MLP, the compiler lowers the trip through 8 bits to kernels that get all rows but one wrong.
"""

from htpflow.quantization.graph import Node, QuantGraph
from htpflow.quantization.op_rules import bitwidth
from htpflow.quantization.passes.fold_clamps import is_redundant_clamp


def run(graph: QuantGraph) -> int:
    def is_wide_product(node: Node | None) -> bool:
        return bool(node and node.op_type == "Mul" and bitwidth(node, graph.encodings) == 16)

    narrow = []
    for node in filter(is_wide_product, graph.nodes):
        names = [node.output[0]]
        while (reader := graph.only_reader(names[-1])) and is_redundant_clamp(graph, reader):
            names.append(reader.output[0])
        if is_wide_product(reader) and names[0] in graph.encodings and graph.encodings[names[0]].bits < 16:
            narrow.append(names)
    graph.encodings |= {name: graph.encodings[name].widened(16) for names in narrow for name in names}
    return len(narrow)
