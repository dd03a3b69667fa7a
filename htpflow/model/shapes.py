"""Shape inference and constant folding, in one sweep over the nodes.

Shapes and constants depend on each other: a Reshape's shape is computed from the Shape of an earlier tensor.
Inferring the whole graph would take a round for each such step, so each node is inferred alone.
"""

import math
from copy import copy
from functools import cache, lru_cache

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from htpflow.model import contrib_shapes
from htpflow.model.external_data import Spill, array_of
from htpflow.model.graph import (
    map_tensors,
    name_nodes,
    own_values,
    reads,
    set_constant,
    static_shape,
    subgraphs,
    value_names,
)
from htpflow.model.load import lift_constants
from htpflow.model.opset import QDQ_OPS, declare_opsets, is_standard, opset_of
from htpflow.model.single_node import Invalid, SingleNode
from htpflow.model.tensors import Array
from htpflow.model.topology import fresh_name

_RANDOM_OPS = (
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike",
)  # fmt: skip
_NEVER_FOLDED = (*QDQ_OPS, *_RANDOM_OPS, "DynamicQuantizeLinear")
_SESSIONS = 64


class Folder:
    """Keeps one model's shapes inferred and its constants folded while it is edited.

    Attributes:
        folded: How many nodes became constants.
        invalid: ONNX's error for each invalid node, by node name.
    """

    def __init__(self, model: ir.Model, spill: Spill, folded: int = 0) -> None:
        self.model, self.folded, self._spill = model, folded, spill
        self.invalid: dict[str, str] = {}
        self._visited: dict[ir.Node, object] = {}
        self._inferred, self._session = cache(SingleNode.infer), lru_cache(_SESSIONS)(SingleNode.session)
        lift_constants(model)
        map_tensors(model, spill.place)

    def settle(self) -> None:
        """Infer and fold the nodes that are new or whose inputs changed, then remove dead code."""
        graph = self.model.graph
        declare_opsets(self.model)
        name_nodes(graph)
        for node in graph:
            operands = reads(node)
            state = (dict(node.attributes), [(each, each.shape, each.const_value) for each in operands])
            if self._visited.get(node) == state or any(value.type is None for value in operands):
                continue
            self._visited[node] = state
            if not is_standard(node, opset_of(self.model)):
                contrib_shapes.infer(node)
            elif node.op_type == "If" and operands and operands[0].const_value is not None:
                self._inline_branch(node, operands[0].const_value.numpy().item())
            elif not self._fold(node, operands):
                self._infer(node, operands)
        self._session.cache_clear()  # A session keeps the memory of its largest result.
        remove_dead_code(self.model)
        name_nodes(graph)
        declare_opsets(self.model)

    def _inline_branch(self, node: ir.Node, condition: bool) -> None:
        graph, branch = self.model.graph, node.attributes["then_branch" if condition else "else_branch"].value
        values, nodes, results = list(own_values(branch)), list(branch), list(branch.outputs)
        weights = list(branch.initializers.values())
        branch.outputs.clear()
        branch.initializers.clear()
        branch.remove(nodes)
        taken = value_names(graph)
        for value in values:  # Names are local to a branch, so another branch may have used them.
            value.name = fresh_name(str(value.name), taken)
        for weight in weights:
            graph.register_initializer(weight)
        copies = [ir.node("Identity", [each], name="") for each in results]
        new = [each.outputs[0] for each in copies]
        ir.convenience.replace_nodes_and_values(graph, node, [node], nodes + copies, node.outputs, new)
        _detach_subgraphs(node)
        self.folded += 1

    def _infer(self, node: ir.Node, operands: list[ir.Value]) -> None:
        try:
            inferred = self._inferred(SingleNode.of(node, operands, self.model, shaped=True))
        except Invalid as reason:
            shapes = ", ".join(str(list(static_shape(value) or ())) for value in node.inputs if value)
            self.invalid[str(node.name)] = f"{node.op_type} of {shapes}: {reason}"
            return
        for value, (kind, dims) in zip((each for each in node.outputs if each.name), inferred, strict=True):
            # Keep a shape that the export declares only where inference finds no static one.
            if kind and ((dims is not None and None not in dims) or static_shape(value) is None):
                if value.type != kind:
                    value.type = copy(kind)
                if value.shape != dims:
                    value.shape = None if dims is None else ir.Shape(dims)
        if node.op_type == "Reshape":
            # ONNX does not count elements, and an export often has its batch size built into a Reshape.
            before, after = static_shape(operands[0]), static_shape(node.outputs[0])
            if before is not None and after is not None and math.prod(before) != math.prod(after):
                self.invalid[str(node.name)] = f"Reshape cannot turn {list(before)} into {list(after)}"

    def _fold(self, node: ir.Node, operands: list[ir.Value]) -> bool:
        if not (arrays := self._evaluate(node, operands)):
            return False
        for old, array in zip((value for value in node.outputs if value.name), arrays, strict=True):
            new = ir.Value(name=old.name)
            set_constant(new, self._spill.place(ir.Tensor(array, name=old.name)))
            self.model.graph.register_initializer(new)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.folded += 1
        return True

    def _evaluate(self, node: ir.Node, operands: list[ir.Value]) -> list[Array]:
        """The node's outputs if they can be folded, or else nothing."""
        if node.op_type != "Constant" and any(value.is_graph_output() for value in node.outputs):
            return []
        if (
            node.op_type in ("Shape", "Size")
            and operands
            and (shape := static_shape(operands[0])) is not None
        ):
            part = shape[node.attributes.get_int("start") : node.attributes.get_int("end")]
            return [np.array(part if node.op_type == "Shape" else math.prod(shape), np.int64)]
        tensors = [value.const_value for value in operands if value.const_value is not None]
        if len(tensors) < len(operands):
            return []
        inner = (each for graph in subgraphs(node) for each in graph.all_nodes())
        if any(each.op_type in _NEVER_FOLDED for each in (node, *inner)):
            return []
        single = SingleNode.of(node, operands, self.model, shaped=False)
        feeds = {each.name: array_of(tensor) for each, tensor in zip(single.operands, tensors, strict=True)}
        try:
            arrays = self._session(single).run(None, feeds)
        except Exception:  # ONNX Runtime's errors share no base class. The node stays, for HTP to judge.
            return []
        return arrays if all(isinstance(a, np.ndarray) and a.dtype.kind in "fiub" for a in arrays) else []


def random_nodes(graph: ir.Graph) -> dict[str, str]:
    """The operator of each node that draws random numbers, as a Dropout in training mode does too."""

    def trains(node: ir.Node) -> bool:
        mode = node.inputs[2] if node.op_type == "Dropout" and len(node.inputs) > 2 else None
        return mode is not None and (mode.const_value is None or bool(mode.const_value.numpy().any()))

    return {str(n.name): n.op_type for n in graph.all_nodes() if n.op_type in _RANDOM_OPS or trains(n)}


def remove_dead_code(model: ir.Model) -> None:
    """Remove unused nodes, weights and optional outputs."""
    nested = [node for node in model.graph if subgraphs(node)]
    RemoveUnusedNodesPass()(model)
    if removed := [node for node in nested if node.graph is None]:
        for node in removed:
            _detach_subgraphs(node)
        remove_dead_code(model)


def _detach_subgraphs(node: ir.Node) -> None:
    """The subgraphs of a removed node would still count as readers of the outer values."""
    for inner in (inner for graph in subgraphs(node) for inner in graph.all_nodes()):
        inner.resize_inputs(0)
