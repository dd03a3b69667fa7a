"""The profile stage on the host: the static route, Hextimate, and the sum of a split model's parts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from htpflow.checks import Check
from htpflow.engine.action import Action, named
from htpflow.engine.task import Job, Made, Task
from htpflow.spec.pipeline import Graph, Pipeline, ProfileEntry
from htpflow.stages.context import Context, compile_checks, with_sources
from htpflow.stages.profile_stage import ProfileStage
from htpflow.stages.quantize import Quantize
from htpflow.toolchains import toolchain_for

_ACTIONS = "htpflow.toolchains.profiling"


@dataclass(frozen=True, eq=False)
class Profile(ProfileStage):
    """A target's static profile is read from its context. Any other needs a compile, which is judged here."""

    def needs(self) -> tuple[Task]:
        return (self._context or self._quantize,)

    def measure(self, job: Job) -> Made:
        if context := self._context:
            return Made(self._static(job, job.made(context)).files)
        toolchain, graph = toolchain_for(self.pipeline), job.made(self._quantize)
        if self.entry.route == "hextimate":
            made = toolchain.estimate(job, graph, self.target)
        else:
            compiled = toolchain.compile(job, [graph], self.target)
            made = self._static(job, compiled)
            made = replace(made, files={**made.files, **named("context.log", compiled.files)})
        return with_sources(made, job, self.pipeline, [self._quantize])

    def route_checks(self, made: Made) -> Iterator[Check]:
        if not self._context:
            yield from compile_checks(made.evidence, self.target, self.pipeline.gates)

    @property
    def _quantize(self) -> Quantize:
        return Quantize(self.pipeline, graph=self.graph, part=self.part)

    @property
    def _context(self) -> Context | None:
        built = self.entry.route == "static" and self.target in self.pipeline.targets
        return Context(self.pipeline, target=self.target, part=self.part) if built else None

    def _static(self, job: Job, compiled: Made) -> Made:
        if compiled.evidence["refusals"]:
            return Made({}, compiled.evidence)
        params = {"graph": job.made(self._quantize).evidence["graph"]}
        action = Action(f"{_ACTIONS}:static_profile", named("op_mapping.json", compiled.files), params)
        return Made(job.run(action).files, compiled.evidence)


@dataclass(frozen=True, eq=False)
class SummedProfile(ProfileStage):
    def needs(self) -> list[ProfileStage]:
        return [_route(self.pipeline, self.entry, self.graph, part) for part in self.pipeline.parts]

    def measure(self, job: Job) -> Made:
        inputs = {f"{part.part}.json": job.made(part).files["profile.json"] for part in self.needs()}
        return Made(job.run(Action(f"{_ACTIONS}:sum_profiles", inputs, {"parts": self.pipeline.parts})).files)


def profile_stages(pipeline: Pipeline) -> list[ProfileStage]:
    """A task for each entry, graph and part, and for a split model the sum of the parts."""
    stages: list[ProfileStage] = []
    for entry in pipeline.profiles:
        for graph in pipeline.graphs:
            stages += [_route(pipeline, entry, graph, part) for part in pipeline.parts]
            if pipeline.split:
                stages.append(SummedProfile(pipeline, target=entry.target, graph=graph, entry=entry))
    return stages


def _route(pipeline: Pipeline, entry: ProfileEntry, graph: Graph, part: str) -> ProfileStage:
    kind: type[ProfileStage] = Profile
    if entry.route == "optrace":
        from htpflow.stages.device_profile import DeviceProfile

        kind = DeviceProfile
    return kind(pipeline, target=entry.target, graph=graph, part=part, entry=entry)
