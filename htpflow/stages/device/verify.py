"""The verify stage on a device: the bytes that ship, judged by the same numeric gates as on the emulator."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from htpflow.devices.address import as_word
from htpflow.engine.action import Action, File, Files, Record, under
from htpflow.engine.digests import digest_json
from htpflow.engine.task import Job, Made, Task
from htpflow.spec.pipeline import Pipeline, Target
from htpflow.stages.bundle import Bundle
from htpflow.stages.context import Context
from htpflow.stages.device.runtime import device_run, graph_in, runtime_for
from htpflow.stages.verify import Verification
from htpflow.toolchains.evidence import ContextInfo, Io
from htpflow.toolchains.names import graph_name
from htpflow.toolchains.sdk import commands
from htpflow.toolchains.sdk.actions import DeviceChoice
from htpflow.toolchains.sdk.raw_files import bound, count_samples, expected_outputs


@dataclass(frozen=True, eq=False)
class DeviceVerify(Verification):
    """It runs the FCB if there is one, and else the context of the target that the device turns out to be."""

    device: str = field(kw_only=True)

    @property
    def qualifiers(self) -> tuple[str, ...]:
        return (f"on-{as_word(self.device)}", *super().qualifiers)

    @property
    def labels(self) -> Mapping[str, str | None]:
        return {**super().labels, "device": self.device}

    @property
    def runner(self) -> str:
        return f"device {self.device}"

    @property
    def artifact(self) -> str:
        return commands.BUNDLE if self.pipeline.bundle else commands.CONTEXT

    def needs(self) -> list[Task]:
        pipeline = self.pipeline
        makers = (self._maker(target, part) for part in pipeline.parts for target in pipeline.targets)
        return list({maker.name: maker for maker in makers}.values())

    def make(self, job: Job) -> Made:
        # Before the device is touched: without an SDK that can load the artifact, there is nothing to ask it.
        _, context = self._built(job, self.pipeline.targets[0], self.pipeline.parts[0])
        runtime_for(job, self.pipeline, self.artifact, context["build"])
        made = super().make(job)
        return replace(made, evidence={**made.evidence, "soc": self._target(job).soc.name})

    def execute(self, job: Job, part: str, inputs: Files, io: Io) -> Record:
        target, samples = self._target(job), count_samples(inputs)
        artifact, context = self._built(job, target, part)
        graph, place = graph_in(context, graph_name(self.graph))
        call = commands.run(self.artifact, bound(io["inputs"], graph["inputs"]), samples, place)
        return runtime_for(job, self.pipeline, self.artifact, context["build"]).run_on_device(
            "infer",
            {self.artifact: artifact, **under("in", inputs)},
            {"outputs": expected_outputs(io["outputs"], graph["outputs"]), "samples": samples},
            device_run(self, part, target.soc, call),
            DeviceChoice(self.device, self.pipeline.devices.servers),
        )

    def figure(self, made: Made) -> str:
        return f"{super().figure(made)}, {self.artifact} on a {made.evidence['soc']}"

    def _maker(self, target: Target, part: str) -> Task:
        pipeline = self.pipeline
        return Bundle(pipeline, part=part) if pipeline.bundle else Context(pipeline, target=target, part=part)

    def _built(self, job: Job, target: Target, part: str) -> tuple[File, ContextInfo]:
        made = job.made(self._maker(target, part))
        contexts = made.evidence["contexts"] if self.pipeline.bundle else [made.evidence["context"]]
        return made.files[self.artifact], next(each for each in contexts if each["soc_id"] == target.soc.id)

    def _target(self, job: Job) -> Target:
        targets = {target.soc.name: target for target in self.pipeline.targets}
        artifacts = [job.made(need).files[self.artifact].digest for need in self.needs()]
        action = Action(
            "htpflow.stages.device.actions:match_target",
            params={
                "device": self.device,
                "targets": list(targets),
                "occasion": digest_json([artifacts, self.causes(job)]),
            },
            extras={"servers": self.pipeline.devices.servers},
            needs=(f"device:{self.device}",),
        )
        return targets[job.run(action).evidence["soc"]]


def device_verify_stages(pipeline: Pipeline) -> list[DeviceVerify]:
    devices = pipeline.verify.devices
    return [
        DeviceVerify(pipeline, device=device, graph=graph) for device in devices for graph in pipeline.graphs
    ]
