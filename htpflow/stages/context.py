"""The context stage: the model compiled for one SoC."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from htpflow.checks import Check, skipped
from htpflow.engine.action import File
from htpflow.engine.task import Cause, Causes, Job, Made
from htpflow.errors import SpecError, ToolError
from htpflow.spec.pipeline import Gates, Graph, Pipeline, Target
from htpflow.stages.checks.context import compiles, context_size, io_as_declared, target_read_back
from htpflow.stages.checks.kernels import Lowered, kernel_checks
from htpflow.stages.checks.node_names import known_nodes, unknown_nodes
from htpflow.stages.quantize import Quantize
from htpflow.stages.stage import Stage
from htpflow.text import counted
from htpflow.toolchains import toolchain_for
from htpflow.toolchains.evidence import ContextInfo
from htpflow.toolchains.names import graph_name

Evidence = Mapping[str, Any]


@dataclass(frozen=True, eq=False)
class Context(Stage):
    """Several graphs go into one context, and share their weights."""

    stage: ClassVar[str] = "context"

    target: Target = field(kw_only=True)

    @property
    def qualifiers(self) -> tuple[str, ...]:
        return (self.part,)

    def needs(self) -> list[Quantize]:
        return quantize_stages(self.pipeline, self.part)

    def make(self, job: Job) -> Made:
        graphs = self.needs()
        made = toolchain_for(self.pipeline).compile(job, [job.made(graph) for graph in graphs], self.target)
        return with_sources(made, job, self.pipeline, graphs)

    def check(self, made: Made) -> Iterator[Check]:
        evidence, gates = made.evidence, self.pipeline.gates
        yield from compile_checks(evidence, self.target, gates)
        if context := evidence["context"]:
            yield from read_back_checks(context, evidence["sources"], self.target)
            constants = (lowering["constant_bytes"] for lowering in evidence["lowerings"].values())
            yield context_size(context["size_bytes"], constants, gates.max_context_mb)
            if len(context["graphs"]) > 1:
                yield skipped(
                    "loads-on-x86",
                    "A context whose graphs share weights cannot run on x86, so these bytes never ran. "
                    "The verify stage runs each graph in an unshared context of its own.",
                )

    def causes(self, job: Job) -> Causes:
        return target_causes(self.target)

    def figure(self, made: Made) -> str:
        nodes = (node for graph in made.evidence["lowerings"].values() for node in graph["kernels"].values())
        count = sum(sum(kernels.values()) for kernels in nodes)
        return f"v{self.target.soc.arch}, {self.target.vtcm_mb} MB VTCM, {counted(count, 'kernel')}" * bool(
            count
        )


def runnable_context(job: Job, pipeline: Pipeline, target: Target, graph: Graph, part: str = "") -> File:
    """A context of one graph that the emulator can run, for a task that needs the target's Context.

    It is the context itself when there is one graph, and else that graph's unshared twin.
    """
    if len(pipeline.graphs) == 1:
        return job.made(Context(pipeline, target=target, part=part)).files["context.bin"]
    twin = toolchain_for(pipeline).compile(
        job, [job.made(Quantize(pipeline, graph=graph, part=part))], target
    )
    if twin.evidence["refusals"]:
        raise ToolError(compiles(twin.evidence["refusals"], target).message)
    return twin.files["context.bin"]


def quantize_stages(pipeline: Pipeline, part: str) -> list[Quantize]:
    names: dict[str, str] = {}
    for graph in pipeline.graphs:
        if (other := names.setdefault(graph_name(graph), graph.name)) != graph.name:
            raise SpecError.at(
                pipeline.where(f"graphs.{graph.name}"),
                f"{other!r} and {graph.name!r} would both be {graph_name(graph)!r} in a context. Rename one.",
            )
    return [Quantize(pipeline, graph=graph, part=part) for graph in pipeline.graphs]


def with_sources(made: Made, job: Job, pipeline: Pipeline, graphs: Sequence[Quantize]) -> Made:
    """Adds what the kernel checks must know of each graph's source, by the graph's compiled name."""
    quantized = [job.made(graph).evidence for graph in graphs]
    sources = {evidence["graph"]: evidence["source"] for evidence in quantized}
    unknown = unknown_nodes(job, pipeline, graphs)
    return replace(made, evidence={**made.evidence, "sources": sources, "unknown_nodes": unknown})


def compile_checks(evidence: Evidence, target: Target, gates: Gates) -> Iterator[Check]:
    """For Compiled evidence that went through `with_sources`."""
    yield compiles(evidence["refusals"], target)
    yield from known_nodes(evidence["unknown_nodes"])
    yield from lowering_checks(evidence["lowerings"], evidence["sources"], target, gates)


def lowering_checks(lowerings: Evidence, sources: Evidence, target: Target, gates: Gates) -> Iterator[Check]:
    if lowerings:
        yield from kernel_checks([Lowered(lowerings[name], sources[name]) for name in sources], target, gates)


def read_back_checks(context: ContextInfo, sources: Evidence, target: Target) -> Iterator[Check]:
    yield target_read_back(context, target)
    found = {graph["name"]: graph for graph in context["graphs"]}
    yield io_as_declared(
        (source["io"], found.get(name) or {"inputs": [], "outputs": []}) for name, source in sources.items()
    )


def target_causes(target: Target) -> Causes:
    """An option at its default is left out, so that a new target reads "target SM8750 added" alone."""
    label = f"target {target.soc.name}"
    defaults = {
        "vtcm_mb": target.soc.vtcm_mb,
        "optimization": "default",
        "hvx_threads": "default",
        "dlbc": False,
    }
    options = {
        f"{label} {name}": Cause(value, default=default)
        for name, default in defaults.items()
        if (value := getattr(target, name)) not in (None, default)
    }
    return {label: Cause(target.soc.id, shown=False), **options}
