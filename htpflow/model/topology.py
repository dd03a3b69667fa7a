"""Who reads and writes what in a graph."""

from collections.abc import Iterable
from typing import Any

from htpflow.model.proto import pb

Shape = tuple[int, ...]
# Some exporters write one placeholder for dimensions that have nothing in common.
PLACEHOLDERS = ("?", "-1", "None")


def shape_of(value: pb.ValueInfoProto) -> Shape | None:
    """A value's shape, or None unless every dimension is known."""
    tensor = value.type.tensor_type
    known = all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in tensor.shape.dim)
    return tuple(dim.dim_value for dim in tensor.shape.dim) if known and tensor.HasField("shape") else None


def shapes(graph: pb.GraphProto) -> dict[str, Shape]:
    """Every shape that is fully known, by tensor name."""
    values = (*graph.input, *graph.value_info, *graph.output)
    known = {value.name: shape for value in values if (shape := shape_of(value)) is not None}
    return known | {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}


def fed_inputs(graph: pb.GraphProto) -> list[pb.ValueInfoProto]:
    """The inputs that must be fed. Older exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def subgraphs(node: pb.NodeProto) -> list[pb.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def tensor_names(graph: pb.GraphProto) -> list[str]:
    """The tensors that the graph itself defines."""
    given = [each.name for each in graph.input] + [each.name for each in graph.initializer]
    return given + [name for node in graph.node for name in node.output if name]


def reads(node: pb.NodeProto) -> list[str]:
    """Its inputs, and what its subgraphs take from outside."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = set(tensor_names(graph))
        names += [name for inner in graph.node for name in reads(inner) if name not in own]
    return list(dict.fromkeys(names))


def replace_all(field: Any, messages: Iterable[Any]) -> None:
    """Set a repeated field. `messages` may be its present members."""
    kept = list(messages)
    del field[:]
    field.extend(kept)


def fresh_name(wanted: str, taken: set[str]) -> str:
    """A unique name: `wanted`, numbered if need be. It is added to `taken`."""
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    taken.add(name)
    return name
