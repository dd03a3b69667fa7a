"""The Actions of qnn-context-binary-generator. Each finds <graph>/names.json beside the DLCs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from htpflow.errors import InputError
from htpflow.spec.socs import find_soc
from htpflow.toolchains.artifacts.container import context_records
from htpflow.toolchains.artifacts.lowering import LoweredGraph, summarise
from htpflow.toolchains.artifacts.op_mapping import kernel_rows, write_op_mapping
from htpflow.toolchains.artifacts.refusals import compiler_refusal
from htpflow.toolchains.evidence import NO_NODE, Bundled, Compiled, Lowering, Refusal
from htpflow.toolchains.profiling import traffic_profile, write_profile
from htpflow.toolchains.sdk import logs, reports
from htpflow.toolchains.sdk.commands import BUNDLE, CONTEXT, OUT, PROFILING_LOG
from htpflow.toolchains.sdk.context_info import read_context
from htpflow.toolchains.sdk.host import Outcome
from htpflow.toolchains.sdk.mapping import read_mapping
from htpflow.toolchains.sdk.working import SCRATCH, Call, Location, host_at, node_finder_of, run_here


def write_context(call: Call, sdk: Location, graphs: Sequence[str], soc: str, vtcm_mb: int) -> Compiled:
    outcome = run_here(call, sdk)
    if refusals := _refusals(outcome, graphs, soc, vtcm_mb):
        return {"refusals": refusals, "context": None, "lowerings": {}}
    outcome.output(f"{OUT}/{CONTEXT}").rename(CONTEXT)
    lowered = {graph: _lowered(outcome, graph) for graph in graphs}
    write_op_mapping(soc, lowered)
    for graph in graphs:
        outcome.output(f"{graph}_schematic.bin").rename(f"{graph}_schematic.bin")
    context = read_context(host_at(sdk), Path(CONTEXT), SCRATCH / "utility")
    return {"refusals": [], "context": context, "lowerings": _summaries(lowered, outcome)}


def write_bundle(call: Call, sdk: Location) -> Bundled:
    """Every target has compiled by itself already, so a failure here is the tool's and not the model's."""
    outcome = run_here(call, sdk)
    bundle = outcome.output(f"**/{BUNDLE}").rename(BUNDLE)
    try:
        contexts = list(context_records(bundle).values())
    except InputError as error:
        raise outcome.broken(f"wrote an FCB that cannot be read ({error})") from error
    return {"refusals": {}, "contexts": contexts, "lowerings": {}, "load_errors": {}}


def estimate(call: Call, sdk: Location, graphs: Sequence[str], soc: str, vtcm_mb: int) -> Compiled:
    """The generator's own profiling log holds Hextimate's trace, so nothing is run."""
    outcome = run_here(call, sdk)
    if refusals := _refusals(outcome, graphs, soc, vtcm_mb):
        return {"refusals": refusals, "context": None, "lowerings": {}}
    (graph,) = graphs
    lowered, here = _lowered(outcome, graph), Path()
    log, schematic = outcome.output(f"{OUT}/{PROFILING_LOG}"), outcome.output(f"{graph}_schematic.bin")
    reports.write_reports(host_at(sdk), log, schematic, SCRATCH / "viewer", here)
    profile = reports.with_nodes(reports.estimated_profile(here, soc), node_finder_of(graph))
    traffic = traffic_profile(soc, kernel_rows(lowered)).total
    total = replace(traffic, cycles=profile.total.cycles, work_cycles=profile.total.work_cycles)
    write_profile(replace(profile, total=total))
    return {"refusals": [], "context": None, "lowerings": _summaries({graph: lowered}, outcome)}


def _refusals(outcome: Outcome, graphs: Sequence[str], soc: str, vtcm_mb: int) -> list[Refusal]:
    if outcome.status < 0 or not logs.compiler_refused(outcome.log):
        return []
    return [compiler_refusal(outcome.log, find_soc(soc), vtcm_mb, node_finder_of(*graphs))]


def _lowered(outcome: Outcome, graph: str) -> LoweredGraph:
    after, before = (outcome.output(f"**/{graph}_bottom_mapping{end}.json") for end in ("", "_graph_before"))
    return read_mapping(after, before, node_finder_of(graph))


def _summaries(lowered: dict[str, LoweredGraph], outcome: Outcome) -> dict[str, Lowering]:
    """The log has each graph's spill in all. What the mapping does not charge to a node is added to none."""
    summaries = {name: summarise(graph) for name, graph in lowered.items()}
    for summary, total in zip(summaries.values(), logs.spill_bytes(outcome.log), strict=False):
        spills = summary["spill_bytes"]
        if (unexplained := total - sum(spills.values())) > 0:
            spills[NO_NODE] = spills.get(NO_NODE, 0) + unexplained
    return summaries
