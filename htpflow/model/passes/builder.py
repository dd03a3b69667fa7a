"""Writes the nodes that replace a match, named after the node that they replace."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from htpflow.model.external_data import Spill
from htpflow.model.graph import set_constant, value_names
from htpflow.model.passes.outcome import Outcome
from htpflow.model.tensors import Array
from htpflow.model.topology import fresh_name
from htpflow.operators.op import Activations


class Workspace:
    """What an import pass works on: the model, and the state that all passes share.

    `allow_float` has the nodes that the spec lets run in fp16, which are not decomposed if they can.
    """

    def __init__(
        self,
        model: ir.Model,
        spill: Spill,
        activations: Activations = "16-bit",
        allow_float: Sequence[str] = (),
    ) -> None:
        self.model, self.spill, self.outcome = model, spill, Outcome()
        self.activations, self.allow_float = activations, allow_float
        self.node_names = {str(node.name) for node in model.graph}
        self.tensor_names = value_names(*model.graphs())


class Builder:
    """`op.Add(x, 1.0)` adds a node. Numbers, lists and arrays become float32 or int64 constants.

    New names are the replaced node's, plus a label: the operator's name unless `label=` gives one. So they
    are the same in every graph of a model, and edits elsewhere do not move them. `name=` sets a node's name.
    """

    def __init__(self, root: ir.Node, workspace: Workspace) -> None:
        self._root, self._workspace = root, workspace
        self.nodes: list[ir.Node] = []
        self.constants: list[ir.Value] = []

    def __getattr__(self, op_type: str) -> Callable[..., ir.Value]:
        return partial(self.node, op_type)

    def node(
        self, op_type: str, *operands: Any, label: str = "", name: str | None = None, **attributes: Any
    ) -> ir.Value:
        label = label or op_type
        values = [
            each if each is None or isinstance(each, ir.Value) else self.constant(each, f"{label}_{index}")
            for index, each in enumerate(operands)
        ]
        while values[-1] is None:
            values.pop()
        name = name or self._node_name(label)
        self.nodes.append(ir.node(op_type, values, attributes, name=name))
        output = self.nodes[-1].outputs[0]
        output.name = self._tensor_name(label)
        return output

    def constant(self, data: Any, label: str) -> ir.Value:
        array = np.asarray(data)
        value = ir.Value(name=self._tensor_name(f"{label}_const"))
        self._fill(value, array.astype(np.float32 if array.dtype.kind == "f" else np.int64, copy=False))
        self.constants.append(value)
        return value

    def changed(self, weight: ir.Value, array: Array) -> ir.Value:
        """Give `weight` new values. It keeps its name unless another node needs the old values.

        This edits the graph, so the Rule may not decline afterwards.
        """
        if len(weight.uses()) > 1 or weight.is_graph_output():
            return self.constant(array, str(weight.name))
        self._fill(weight, array.astype(np.float32, copy=False))
        self._workspace.outcome.changed_weights.add(str(weight.name))
        return weight

    def rename(self, value: ir.Value, name: str) -> None:
        """Give a new value this name, unless a tensor has it."""
        if name not in self._workspace.tensor_names:
            value.name = fresh_name(name, self._workspace.tensor_names)

    def reshape(self, x: ir.Value, shape: Sequence[int], label: str = "") -> ir.Value:
        output = self.node("Reshape", x, np.array(shape, np.int64), label=label)
        output.shape, output.type = ir.Shape(shape), x.type
        return output

    def slice(self, x: ir.Value, start: int, end: int, *, step: int = 1, label: str = "") -> ir.Value:
        """Slice along the last axis."""
        return self.node("Slice", x, [start], [end], [-1], [step], label=label)

    def _fill(self, value: ir.Value, array: Array) -> None:
        set_constant(value, self._workspace.spill.place(ir.Tensor(array, name=value.name)))

    def _node_name(self, label: str) -> str:
        return fresh_name(f"{self._root.name}/{label}", self._workspace.node_names)

    def _tensor_name(self, label: str) -> str:
        return fresh_name(f"{self._root.outputs[0].name}/{label}", self._workspace.tensor_names)
