"""The Actions that run a graph, on this machine's emulator or on a device, and those around them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from htpflow.toolchains.evidence import ContextInfo, Tensor
from htpflow.toolchains.profiling import write_profile
from htpflow.toolchains.sdk import reports
from htpflow.toolchains.sdk.commands import CONTEXT, PROFILING_LOG, SCHEMATIC
from htpflow.toolchains.sdk.context_info import read_context
from htpflow.toolchains.sdk.raw_files import locate_outputs
from htpflow.toolchains.sdk.working import SCRATCH, Call, Location, host_at, node_finder_of, run_here


def describe(sdk: Location) -> ContextInfo:
    """The context's inputs and outputs, under its own names for them."""
    return read_context(host_at(sdk), Path(CONTEXT), SCRATCH / "utility")


def emulate(call: Call, sdk: Location, outputs: Sequence[Tensor], samples: int) -> dict[str, Any]:
    outcome = run_here(call, sdk)
    outcome.require_executed()
    sizes = {
        path.relative_to(outcome.folder).as_posix(): path.stat().st_size
        for path in outcome.folder.rglob("*.raw")
    }
    for name, file in locate_outputs(sizes, outputs, samples, "on this machine").items():
        Path(name).parent.mkdir(exist_ok=True)
        (outcome.folder / file).rename(name)
    return {}


def view(sdk: Location, graph: str, soc: str) -> dict[str, Any]:
    """A device's profiling log becomes the viewer's reports, profile.json and profile.md."""
    host, log, here = host_at(sdk), Path(PROFILING_LOG), Path()
    reports.write_reports(host, log, Path(SCHEMATIC), SCRATCH / "trace", here)
    reports.write_timings(host, log, SCRATCH / "timings", here)
    write_profile(reports.with_nodes(reports.measured_profile(here, soc), node_finder_of(graph)))
    return {}
