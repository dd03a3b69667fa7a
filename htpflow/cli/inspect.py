"""Say what is in a DLC, a context binary or an FCB."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from htpflow.spec.socs import soc_name
from htpflow.text import byte_size, printable
from htpflow.toolchains.contents import Contents, contents
from htpflow.toolchains.evidence import DlcGraph, GraphInfo
from htpflow.toolchains.names import described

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


def _lines(path: Path, facts: Contents) -> Iterator[str]:
    yield f"{path}: {_KINDS[facts['kind']]}, {byte_size(facts['size_bytes'])}"
    if shared := facts.get("shared_bytes"):
        yield f"Weights shared between SoCs: {byte_size(shared)}"
    for context in facts.get("contexts", ()):
        soc = soc_name(context["soc_id"])
        yield f"{soc}: v{context['arch']}, {byte_size(context['size_bytes'])}, compiled by {context['build']}"
        for graph in context["graphs"]:
            yield from _graph(graph)
    if facts["kind"] == "dlc" and facts["graphs"] is None:
        yield "Its graphs are not listed, since this machine has no compiler."
    for listed in facts.get("graphs") or ():
        yield from _graph(listed)
        yield f"    {'ops':7}{', '.join(f'{count} {op}' for op, count in listed['ops'].items())}"
    if sizes := facts.get("members"):
        yield "Members:"
        yield from (f"  {byte_size(size):>9}  {name}" for name, size in sizes.items())


def _graph(graph: GraphInfo | DlcGraph) -> Iterator[str]:
    options = ", ".join(f"{name} {value}" for name in _OPTIONS if (value := graph.get(name)))
    yield f"  graph {graph['name']}" + (f" ({options})" if options else "")
    for side, tensors in (("input", graph["inputs"]), ("output", graph["outputs"])):
        yield from (f"    {side:7}{tensor['name']}: {described(tensor)}" for tensor in tensors)
