"""Say what is in a DLC, a context binary or an FCB."""

import argparse
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from htpflow.text import byte_size, printable
from htpflow.toolchains.artifacts.contents import contents

Facts = Mapping[str, Any]

_KINDS = {"dlc": "DLC", "context": "context binary", "fcb": "FCB"}
_OPTIONS = ("vtcm_mb", "optimization", "hvx_threads", "dlbc")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="such as model.dlc, context.bin or bundle.dlc"
    )
    parser.add_argument("--json", action="store_true", help="print the same facts as JSON")


def run(args: argparse.Namespace) -> int:
    facts = contents(args.file)
    print(json.dumps(facts, indent=2) if args.json else "\n".join(map(printable, _lines(args.file, facts))))
    return 0


def _lines(path: Path, facts: Facts) -> Iterator[str]:
    yield f"{path}: {_KINDS[facts['kind']]}, {byte_size(facts['size_bytes'])}"
    if shared := facts.get("shared_bytes"):
        yield f"Weights shared between SoCs: {byte_size(shared)}"
    for context in facts.get("contexts", ()):
        soc = context["soc"] or f"SoC {context['soc_id']}"
        yield f"{soc}: v{context['arch']}, {byte_size(context['size_bytes'])}, compiled by {context['build']}"
        for graph in context["graphs"]:
            yield from _graph(graph)
    if facts["kind"] == "dlc" and facts["graphs"] is None:
        yield "Its graphs are not listed, since this machine has no compiler."
    for graph in facts.get("graphs") or ():
        yield from _graph(graph)
    if sizes := facts.get("members"):
        yield "Members:"
        yield from (f"  {byte_size(size):>9}  {name}" for name, size in sizes.items())


def _graph(graph: Facts) -> Iterator[str]:
    options = ", ".join(f"{name} {graph[name]}" for name in _OPTIONS if graph.get(name))
    yield f"  graph {graph['name']}" + (f" ({options})" if options else "")
    for end in ("input", "output"):
        for tensor in graph[f"{end}s"]:
            encoding = f", scale {tensor['scale']:.7g}, offset {tensor['offset']}" if tensor["scale"] else ""
            yield f"    {end:7}{tensor['name']}: {tensor['dtype']} {tensor['shape']}{encoding}"
    if ops := graph.get("ops"):
        yield f"    {'ops':7}{', '.join(f'{count} {op}' for op, count in ops.items())}"
