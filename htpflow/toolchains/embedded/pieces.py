"""Cuts runs of nodes out of a QDQ model, and bisects for the smallest on which something fails."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import TypedDict

from onnx import shape_inference

from htpflow.model.proto import pb, read_model
from htpflow.model.tensors import dtype_name
from htpflow.toolchains.embedded.quantize import MODEL


class Names(TypedDict):
    """The user's nodes and the added ones, as in `Exported`."""

    nodes: dict[str, str]
    added_nodes: dict[str, str]
    blockwise: bool


def smallest_failing(count: int, fails: Callable[[range], bool]) -> range | None:
    """A span of `range(count)` that fails, but not without its first or last item."""
    span = range(count)
    while len(span) > 1:
        halves = span[: len(span) // 2], span[len(span) // 2 :]
        if not (half := next(filter(fails, halves), None)):
            break
        span = half
    if not fails(span):
        return None
    span = span[: bisect_left(range(len(span)), True, 1, key=lambda size: fails(span[:size]))]
    return span[-bisect_left(range(len(span)), True, 1, key=lambda size: fails(span[-size:])) :]


class Pieces:
    """The QDQ model's nodes, grouped by the user's node that they serve. Any span of groups is a model."""

    def __init__(self, folder: Path, names: Names) -> None:
        self.folder, self.names = folder, names
        self.whole = shape_inference.infer_shapes(read_model(folder / MODEL))
        graph, origins = self.whole.graph, names["added_nodes"]
        self.types = {value.name: value for value in (*graph.value_info, *graph.input, *graph.output)}
        runs = groupby(graph.node, lambda node: origins.get(node.name) or str(node.name))
        self.groups = [(name, list(nodes)) for name, nodes in runs]

    def model(self, span: range) -> pb.ModelProto:
        nodes, later = (
            [node for _, group in groups for node in group]
            for groups in (self.groups[span.start : span.stop], self.groups[span.stop :])
        )
        read = dict.fromkeys(name for node in nodes for name in node.input if name)
        written = dict.fromkeys(name for node in nodes for name in node.output if name)
        needed = {name for node in later for name in node.input} | {v.name for v in self.whole.graph.output}
        constants = {each.name: each for each in self.whole.graph.initializer if each.name in read}
        graph = pb.GraphProto(
            name="model",
            node=nodes,
            initializer=constants.values(),
            input=self._values([name for name in read if name not in written and name not in constants]),
            output=self._values([name for name in written if name in needed]),
        )
        return pb.ModelProto(
            ir_version=self.whole.ir_version, opset_import=self.whole.opset_import, graph=graph
        )

    def _values(self, names: Sequence[str]) -> list[pb.ValueInfoProto]:
        return [self.types.get(name) or pb.ValueInfoProto(name=name) for name in names]


def type_of(value: pb.ValueInfoProto) -> str:
    kind = value.type.tensor_type
    return f"{dtype_name(kind.elem_type)} {[dim.dim_value for dim in kind.shape.dim]}"
