"""The Action that finds the first nodes that the compiler gets wrong, by bisecting on the emulator.

Each piece is fed the oracle's own values, so the rounding of earlier nodes plays no part.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from htpflow.accuracy.evidence import Deviation, Miscompiled, Override
from htpflow.accuracy.rounding import deviation, read_raw
from htpflow.errors import ToolError
from htpflow.model.runtime import open_session
from htpflow.model.tensors import Array, write_model
from htpflow.passes import Selected
from htpflow.quantization.convert import convert
from htpflow.quantization.encoding import FLOAT
from htpflow.quantization.evidence import STORED
from htpflow.quantization.formats.qdq_import import load_encoded
from htpflow.quantization.formats.stored import write_stored
from htpflow.spec.target import Target
from htpflow.toolchains.embedded.compiler import write_context
from htpflow.toolchains.embedded.emulator import run_context
from htpflow.toolchains.embedded.isolation import isolated
from htpflow.toolchains.embedded.pieces import Names, Pieces, smallest_failing, type_of
from htpflow.toolchains.embedded.quantize import MODEL, convert_to_dlc

# The names of the tensors that the import passes added, which `cpu` does not know.
_ADDED = Path("added.json")
_SMALL_MODEL = Path("miscompiled.onnx")
# A difference that needs more nodes than this has built up along the way, and is not one kernel's.
_MAX_NODES = 24
# The search may emulate each node of the graph this many times, on average.
_MAX_PASSES = 8
_DISCONTINUOUS = (
    "ArgMax",
    "ArgMin",
    "TopK",
    "Ceil",
    "Floor",
    "Round",
    "Sign",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
)


def locate(names: Names, target: Mapping[str, Any], passes: Sequence[Selected]) -> Miscompiled:
    """Action: read the QDQ model, its sources and "inputs/<index>.raw", and write miscompiled.onnx."""
    pieces = Pieces(Path.cwd(), names)
    sample = read_raw(pieces.whole.graph.input, Path("inputs"))
    budget = _MAX_PASSES * (len(pieces.groups) + _MAX_NODES)

    @cache
    def fault(span: range) -> Deviation | None:
        nonlocal budget
        budget -= len(span)
        return _compare(pieces, span, sample, target, refused=None) if budget >= 0 else None

    span = smallest_failing(len(pieces.groups), lambda span: bool(fault(span)))
    nodes = {name: names["nodes"].get(name, "node") for name, _ in (pieces.groups[n] for n in span or ())}
    if not span or len(span) > _MAX_NODES:
        jumps = [name for name, op in nodes.items() if op in _DISCONTINUOUS]
        return {"reproduced": bool(span), "jumps": jumps, "fault": None}
    found, model = fault(span), pieces.model(span)
    assert found
    inputs, outputs = (list(map(type_of, side)) for side in (model.graph.input, model.graph.output))
    write_model(model, _SMALL_MODEL, pieces.folder)
    overrides = next(
        (each for each in _overrides(nodes, target) if _mends(each, nodes, passes, sample, target)), None
    )
    return {
        "reproduced": True,
        "jumps": [],
        "fault": {
            "nodes": nodes,
            "inputs": inputs,
            "outputs": outputs,
            "reads": _reads(nodes),
            "deviation": found,
            "overrides": overrides,
        },
    }


def _compare(
    pieces: Pieces, span: range, sample: Mapping[str, Array], target: Mapping[str, Any], refused: Any
) -> Any:
    """The piece's Deviation or None, on the oracle's values for `sample`. `refused` if it does not run."""
    model, before = pieces.model(span), pieces.model(range(span.start))
    inputs, outputs = ([value.name for value in side] for side in (model.graph.input, model.graph.output))
    known = dict(sample)
    if wanted := [name for name in inputs if name not in sample]:
        given = {value.name: sample[value.name] for value in before.graph.input}
        known |= zip(wanted, open_session(before, pieces.folder).run(wanted, given), strict=True)
    feeds = {name: known[name] for name in inputs}

    def emulate() -> bool:
        os.chdir(folder)
        write_model(model, MODEL, pieces.folder)
        Path("model").symlink_to(".")
        Path("inputs/0").mkdir(parents=True)
        for index, values in enumerate(feeds.values()):
            values.tofile(f"inputs/0/{index}.raw")
        with suppress(ToolError):  # Such as a piece that the provider optimizes away
            dlc = convert_to_dlc("model", inputs, outputs, **pieces.names)
            if not (dlc["refusals"] or write_context(["model"], target)["refusals"]):
                run_context(["0"], inputs, outputs)
                return True
        return False

    with TemporaryDirectory() as folder:
        ran = isolated(emulate, quiet=True) is True
        found = ran and deviation(
            model, pieces.folder, feeds, read_raw(model.graph.output, Path(folder, "0"))
        )
    first, last = (pieces.groups[index][0] for index in (span[0], span[-1]))
    print(f"{first} to {last}: {'wrong' if found else 'right' if ran else 'does not run alone'}")
    return found if ran else refused


def _reads(nodes: Mapping[str, str]) -> list[str]:
    """The nearest tensors of the user's own model that these nodes are computed from."""
    graph, added = load_encoded(), set(json.loads(_ADDED.read_bytes()))
    wanted: dict[str, None] = {}
    for node in reversed(graph.nodes):
        if node.name in nodes or any(name in wanted and name in added for name in node.output):
            wanted = {name: None for name in wanted if name not in node.output}
            wanted |= dict.fromkeys(name for name in node.input if name and name not in graph.constants)
    return list(wanted)


def _overrides(nodes: Mapping[str, str], target: Mapping[str, Any]) -> Iterator[dict[str, Override]]:
    """Other precisions for what these nodes write, the cheapest first."""
    graph = load_encoded()
    written = (name for node in graph.nodes if node.name in nodes for name in node.output)
    quantized = [name for name in written if not graph.encodings.get(name, FLOAT).is_float]
    if narrow := [name for name in quantized if graph.encodings[name].bits < 16]:
        yield {name: {"bits": 16} for name in narrow}
    if quantized and Target.from_json(target).soc.fp16:
        yield {name: {"float": True} for name in quantized}


def _mends(
    overrides: Mapping[str, Override],
    nodes: Mapping[str, str],
    passes: Sequence[Selected],
    sample: Mapping[str, Array],
    target: Mapping[str, Any],
) -> bool:
    """Whether the nodes and their readers come out right when the graph is converted with these."""
    print(f"With the overrides {overrides}:")
    graph = load_encoded()
    for name, rule in overrides.items():
        graph.encodings[name] = FLOAT if rule.get("float") else graph.encodings[name].widened(16)
    changed = {*nodes, *(use.node.name for name in overrides for use in graph.uses.get(name, ()))}
    sources = list(Path.cwd().glob("model.onnx*"))
    with TemporaryDirectory() as folder, chdir(folder):
        for path in sources:
            Path(path.name).symlink_to(path)
        write_stored(Path(STORED), graph.encodings)
        facts = convert(passes)
        names = Names(nodes=facts["nodes"], added_nodes=facts["added_nodes"], blockwise=facts["blockwise"])
        pieces = Pieces(Path(folder), names)
        places = [index for index, (name, _) in enumerate(pieces.groups) if name in changed]
        return not _compare(pieces, range(places[0], places[-1] + 1), sample, target, refused=True)
