"""Writes the nodes that replace one node of a QuantGraph."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx.helper import make_node

from htpflow.model.tensors import Array
from htpflow.quantization.encoding import Encoding
from htpflow.quantization.graph import Node, QuantGraph, Shape, rewired


class Builder:
    """Each method adds a node and returns its result. The last result becomes the replaced node's."""

    def __init__(self, graph: QuantGraph, node: Node) -> None:
        self._graph, self._node = graph, node
        self._nodes: list[Node] = []

    def __enter__(self) -> "Builder":
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if error is None:
            self._nodes[-1].output[0] = self._node.output[0]
            self._graph.replace(self._node, self._nodes)

    def constant(self, label: str, values: Array, encoding: Encoding | None = None) -> str:
        return self._graph.constant(f"{self._node.name}/{label}", values, encoding)

    def add(self, op: str, inputs: Sequence[str], shape: Shape | None = None, **attributes: Any) -> str:
        """A node whose result has the encoding of its first input, and without `shape` its shape too."""
        result = self._graph.tensor(f"{self._node.name}/{op}_output", inputs[0], shape)
        self._nodes.append(self._graph.node(self._node, op, inputs, result, **attributes))
        return result

    def main(self, inputs: Sequence[str], shape: Shape | None = None, op: str = "", **attributes: Any) -> str:
        """The node that does the work: the replaced one, or else an `op` with its name and its encoding."""
        node = self._node
        result = self._graph.tensor(f"{node.name}/output", node.output[0], shape)
        if op:
            self._nodes.append(make_node(op, inputs, [result], node.name, **attributes))
        else:
            self._nodes.append(rewired(node, inputs, [result, *node.output[1:]]))
        return result

    def reshape(self, x: str, shape: Shape) -> str:
        if self._graph.shape(x) == shape:
            return x
        return self.add("Reshape", [x, self.constant("shape", np.array(shape, np.int64))], shape)

    def transpose(self, x: str, *perm: int) -> str:
        return self.add("Transpose", [x], tuple(self._graph.shape(x)[axis] for axis in perm), perm=perm)
