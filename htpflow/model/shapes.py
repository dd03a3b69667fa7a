"""Gives every tensor its shape and folds what is constant, in one pass over the nodes.

Shapes and constants depend on each other: a Reshape's shape is computed from the Shape of an earlier tensor.
Inferring the whole graph would take a round for each such step, so each node is inferred alone.
"""

import math
import re
from dataclasses import dataclass, field

import numpy as np
import onnx

from htpflow.model import contrib_shapes
from htpflow.model.external_data import Spill
from htpflow.model.normalize import lift_constants
from htpflow.model.opset import CONTRIB, QDQ_OPS, is_standard, opset_of
from htpflow.model.proto import external_location, pb
from htpflow.model.runtime import open_session
from htpflow.model.tensors import Array, from_array, to_array
from htpflow.model.topology import (
    fresh_name,
    int_attribute,
    prune,
    reads,
    rename_tensors,
    replace_all,
    shape_of,
    subgraphs,
    tensor_names,
    value_info,
)

_NEVER_FOLDED = (*QDQ_OPS, "DynamicQuantizeLinear", "Random", "Bernoulli", "Multinomial")


@dataclass
class Findings:
    """What one pass found.

    Attributes:
        folded: How many nodes became constants.
        invalid: What ONNX holds against a node, by node name.
        dynamic: The operator of each tensor at which the known shapes end.
    """

    folded: int = 0
    invalid: dict[str, str] = field(default_factory=dict)
    dynamic: dict[str, str] = field(default_factory=dict)


def make_static(model: pb.ModelProto, spill: Spill) -> Findings:
    return _Pass(model, spill).run()


class _Pass:
    def __init__(self, model: pb.ModelProto, spill: Spill) -> None:
        self.model, self.spill, self.opset = model, spill, opset_of(model)
        graph = model.graph
        self.declared = {value.name: value for value in (*graph.value_info, *graph.output)}
        self.outputs = {value.name for value in graph.output}
        self.values = {value.name: value for value in graph.input}
        self.constants: dict[str, pb.TensorProto] = {}
        self.names = set(tensor_names(graph))
        self.findings = Findings()
        for tensor in graph.initializer:
            self._add_constant(tensor)

    def run(self) -> Findings:
        graph = self.model.graph
        pending, kept = list(reversed(graph.node)), []
        while pending:
            node = pending.pop()
            if node.op_type == "If" and node.input[0] in self.constants:
                pending += reversed(self._taken_branch(node))
                self.findings.folded += 1
                continue
            self._infer(node)
            if self._fold(node):
                self.findings.folded += 1
            else:
                kept.append(node)
        inner = [name for node in kept for name in node.output if name not in self.outputs]
        replace_all(graph.node, kept)
        replace_all(graph.initializer, self.constants.values())
        replace_all(graph.value_info, (self.values[name] for name in inner if name in self.values))
        replace_all(graph.output, (self.values.get(value.name, value) for value in graph.output))
        prune(graph)
        alive = {name for node in graph.node for name in node.output}
        self.findings.dynamic = {name: op for name, op in self.findings.dynamic.items() if name in alive}
        return self.findings

    def _add_constant(self, tensor: pb.TensorProto) -> None:
        self.constants[tensor.name] = tensor
        self.values[tensor.name] = value_info(tensor.name, tensor.data_type, tensor.dims)

    def _shape(self, name: str) -> tuple[int, ...] | None:
        return shape_of(self.values[name]) if name in self.values else None

    def _taken_branch(self, node: pb.NodeProto) -> list[pb.NodeProto]:
        wanted = "then_branch" if to_array(self.constants[node.input[0]]).item() else "else_branch"
        branch = next(attribute.g for attribute in node.attribute if attribute.name == wanted)
        # Names are local to a branch, so another branch may have used them.
        rename_tensors(branch, {name: fresh_name(name, self.names) for name in tensor_names(branch)})
        lift_constants(branch, self.spill)
        for tensor in branch.initializer:
            self._add_constant(tensor)
        pairs = zip(branch.output, node.output, strict=True)
        return [*branch.node, *(onnx.helper.make_node("Identity", [own.name], [name]) for own, name in pairs)]

    def _infer(self, node: pb.NodeProto) -> None:
        inputs_static = all(self._shape(name) is not None for name in reads(node))
        if not is_standard(node, self.opset):
            inferred = self._infer_contrib(node) if inputs_static and node.domain == CONTRIB else []
        else:
            inferred = self._infer_standard(node) if all(name in self.values for name in reads(node)) else []
        self.values |= {value.name: value for value in inferred if value.HasField("type")}
        for name in filter(None, node.output):
            if self._shape(name) is not None:
                continue
            if name in self.declared and shape_of(self.declared[name]) is not None:
                self.values[name] = self.declared[name]
            elif inputs_static and is_standard(node, self.opset) and node.name not in self.findings.invalid:
                self.findings.dynamic[name] = node.op_type

    def _infer_contrib(self, node: pb.NodeProto) -> list[pb.ValueInfoProto]:
        shapes = contrib_shapes.output_shapes(node, [self._shape(name) or () for name in node.input])
        if not shapes:
            return []
        types = [self.values[name].type.tensor_type.elem_type for name in node.input if name]
        element = contrib_shapes.output_type(node, types)
        return [
            value_info(name, element, shape) for name, shape in zip(node.output, shapes, strict=False) if name
        ]

    def _infer_standard(self, node: pb.NodeProto) -> list[pb.ValueInfoProto]:
        alone = self._alone(node)
        try:
            # The checker cannot see a subgraph's outer names, and it rejects what the upgrade will replace.
            if not (subgraphs(node) or onnx.defs.get_schema(node.op_type, self.opset).deprecated):
                onnx.checker.check_node(node, self._checker_context())
            inferred = onnx.shape_inference.infer_shapes(alone, check_type=True, strict_mode=True)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
            reason = re.split(r"\[\w+Error\] ", str(error))[-1].strip().splitlines()[0].rstrip(".")
            shapes = ", ".join(str(list(self._shape(name) or ())) for name in node.input if name)
            self.findings.invalid[node.name] = f"{node.op_type} of {shapes}: {reason}"
            return []
        if node.op_type == "Reshape":
            self._check_reshape(node, inferred.graph.output[0])
        return list(inferred.graph.output)

    def _check_reshape(self, node: pb.NodeProto, output: pb.ValueInfoProto) -> None:
        """ONNX does not count elements, and an export often has its batch size built into a Reshape."""
        before, after = self._shape(node.input[0]), shape_of(output)
        if before is not None and after is not None and math.prod(before) != math.prod(after):
            self.findings.invalid[node.name] = f"Reshape cannot turn {list(before)} into {list(after)}"

    def _checker_context(self) -> onnx.checker.C.CheckerContext:
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = self.model.ir_version, {"": self.opset}
        return context

    def _alone(self, node: pb.NodeProto) -> pb.ModelProto:
        """A model of this one node, in which only small constants have values."""
        graph = pb.GraphProto(name="node", node=[node])
        graph.output.extend(pb.ValueInfoProto(name=name) for name in node.output if name)
        for name in reads(node):
            if name in self.constants and not external_location(self.constants[name]):
                graph.initializer.append(self.constants[name])
            else:
                graph.input.append(self.values[name])
        opsets = [pb.OperatorSetIdProto(version=self.opset)]
        return pb.ModelProto(ir_version=self.model.ir_version, opset_import=opsets, graph=graph)

    def _fold(self, node: pb.NodeProto) -> bool:
        if self.outputs.intersection(node.output) or node.name in self.findings.invalid:
            return False
        if not is_standard(node, self.opset) or node.op_type.startswith(_NEVER_FOLDED):
            return False
        arrays = self._evaluate(node)
        for name, array in zip(filter(None, node.output), arrays, strict=False):
            self._add_constant(self.spill.place(from_array(name, array)))
        return bool(arrays)

    def _evaluate(self, node: pb.NodeProto) -> list[Array]:
        """Empty unless the outputs are constant."""
        if node.op_type in ("Shape", "Size") and (shape := self._shape(node.input[0])) is not None:
            part = shape[int_attribute(node, "start") : int_attribute(node, "end", len(shape))]
            return [np.array(part if node.op_type == "Shape" else math.prod(shape), np.int64)]
        if not all(name in self.constants for name in reads(node)):
            return []
        alone = self._alone(node)
        feeds = {value.name: to_array(self.constants[value.name]) for value in alone.graph.input}
        try:
            arrays = open_session(alone).run(None, feeds)
        except Exception:  # ONNX Runtime's errors share no base class. The node stays, for HTP to judge.
            return []
        return arrays if all(isinstance(a, np.ndarray) and a.dtype.kind in "fiub" for a in arrays) else []
