"""The verify stage on a device: the bytes that ship, judged by the same numeric gates as on the emulator."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypedDict, cast

from htpflow.devices.address import as_word
from htpflow.engine.action import Action, File, Files, Record
from htpflow.engine.digests import digest_json
from htpflow.engine.task import Job, Made, Task
from htpflow.spec.pipeline import Pipeline
from htpflow.spec.target import Target
from htpflow.stages.bundle import Bundle
from htpflow.stages.context import Context
from htpflow.stages.stage import ARTIFACTS
from htpflow.stages.verify import Verification, VerifyEvidence
from htpflow.toolchains.dry_run import ONE_SAMPLE, DryJob
from htpflow.toolchains.evidence import ContextInfo, Io
from htpflow.toolchains.toolchain import device_runtime


class Identified(TypedDict):
    soc: str


@dataclass(frozen=True, eq=False)
class DeviceVerify(Verification):
    """Verifies on a device. It runs the FCB if there is one, and else the context for the device's SoC."""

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
        return ARTIFACTS["bundle" if self.pipeline.bundle else "context"]

    def needs(self) -> list[Task]:
        pipeline = self.pipeline
        makers = (self._maker(target, part) for part in pipeline.parts for target in pipeline.targets)
        return list({maker.name: maker for maker in makers}.values())

    def make(self, job: Job) -> Made[VerifyEvidence]:
        # Check first that the SDK can load the artifact, since otherwise there is no point in contacting the
        # device.
        _, context = self._built(job, self.pipeline.targets[0], part := self.pipeline.parts[0])
        device_runtime(job, self.pipeline, self.graph, self.stage, part).require_able_to_load(
            self.artifact, context["build"]
        )
        made = super().make(job)
        return Made(made.files, {**made.evidence, "soc": self._target(job).soc.name})

    def execute(self, job: Job, part: str, inputs: Files, io: Io, target: Target | None = None) -> Record:
        target = target or self._target(job)
        artifact, context = self._built(job, target, part)
        runtime = device_runtime(job, self.pipeline, self.graph, self.stage, part)
        return runtime.run(self.device, target.soc, {self.artifact: artifact}, context, inputs, io)

    def dry_run(self, job: DryJob) -> Made[None]:
        for target in self.pipeline.targets:
            job.show([f"# If the device is a {target.soc.name}:"])
            for part in self.pipeline.parts:
                self.execute(job, part, ONE_SAMPLE, job.io, target)
        return Made()

    def figure(self, made: Made[VerifyEvidence]) -> str:
        return f"{super().figure(made)}, {self.artifact} on a {made.evidence['soc']}"

    def _maker(self, target: Target, part: str) -> Bundle | Context:
        pipeline = self.pipeline
        return Bundle(pipeline, part=part) if pipeline.bundle else Context(pipeline, target=target, part=part)

    def _built(self, job: Job, target: Target, part: str) -> tuple[File, ContextInfo]:
        maker = self._maker(target, part)
        contexts = job.made(maker).evidence["contexts"] if isinstance(maker, Bundle) else [maker.info(job)]
        return job.made(maker).files[self.artifact], next(c for c in contexts if c["soc_id"] == target.soc.id)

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
        return targets[cast(Identified, job.run(action).evidence)["soc"]]


def device_verify_stages(pipeline: Pipeline) -> list[DeviceVerify]:
    devices = pipeline.verify.devices
    return [
        DeviceVerify(pipeline, device=device, graph=graph) for device in devices for graph in pipeline.graphs
    ]
