"""What is in a DLC, a context or an FCB."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NotRequired, TypedDict, TypeVar

from htpflow.errors import InputError, ToolError
from htpflow.spec.socs import soc_by_id
from htpflow.toolchains.artifacts.container import context_records, is_container, members
from htpflow.toolchains.embedded.isolation import Crash, isolated
from htpflow.toolchains.embedded.library import QnnError
from htpflow.toolchains.embedded.system import context_info, dlc_graphs
from htpflow.toolchains.embedded.wheel import compiler_problem
from htpflow.toolchains.evidence import ContextInfo, DlcGraph

Result = TypeVar("Result")


class SocContext(ContextInfo):
    soc: str | None


class Contents(TypedDict):
    """What a file holds.

    A DLC has `graphs`, which are None with no compiler to read them. The other kinds have `contexts`.
    """

    kind: Literal["dlc", "context", "fcb"]
    size_bytes: int
    members: NotRequired[dict[str, int]]
    shared_bytes: NotRequired[int]
    contexts: NotRequired[list[SocContext]]
    graphs: NotRequired[list[DlcGraph] | None]


def contents(path: Path) -> Contents:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name a DLC, a context binary or an FCB.")
    if not (size := path.stat().st_size):
        raise InputError(f"{path} is empty. Build or copy it again.")
    if not is_container(path):
        return {"kind": "context", "size_bytes": size, "contexts": [_with_soc(_read_context(path))]}
    sizes = {name: member.size for name, member in members(path).items()}
    if contexts := [_with_soc(context) for context in context_records(path).values()]:
        shared = sum(size for name, size in sizes.items() if name.startswith("htp.shared.weights"))
        return Contents(kind="fcb", size_bytes=size, members=sizes, shared_bytes=shared, contexts=contexts)
    graphs = None if compiler_problem() else _read(dlc_graphs, path, "is a DLC whose graph cannot be read")
    return {"kind": "dlc", "size_bytes": size, "members": sizes, "graphs": graphs}


def _read_context(path: Path) -> ContextInfo:
    if problem := compiler_problem():
        raise ToolError(f"{path} is not a DLC or FCB, and reading a context needs the compiler. {problem}")
    return _read(context_info, path, "is not a DLC, a context binary or an FCB, or it is damaged")


def _read(reader: Callable[[Path], Result], path: Path, complaint: str) -> Result:
    """Read a file in another process: the libraries print to stdout and a damaged file can crash them."""

    def attempt() -> Result | None:
        with suppress(QnnError, ValueError):
            return reader(path)
        return None

    if (result := isolated(attempt, quiet=True)) is None or isinstance(result, Crash):
        raise InputError(f"{path} {complaint}. Build or copy it again.")
    return result


def _with_soc(context: ContextInfo) -> SocContext:
    soc = soc_by_id(context["soc_id"])
    return {"soc": soc.name if soc else None, **context}
