"""Runs a context on the x86 emulator in this process, whichever toolchain compiled it."""

from collections.abc import Callable, Sequence
from pathlib import Path

from htpflow.errors import ToolError
from htpflow.toolchains.embedded.emulator import LoadedGraph
from htpflow.toolchains.embedded.wheel import compiler_problem
from htpflow.toolchains.evidence import Io
from htpflow.toolchains.names import names_of

# From the native bytes of each input to those of each output, both in the order of an Io.
Emulated = Callable[[Sequence[bytes]], list[bytes]]


def emulated(context: Path, io: Io) -> Emulated:
    if problem := compiler_problem():
        raise ToolError(f"Running a context needs the emulator. {problem}")
    return LoadedGraph(context, names_of(io["inputs"]), names_of(io["outputs"])).run
