"""Who reads and writes what in a graph. Like `proto`, this does without `import onnx`."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from htpflow.errors import InputError
from htpflow.model.proto import pb
from htpflow.text import listing

Shape = tuple[int, ...]


def shape_of(value: pb.ValueInfoProto) -> Shape | None:
    """None unless every dimension is known."""
    tensor = value.type.tensor_type
    known = all(dim.HasField("dim_value") and dim.dim_value >= 0 for dim in tensor.shape.dim)
    return tuple(dim.dim_value for dim in tensor.shape.dim) if known and tensor.HasField("shape") else None


def value_info(name: str, element_type: int, shape: Iterable[int]) -> pb.ValueInfoProto:
    dims = pb.TensorShapeProto(dim=[pb.TensorShapeProto.Dimension(dim_value=size) for size in shape])
    tensor = pb.TypeProto.Tensor(elem_type=element_type, shape=dims)
    return pb.ValueInfoProto(name=name, type=pb.TypeProto(tensor_type=tensor))


def shapes(graph: pb.GraphProto) -> dict[str, Shape]:
    """Every shape that is fully known, by tensor name."""
    values = (*graph.input, *graph.value_info, *graph.output)
    known = {value.name: shape for value in values if (shape := shape_of(value)) is not None}
    return known | {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}


def fed_inputs(graph: pb.GraphProto) -> list[pb.ValueInfoProto]:
    """Older exporters list the weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def int_attribute(node: pb.NodeProto, name: str, default: int = 0) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), default)


def subgraphs(node: pb.NodeProto) -> list[pb.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_graphs(graph: pb.GraphProto) -> Iterator[pb.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from all_graphs(inner)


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
    """`wanted`, numbered if need be. It joins `taken`."""
    name, number = wanted, 1
    while name in taken:
        number += 1
        name = f"{wanted}_{number}"
    taken.add(name)
    return name


def rename_tensors(graph: pb.GraphProto, names: Mapping[str, str]) -> None:
    for each in all_graphs(graph):
        for node in each.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for tensor in each.initializer:
            tensor.name = names.get(tensor.name, tensor.name)
        for value in (*each.input, *each.value_info, *each.output):
            value.name = names.get(value.name, value.name)


def prune(graph: pb.GraphProto) -> None:
    """Drop the nodes, weights and shapes that no output needs. The nodes must be sorted."""
    needed = {output.name for output in graph.output}
    nodes = []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(reads(node), filter(None, node.output))
            nodes.append(node)
    replace_all(graph.node, reversed(nodes))
    replace_all(graph.initializer, (tensor for tensor in graph.initializer if tensor.name in needed))
    replace_all(graph.value_info, (value for value in graph.value_info if value.name in needed))


def sort_nodes(graph: pb.GraphProto, label: str) -> None:
    """Sort topologically, keeping the present order where it is valid."""
    nodes = list(graph.node)
    given = {each.name for each in graph.input} | {each.name for each in graph.initializer}
    _require_one_writer(graph, given, label)
    readers = defaultdict(list)
    waiting = []
    for index, node in enumerate(nodes):
        pending = [name for name in reads(node) if name not in given]
        waiting.append(len(pending))
        for name in pending:
            readers[name].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(nodes[heapq.heappop(ready)])
        for index in (index for name in order[-1].output for index in readers[name]):
            waiting[index] -= 1
            if not waiting[index]:
                heapq.heappush(ready, index)
    if stuck := [node.name or node.op_type for node, count in zip(nodes, waiting, strict=True) if count]:
        raise InputError(f"{label} has a cycle, which holds up {listing(stuck)}. Export it again.")
    replace_all(graph.node, order)


def _require_one_writer(graph: pb.GraphProto, given: set[str], label: str) -> None:
    written = set(given)
    for name in (name for node in graph.node for name in node.output if name):
        if name in written:
            raise InputError(f"{label} defines tensor {name} twice. Export it again.")
        written.add(name)
    wanted = [name for node in graph.node for name in reads(node)] + [each.name for each in graph.output]
    if missing := [name for name in dict.fromkeys(wanted) if name not in written]:
        raise InputError(f"{label} uses {listing(missing)}, which nothing in it defines. Export it again.")
