"""The toolchain in Qualcomm's QAIRT SDK. This module plans its Actions, and runs none of its programs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from htpflow.engine.action import File, Files, Json, Record, named, under
from htpflow.engine.task import Job, Made
from htpflow.spec.pipeline import Pipeline, Target
from htpflow.toolchains.evidence import Io
from htpflow.toolchains.sdk import commands
from htpflow.toolchains.sdk.actions import SdkJob
from htpflow.toolchains.sdk.installation import Feature, sdk_for
from htpflow.toolchains.sdk.raw_files import bound, count_samples, expected_outputs


@dataclass(frozen=True)
class SdkToolchain:
    workarounds: ClassVar[tuple[str, ...]] = ()
    pipeline: Pipeline

    def convert(self, job: Job, model: Files, overrides: File, qdq: Files, io: Io, graph: str) -> Made:
        """The quantizer cannot rename a graph, so it gets its name here."""
        call = commands.convert(graph, [*map(_edge, io["inputs"])], [*map(_edge, io["outputs"])])
        inputs = {**named(commands.MODEL, model), commands.OVERRIDES: overrides}
        record = self._with(job, "Encodings format 1.0.0").run(
            "converting:convert", inputs, {"graph": graph}, call
        )
        return Made({**record.files, "convert.log": record.log}, record.evidence)

    def quantize(self, job: Job, converted: Made, graph: str) -> Made:
        facts = converted.evidence
        if facts["refusals"]:
            return Made(evidence={"refusals": facts["refusals"], "graph": graph, "io": None})
        params = {"graph": graph, "nodes": sorted(facts["nodes"])}
        inputs = {commands.ENCODED: converted.files[commands.ENCODED]}
        record = self._with(job).run("converting:quantize", inputs, params, commands.quantize(self.pipeline))
        files = {**named(commands.DLC, record.files), "quantize.log": record.log}
        return Made(files, record.evidence, kept=named("names.json", record.files))

    def compile(self, job: Job, graphs: Sequence[Made], target: Target) -> Made:
        call, also = commands.compile_context(_names(graphs), target), [commands.describe_context()]
        record = self._with(job).run(
            "compiling:write_context", _dlcs(graphs), _params(graphs, target), call, also
        )
        return Made({**record.files, "context.log": record.log}, record.evidence)

    def bundle(
        self, job: Job, graphs: Sequence[Made], targets: Sequence[Target], weight_sharing: bool
    ) -> Made:
        """No program of the SDK extends an FCB, so any change of the targets compiles for all again."""
        call = commands.bundle(_names(graphs), targets, weight_sharing)
        record = self._with(job, "An FCB").run("compiling:write_bundle", _dlcs(graphs), {}, call)
        return Made({**record.files, "bundle.log": record.log}, record.evidence)

    def estimate(self, job: Job, graph: Made, target: Target) -> Made:
        call, params = commands.estimate(_names([graph]), target), _params([graph], target)
        sdk = self._with(job, "Hextimate")
        record = sdk.run("compiling:estimate", _dlcs([graph]), params, call, [commands.view_trace()])
        return Made({**record.files, "profile.log": record.log}, record.evidence)

    def emulate(self, job: Job, context: File, inputs: Files, io: Io) -> Record:
        sdk, samples = self._with(job), count_samples(inputs)
        (compiled,) = sdk.describe(context)["graphs"]
        call = commands.run(commands.CONTEXT, bound(io["inputs"], compiled["inputs"]), samples)
        params = {"outputs": expected_outputs(io["outputs"], compiled["outputs"]), "samples": samples}
        return sdk.run("running:emulate", {commands.CONTEXT: context, **under("in", inputs)}, params, call)

    def _with(self, job: Job, feature: Feature | None = None) -> SdkJob:
        sdk = sdk_for(self.pipeline)
        if feature:
            sdk.require(feature)
        return SdkJob(job, sdk)


def _edge(tensor: Mapping[str, Any]) -> commands.Edge:
    return commands.Edge(tensor["name"], tensor["scale"] is not None, tensor.get("layout") == "channel_last")


def _names(graphs: Sequence[Made]) -> list[str]:
    return [graph.evidence["graph"] for graph in graphs]


def _params(graphs: Sequence[Made], target: Target) -> dict[str, Json]:
    return {"graphs": _names(graphs), "soc": target.soc.name, "vtcm_mb": target.vtcm_mb}


def _dlcs(graphs: Sequence[Made]) -> dict[str, File]:
    inputs: dict[str, File] = {}
    for graph, dlc in zip(graphs, commands.dlc_names(_names(graphs)), strict=True):
        inputs |= {dlc: graph.files[commands.DLC], **under(graph.evidence["graph"], graph.kept)}
    return inputs
