"""What is in a DLC or a context, read through the library and compiled by nothing."""

from collections import Counter
from pathlib import Path
from typing import Any

from htpflow.toolchains.embedded import htp
from htpflow.toolchains.embedded.library import Handle
from htpflow.toolchains.embedded.system import System, describe_io
from htpflow.toolchains.evidence import ContextInfo, Io


class DlcGraph(Io):
    name: str
    ops: dict[str, int]


def dlc_graphs(path: Path) -> list[DlcGraph]:
    """Compose the DLC into a backend that only takes notes."""
    op_types: dict[bytes, Counter[str]] = {}
    names: list[bytes] = []

    def create_graph(_context: int, name: bytes, _options: int, handle: Any) -> int:
        names.append(name)
        op_types[name] = Counter()
        handle[0] = len(names)
        return 0

    def add_node(graph: int, op: Any) -> int:
        op_types[names[graph - 1]][op.type.decode()] += 1
        return 0

    def accept(*_: object) -> int:
        return 0

    system, backend = System(), htp.Htp()
    notes: dict[Any, Any] = {htp.GRAPH_CREATE: create_graph, htp.ADD_NODE: add_node}
    provider = backend.provider_with(notes | {htp.TENSOR_CREATE: accept, htp.VALIDATE_OP: accept})
    graphs = system.compose(system.open_dlc(path), backend.backend, Handle(1), provider)
    return [
        {"name": graph.name.decode(), **describe_io(graph), "ops": dict(op_types[graph.name].most_common())}
        for graph in graphs
    ]


def context_info(path: Path) -> ContextInfo:
    return System().describe(htp.mapped(path))
