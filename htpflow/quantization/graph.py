"""A float graph, indexed for the questions that quantization asks."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from htpflow.model.proto import pb, read_model
from htpflow.model.tensors import CODES, Array, to_array
from htpflow.quantization.encoding import Span
from htpflow.quantization.ops import Role, role

FLOAT_TYPES = frozenset({pb.TensorProto.FLOAT, pb.TensorProto.FLOAT16, pb.TensorProto.DOUBLE})
Constant = pb.TensorProto | Array | Callable[[], Array]


class TensorType(NamedTuple):
    code: int
    shape: tuple[int, ...]


class Use(NamedTuple):
    node: pb.NodeProto
    position: int

    @property
    def role(self) -> Role:
        return role(self.node, self.position)


@dataclass(frozen=True)
class Network:
    """`nodes` are in topological order. `types` covers every tensor. `model` gives only the header."""

    model: pb.ModelProto
    folder: Path
    nodes: Sequence[pb.NodeProto]
    inputs: Sequence[str]
    outputs: Sequence[str]
    types: Mapping[str, TensorType]
    constants: Mapping[str, Constant]

    @cached_property
    def uses(self) -> Mapping[str, list[Use]]:
        uses = defaultdict(list)
        for node in self.nodes:
            for position, name in enumerate(node.input):
                if name:
                    uses[name].append(Use(node, position))
        return dict(uses)

    @cached_property
    def producers(self) -> Mapping[str, pb.NodeProto]:
        return {name: node for node in self.nodes for name in node.output if name}

    @cached_property
    def activations(self) -> Mapping[str, None]:
        """The float tensors that exist only at run time, in order."""
        return dict.fromkeys(filter(self.is_float, (*self.inputs, *self.producers)))

    @cached_property
    def parameters(self) -> Mapping[str, Use]:
        """The float constants that take an encoding of their own, each with the use that decides it."""
        order = (Role.WEIGHT, Role.GAIN, Role.OPERAND)
        found = {}
        for name, uses in self.uses.items():
            if name in self.constants and self.is_float(name):
                encoded = [use for use in uses if use.role in order]
                if encoded:
                    found[name] = min(encoded, key=lambda use: order.index(use.role))
        return found

    def is_float(self, name: str) -> bool:
        return name in self.types and self.types[name].code in FLOAT_TYPES

    def is_weight(self, name: str) -> bool:
        return name in self.parameters and self.parameters[name].role is Role.WEIGHT

    def only_reader(self, name: str) -> pb.NodeProto | None:
        """The one node that sees the tensor. None if several do, or if it leaves the graph."""
        uses = self.uses.get(name, ())
        return uses[0].node if len(uses) == 1 and name not in self.outputs else None

    def value(self, name: str) -> Array:
        constant = self.constants[name]
        if callable(constant):
            return constant()
        return constant if isinstance(constant, np.ndarray) else to_array(constant, self.folder)

    def value_span(self, name: str) -> Span:
        """Infinities are left out: they saturate, whatever the scale."""
        values = self.value(name)
        finite = np.isfinite(values)
        return float(values.min(initial=0, where=finite)), float(values.max(initial=0, where=finite))


def read_network(path: Path) -> Network:
    """The model stage's output, as it is: any Q and DQ nodes are still there."""
    model = read_model(path)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    types = {name: TensorType(tensor.data_type, tuple(tensor.dims)) for name, tensor in constants.items()}
    for value in (*graph.input, *graph.value_info, *graph.output):
        kind = value.type.tensor_type
        types.setdefault(value.name, TensorType(kind.elem_type, tuple(d.dim_value for d in kind.shape.dim)))
    inputs = [value.name for value in graph.input if value.name not in constants]
    outputs = [value.name for value in graph.output]
    return Network(model, path.parent, list(graph.node), inputs, outputs, types, constants)


def add_constant(
    constants: dict[str, Constant], types: dict[str, TensorType], name: str, values: Array
) -> str:
    """To the copies from which a changed Network is made."""
    constants[name], types[name] = values, TensorType(CODES[values.dtype], values.shape)
    return name


def rewired(node: pb.NodeProto, inputs: Sequence[str], outputs: Sequence[str]) -> pb.NodeProto:
    """A copy of `node` on other tensors, without its notes and metadata."""
    return pb.NodeProto(
        op_type=node.op_type,
        name=node.name,
        domain=node.domain or None,
        input=inputs,
        output=outputs,
        attribute=sorted(node.attribute, key=lambda attribute: attribute.name),
    )


def renamed(node: pb.NodeProto, names: Mapping[str, str]) -> pb.NodeProto:
    return rewired(node, [names.get(n, n) for n in node.input], [names.get(n, n) for n in node.output])
