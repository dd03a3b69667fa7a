"""The profile stage on a device: an optrace of a model, or the op log of a llama.cpp run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from htpflow.checks import Check
from htpflow.devices.shell import ShellCommand
from htpflow.engine.action import Action, File, Record, named, under
from htpflow.engine.task import Cause, Causes, Job, Made, Task
from htpflow.spec.pipeline import Command
from htpflow.stages.context import Context, compile_checks, with_sources
from htpflow.stages.device.runtime import device_folder, device_run, graph_in, job_word, runtime_for
from htpflow.stages.profile import ProfileStage
from htpflow.stages.quantize import Quantize
from htpflow.toolchains import toolchain_for
from htpflow.toolchains.artifacts.container import dlc_version
from htpflow.toolchains.evidence import Io, Tensor
from htpflow.toolchains.names import graph_name, qnn_name
from htpflow.toolchains.sdk import commands
from htpflow.toolchains.sdk.actions import DeviceChoice, SdkJob
from htpflow.toolchains.sdk.on_device import DeviceRun
from htpflow.toolchains.sdk.raw_files import bound

_ACTIONS = "htpflow.stages.device.actions"


@dataclass(frozen=True, eq=False)
class DeviceProfile(ProfileStage):
    """Offline prepare traces a context, and online prepare has the device compile the DLC first."""

    def needs(self) -> list[Task]:
        return [] if self.pipeline.command else [self._context if self.is_built else self._quantize]

    @property
    def labels(self) -> Mapping[str, str | None]:
        return {**super().labels, **({"device": self.entry.device} if self.entry.device else {})}

    @property
    def is_built(self) -> bool:
        """Whether it traces the context stage's own context."""
        return self.entry.prepare == "offline" and self.target in self.pipeline.targets

    def measure(self, job: Job) -> Made:
        if self.pipeline.command:
            return self._of_command(job, self.pipeline.command)
        if self.entry.prepare == "online":
            return self._online(job)
        if self.is_built:
            return self._offline(job, job.made(self._context))
        compiled = toolchain_for(self.pipeline).compile(job, [job.made(self._quantize)], self.target)
        files = {} if compiled.evidence["refusals"] else self._offline(job, compiled).files
        made = Made({**files, **named("context.log", compiled.files)}, compiled.evidence)
        return with_sources(made, job, self.pipeline, [self._quantize])

    def route_checks(self, made: Made) -> Iterator[Check]:
        if "lowerings" in made.evidence:
            yield from compile_checks(made.evidence, self.target, self.pipeline.gates)

    def causes(self, job: Job) -> Causes:
        settings = vars(self.pipeline.command) if self.pipeline.command else {}
        return {
            **super().causes(job),
            **{f"profile.{key}": Cause(getattr(self.entry, key)) for key in ("prepare", "device", "runs")},
            **({"command": Cause(str(settings), shown=False)} if settings else {}),
        }

    def traced_run(self, inputs: Mapping[str, int], place: tuple[int, int]) -> DeviceRun:
        artifact = commands.DLC if self.entry.prepare == "online" else commands.CONTEXT
        plain = commands.run(artifact, inputs, 1, place)
        call = commands.traced(plain, [graph_name(self.graph)], self.target, self.entry.runs)
        return device_run(self, self.part, self.target.soc, call)

    def shell_command(self, command: Command) -> ShellCommand:
        log = f"{device_folder(self.pipeline)}/jobs/{job_word(self, '')}/llama.log"
        return ShellCommand(
            command.argv, command.folder, {"GGML_HEXAGON_PROFILE": "1", **command.env}, log=log
        )

    @property
    def _quantize(self) -> Quantize:
        return Quantize(self.pipeline, graph=self.graph, part=self.part)

    @property
    def _context(self) -> Context:
        return Context(self.pipeline, target=self.target, part=self.part)

    def _offline(self, job: Job, compiled: Made) -> Made:
        context, name = compiled.evidence["context"], graph_name(self.graph)
        sdk = runtime_for(job, self.pipeline, commands.CONTEXT, context["build"])
        graph, place = graph_in(context, name)
        traced = self._trace(sdk, named(commands.CONTEXT, compiled.files), graph["inputs"], place)
        return self._view(sdk, traced, compiled.files[f"{name}_schematic.bin"])

    def _online(self, job: Job) -> Made:
        quantized = job.made(self._quantize)
        dlc = quantized.files[commands.DLC]
        compiler = job.remember(["DLC version", dlc.digest], lambda: dlc_version(job.path(dlc)))
        sdk = runtime_for(job, self.pipeline, commands.DLC, compiler)
        io: Io = quantized.evidence["io"] or quantized.evidence["source"]["io"]
        inputs: list[Tensor] = [{**tensor, "name": qnn_name(tensor["name"])} for tensor in io["inputs"]]
        traced = self._trace(sdk, {commands.DLC: dlc}, inputs, (0, 1))
        return self._view(sdk, traced, traced.files[commands.SCHEMATIC])

    def _trace(
        self, sdk: SdkJob, artifact: Mapping[str, File], inputs: Sequence[Tensor], place: tuple[int, int]
    ) -> Record:
        sample = sdk.job.run(Action(f"{_ACTIONS}:write_inputs", params={"tensors": inputs})).files
        run = self.traced_run(bound(inputs, inputs), place)
        device = DeviceChoice(self.entry.device, self.pipeline.devices.servers)
        return sdk.run_on_device("trace", {**artifact, **under("in", sample)}, {}, run, device)

    def _view(self, sdk: SdkJob, traced: Record, schematic: File) -> Made:
        name, log = graph_name(self.graph), named(commands.PROFILING_LOG, traced.files)
        inputs = {**log, commands.SCHEMATIC: schematic, **under(name, sdk.job.made(self._quantize).kept)}
        params = {"graph": name, "soc": self.target.soc.name}
        viewed = sdk.run(
            "running:view", inputs, params, also=[commands.view_trace(), commands.view_timings()]
        )
        return Made({**viewed.files, **log, "device.log": traced.log, "profile.log": viewed.log})

    def _of_command(self, job: Job, command: Command) -> Made:
        shell, soc, device = self.shell_command(command), self.target.soc.name, self.entry.device
        action = Action(
            f"{_ACTIONS}:profile_command",
            params={
                "command": {"argv": shell.argv, "folder": shell.folder, "env": shell.env},
                "soc": soc,
                "device": device,
            },
            extras={"servers": self.pipeline.devices.servers, "log": shell.log},
            needs=(f"device:{device or soc}",),
        )
        return Made(job.run(action).files)
