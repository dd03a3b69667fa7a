"""The Action that finds the nodes on which a tool crashes, by bisecting the QDQ model."""

import os
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypedDict

from onnx import shape_inference

from htpflow.errors import ToolError
from htpflow.model.proto import pb, read_model
from htpflow.model.tensors import dtype_name, write_model
from htpflow.text import listing
from htpflow.toolchains.embedded.compiler import Compilation
from htpflow.toolchains.embedded.isolation import Crash, isolated
from htpflow.toolchains.embedded.quantize import MODEL, convert_to_dlc
from htpflow.toolchains.evidence import Located

_SMALL_MODEL = Path("crash.onnx")
# A crash that needs more nodes than this comes from the graph's size, not from one of them.
_MAX_NODES = 16


class Names(TypedDict):
    """As in `Exported`."""

    nodes: dict[str, str]
    added_nodes: dict[str, str]
    blockwise: bool


def locate(graphs: Mapping[str, Names], target: Mapping[str, Any] | None, crash: str) -> Located:
    """Reads each <graph>/model_encoded.onnx, and writes crash.onnx. With no `target`, nothing is compiled."""
    for graph, names in graphs.items():
        pieces = _Pieces(Path(graph).absolute(), names, target)
        span = smallest_failing(len(pieces.groups), cache(pieces.crashes))
        if span and len(span) <= _MAX_NODES:
            write_model(model := pieces.model(span), _SMALL_MODEL, pieces.folder)
            *earlier, node = dict.fromkeys(pieces.groups[index][0] for index in span)
            after = f" after {listing(earlier)}" if earlier else ""
            inputs, outputs = (listing(map(_type, side)) for side in (model.graph.input, model.graph.output))
            what = f"this {names['nodes'].get(node, 'node')}{after}, from {inputs} to {outputs}"
            reason = (
                f"the tool crashes ({crash}) on {what}. {_SMALL_MODEL}, beside the log, is a small model "
                "that shows it. Replace the node, or run it on the CPU"
            )
            return {"refusals": [{"node": node or None, "reason": reason, "crash": crash}]}
    reason = f"the tool crashes ({crash}), though on no small part of the graph. Try `split`"
    return {"refusals": [{"node": None, "reason": reason, "crash": crash}]}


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


class _Pieces:
    """The QDQ model's nodes, grouped by the user's node that they serve. Any span of groups is a model."""

    def __init__(self, folder: Path, names: Names, target: Mapping[str, Any] | None) -> None:
        self.folder, self.names, self.target = folder, names, target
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

    def crashes(self, span: range) -> bool:
        model = self.model(span)
        inputs, outputs = ([value.name for value in side] for side in (model.graph.input, model.graph.output))

        def attempt() -> None:
            os.chdir(folder)
            write_model(model, MODEL, self.folder)
            with suppress(ToolError):  # Such as a piece that the provider optimizes away
                if not convert_to_dlc("model", inputs, outputs, **self.names)["refusals"] and self.target:
                    Path("model").symlink_to(".")
                    Compilation(["model"], self.target)

        with TemporaryDirectory() as folder:
            crashed = isinstance(isolated(attempt, quiet=True), Crash)
        first, last = (self.groups[index][0] for index in (span[0], span[-1]))
        print(f"{first} to {last}: {'crashes' if crashed else 'no crash'}")
        return crashed

    def _values(self, names: Sequence[str]) -> list[pb.ValueInfoProto]:
        return [self.types.get(name) or pb.ValueInfoProto(name=name) for name in names]


def _type(value: pb.ValueInfoProto) -> str:
    kind = value.type.tensor_type
    return f"{dtype_name(kind.elem_type)} {[dim.dim_value for dim in kind.shape.dim]}"
