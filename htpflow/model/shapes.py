"""Shape inference and constant folding, in one sweep over the nodes.

Shapes and constants depend on each other: a Reshape's shape is computed from the Shape of an earlier tensor.
Inferring the whole graph would take a round for each such step, so each node is inferred alone.
"""

import math
import re

import numpy as np
import onnx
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
from htpflow.model.runtime import open_session
from htpflow.model.tensors import Array
from htpflow.model.topology import fresh_name

_NEVER_FOLDED = (*QDQ_OPS, "DynamicQuantizeLinear", "Random", "Bernoulli", "Multinomial")


class Folder:
    """Keeps one model's shapes inferred and its constants folded while it is edited.

    Attributes:
        folded: How many nodes became constants.
        invalid: What ONNX holds against a node, by node name.
    """

    def __init__(self, model: ir.Model, spill: Spill, folded: int = 0) -> None:
        self.model, self.folded, self._spill = model, folded, spill
        self.invalid: dict[str, str] = {}
        self._visited: dict[ir.Node, object] = {}
        map_tensors(model, spill.place)

    def settle(self) -> None:
        """Infer and fold the nodes that are new or whose inputs changed, then remove dead code."""
        graph = self.model.graph
        declare_opsets(self.model)
        lift_constants(self.model)
        name_nodes(graph)
        for node in graph:
            operands = reads(node)
            state = (dict(node.attributes), [(each, each.shape, each.const_value) for each in operands])
            if self._visited.get(node) == state or any(value.type is None for value in operands):
                continue
            self._visited[node] = state
            if not is_standard(node, opset_of(self.model)):
                contrib_shapes.infer(node)
            elif node.op_type == "If" and operands[0].const_value is not None:
                self._inline_branch(node, operands[0].const_value.numpy().item())
            else:
                self._infer(node, operands)
                self._fold(node, operands)
        remove_dead_code(self.model)
        name_nodes(graph)
        declare_opsets(self.model)

    def dynamic(self) -> dict[str, str]:
        """The operator of each tensor at which the static shapes end."""
        return {
            value.name: node.op_type
            for node in self.model.graph
            for value in node.outputs
            if value.name and static_shape(value) is None
            if is_standard(node, opset_of(self.model)) and node.name not in self.invalid
            if None not in map(static_shape, reads(node))
        }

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
        alone, context = self._alone(node, operands), onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = alone.ir_version, {"": opset_of(self.model)}
        try:
            # The checker cannot see a subgraph's outer names, and it rejects what the upgrade will replace.
            if not (subgraphs(node) or onnx.defs.get_schema(node.op_type, opset_of(self.model)).deprecated):
                onnx.checker.check_node(alone.graph.node[0], context)
            inferred = onnx.shape_inference.infer_shapes(alone, check_type=True, strict_mode=True)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
            reason = re.split(r"\[\w+Error\] ", str(error))[-1].strip().splitlines()[0].rstrip(".")
            shapes = ", ".join(str(list(static_shape(value) or ())) for value in node.inputs if value)
            self.invalid[str(node.name)] = f"{node.op_type} of {shapes}: {reason}"
            return
        for value, info in zip(
            (each for each in node.outputs if each.name), inferred.graph.output, strict=True
        ):
            found = ir.serde.deserialize_value_info_proto(info, None)
            # A shape that the export declares stands only where inference finds no static one.
            if found.type and (static_shape(found) is not None or static_shape(value) is None):
                value.type, value.shape = found.type, found.shape
        if node.op_type == "Reshape":
            # ONNX does not count elements, and an export often has its batch size built into a Reshape.
            before, after = static_shape(operands[0]), static_shape(node.outputs[0])
            if before is not None and after is not None and math.prod(before) != math.prod(after):
                self.invalid[str(node.name)] = f"Reshape cannot turn {list(before)} into {list(after)}"

    def _alone(self, node: ir.Node, operands: list[ir.Value]) -> onnx.ModelProto:
        """A model of this one node, in which only small constants have values."""
        graph = onnx.GraphProto(name="node", node=[ir.serde.serialize_node(node)])
        graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name)
        for value in operands:
            if value.const_value is None or isinstance(value.const_value, ir.ExternalTensor):
                graph.input.append(ir.serde.serialize_value(value))
            else:
                graph.initializer.append(ir.serde.serialize_tensor(value.const_value))
                graph.initializer[-1].name = str(value.name)
        opsets = [onnx.OperatorSetIdProto(version=opset_of(self.model))]
        return onnx.ModelProto(ir_version=self.model.ir_version, opset_import=opsets, graph=graph)

    def _fold(self, node: ir.Node, operands: list[ir.Value]) -> None:
        if node.op_type != "Constant" and any(value.is_graph_output() for value in node.outputs):
            return
        if node.name in self.invalid or node.op_type.startswith(_NEVER_FOLDED):
            return
        if not (arrays := self._evaluate(node, operands)):
            return
        for old, array in zip((value for value in node.outputs if value.name), arrays, strict=True):
            new = ir.Value(name=old.name)
            set_constant(new, self._spill.place(ir.Tensor(array, name=old.name)))
            self.model.graph.register_initializer(new)
            old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.folded += 1

    def _evaluate(self, node: ir.Node, operands: list[ir.Value]) -> list[Array]:
        """The node's outputs if they are constant, or else nothing."""
        if node.op_type in ("Shape", "Size") and (shape := static_shape(operands[0])) is not None:
            part = shape[node.attributes.get_int("start") : node.attributes.get_int("end")]
            return [np.array(part if node.op_type == "Shape" else math.prod(shape), np.int64)]
        tensors = {value.name: value.const_value for value in operands if value.const_value is not None}
        if len(tensors) < len(operands):
            return []
        alone = self._alone(node, operands)
        try:
            arrays = open_session(alone).run(
                None, {v.name: array_of(tensors[v.name]) for v in alone.graph.input}
            )
        except Exception:  # ONNX Runtime's errors share no base class. The node stays, for HTP to judge.
            return []
        return arrays if all(isinstance(a, np.ndarray) and a.dtype.kind in "fiub" for a in arrays) else []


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
