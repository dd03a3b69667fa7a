"""Infers or evaluates one node apart from its graph.

A node is described without its names, so the repeated layers of a model share one inference or one session.
"""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from htpflow.model.graph import subgraphs
from htpflow.model.runtime import open_session

Dims = tuple[int | None, ...]


class Invalid(Exception):
    """ONNX's checker or shape inference rejects a node."""


class Operand(NamedTuple):
    """A node's input. `data` is the value of a constant that is small enough for shape inference to read."""

    name: str
    type: ir.TypeProtocol | None
    dims: Dims | None = None
    data: bytes | None = None


@dataclass(frozen=True)
class SingleNode:
    op_type: str
    attributes: tuple[bytes, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operands: tuple[Operand, ...]
    nested: bool
    opset: int
    ir_version: int

    @classmethod
    def of(cls, node: ir.Node, operands: list[ir.Value], model: ir.Model, *, shaped: bool) -> "SingleNode":
        """Describe a node. Without `shaped`, only its operands' types are included."""
        nested = bool(subgraphs(node))  # A subgraph reads outer values by name.
        names = {value: str(value.name) if nested else f"input_{i}" for i, value in enumerate(operands)}
        return cls(
            node.op_type,
            tuple(ir.serde.serialize_attribute(a).SerializeToString() for a in node.attributes.values()),
            tuple(names[value] if value else "" for value in node.inputs),
            tuple(
                (v.name or "") if nested or not v.name else f"output_{i}" for i, v in enumerate(node.outputs)
            ),
            tuple(
                Operand(name, value.type, *((_dims(value.shape), _data(value)) if shaped else ()))
                for value, name in names.items()
            ),
            nested,
            model.opset_imports[""],
            model.ir_version,
        )

    def infer(self) -> list[tuple[ir.TypeProtocol | None, Dims | None]]:
        """The type and shape of each named output. Raises Invalid."""
        model, context = self._model(), onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = self.ir_version, {"": self.opset}
        try:
            # The checker cannot see a subgraph's outer names, and it rejects what the upgrade will replace.
            if not (self.nested or onnx.defs.get_schema(self.op_type, self.opset).deprecated):
                onnx.checker.check_node(model.graph.node[0], context)
            inferred = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
        except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError) as error:
            reason = re.split(r"\[\w+Error\] ", str(error))[-1].strip().splitlines()[0].rstrip(".")
            raise Invalid(reason) from error
        outputs = (ir.serde.deserialize_value_info_proto(each, None) for each in inferred.graph.output)
        return [(value.type, _dims(value.shape)) for value in outputs]

    def session(self) -> Any:
        return open_session(self._model())

    def _model(self) -> onnx.ModelProto:
        graph = onnx.GraphProto(name="node")
        attributes = map(onnx.AttributeProto.FromString, self.attributes)
        graph.node.add(op_type=self.op_type, input=self.inputs, output=self.outputs, attribute=attributes)
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.outputs if name)
        for name, kind, dims, data in self.operands:
            if data is None or kind is None:
                shape = None if dims is None else ir.Shape(dims)
                graph.input.append(ir.serde.serialize_value(ir.Value(name=name, type=kind, shape=shape)))
            else:
                graph.initializer.add(name=name, data_type=kind.dtype, dims=dims, raw_data=data)
        opsets = [onnx.OperatorSetIdProto(version=self.opset)]
        return onnx.ModelProto(ir_version=self.ir_version, opset_import=opsets, graph=graph)


def _dims(shape: ir.Shape | None) -> Dims | None:
    """A shape without symbols.

    Inference names unknown sizes alike in each node, and a runtime would equate them.
    """
    return None if shape is None else tuple(dim if isinstance(dim, int) else None for dim in shape)


def _data(value: ir.Value) -> bytes | None:
    tensor = value.const_value
    if tensor is None or isinstance(tensor, ir.ExternalTensor) or tensor.dtype == ir.DataType.STRING:
        return None
    return tensor.tobytes()
