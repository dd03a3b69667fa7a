"""The Action that finds the nodes on which a tool crashes, by bisecting the QDQ model."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from htpflow.errors import ToolError
from htpflow.model.tensors import write_model
from htpflow.text import listing
from htpflow.toolchains.embedded.compiler import Compilation
from htpflow.toolchains.embedded.isolation import Crash, isolated
from htpflow.toolchains.embedded.pieces import Names, Pieces, smallest_failing, type_of
from htpflow.toolchains.embedded.quantize import MODEL, convert_to_dlc
from htpflow.toolchains.evidence import Located

_SMALL_MODEL = Path("crash.onnx")
# A crash that needs more nodes than this comes from the graph's size, not from one of them.
_MAX_NODES = 16


def locate(graphs: Mapping[str, Names], target: Mapping[str, Any] | None, crash: str) -> Located:
    """Action: read each <graph>/model_encoded.onnx, and write crash.onnx.

    With no `target`, nothing is compiled.
    """
    for graph, names in graphs.items():
        pieces = Pieces(Path(graph).absolute(), names)
        span = smallest_failing(len(pieces.groups), cache(partial(_crashes, pieces, target)))
        if span and len(span) <= _MAX_NODES:
            write_model(model := pieces.model(span), _SMALL_MODEL, pieces.folder)
            *earlier, node = dict.fromkeys(pieces.groups[index][0] for index in span)
            after = f" after {listing(earlier)}" if earlier else ""
            inputs, outputs = (
                listing(map(type_of, side)) for side in (model.graph.input, model.graph.output)
            )
            what = f"this {names['nodes'].get(node, 'node')}{after}, from {inputs} to {outputs}"
            reason = (
                f"the tool crashes ({crash}) on {what}. {_SMALL_MODEL}, beside the log, is a small model "
                "that shows it. Replace the node, or run it on the CPU"
            )
            return {"refusals": [{"node": node or None, "reason": reason, "crash": crash}]}
    reason = f"the tool crashes ({crash}), though on no small part of the graph. Try `split`"
    return {"refusals": [{"node": None, "reason": reason, "crash": crash}]}


def _crashes(pieces: Pieces, target: Mapping[str, Any] | None, span: range) -> bool:
    model = pieces.model(span)
    inputs, outputs = ([value.name for value in side] for side in (model.graph.input, model.graph.output))

    def attempt() -> None:
        os.chdir(folder)
        write_model(model, MODEL, pieces.folder)
        with suppress(ToolError):  # Such as a piece that the provider optimizes away
            if not convert_to_dlc("model", inputs, outputs, **pieces.names)["refusals"] and target:
                Path("model").symlink_to(".")
                Compilation(["model"], target)

    with TemporaryDirectory() as folder:
        crashed = isinstance(isolated(attempt, quiet=True), Crash)
    first, last = (pieces.groups[index][0] for index in (span[0], span[-1]))
    print(f"{first} to {last}: {'crashes' if crashed else 'no crash'}")
    return crashed
