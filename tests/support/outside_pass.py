"""An HTP pass from outside the package: Neg as a product with a factor, which is right only for -1."""

import numpy as np

from htpflow.quantization.encoding import covering
from htpflow.quantization.passes.builder import Builder


def run(graph, factor):
    matches = [node for node in graph.nodes if node.op_type == "Neg"]
    for node in matches:
        with Builder(graph, node) as op:
            constant = op.constant("factor", np.array(factor, np.float32), covering(factor, factor, 8))
            op.main([node.input[0], constant], op="Mul")
    return len(matches)
