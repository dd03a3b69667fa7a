"""From Invocations to the Actions that run them."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple, cast

from htpflow.engine.action import Action, File, Files, Json, Record, total_size
from htpflow.engine.task import Job
from htpflow.toolchains.evidence import ContextInfo
from htpflow.toolchains.sdk import commands
from htpflow.toolchains.sdk.installation import Installation
from htpflow.toolchains.sdk.invocation import Invocation
from htpflow.toolchains.sdk.on_device import DeviceRun

# Peak memory is a tool's own, and several copies of the weights.
_TOOL_BYTES = 300_000_000
_COPIES = 6


class DeviceChoice(NamedTuple):
    """`name` None: any device of the right SoC on one of `servers`."""

    name: str | None
    servers: tuple[str, ...]


@dataclass(frozen=True)
class SdkJob:
    job: Job
    sdk: Installation

    def identity(self, files: Iterable[str]) -> dict[str, str]:
        """An Action's `tools`: the SDK's version and the digest of each file used, not their place."""
        digests = {name: self.job.source(self.sdk.file(name)).digest for name in files}
        return {"qairt": f"{self.sdk.version} {self.sdk.build_id}".strip(), **digests}

    def run(
        self,
        function: str,
        inputs: Files,
        params: Mapping[str, Json],
        call: Invocation | None = None,
        also: Iterable[Invocation] = (),
    ) -> Record:
        """`function` is given `call`. It makes the calls in `also`, which never vary, by itself."""
        used = (name for each in (call, *also) if each for name in each.host_files)
        action = Action(
            f"htpflow.toolchains.sdk.{function}",
            inputs,
            params={**params, "call": asdict(call)} if call else params,
            tools=self.identity(used),
            extras={"sdk": self.sdk.location},
            memory_bytes=_TOOL_BYTES + _COPIES * total_size(inputs),
            needs=("toolchain:sdk",),
        )
        return self.job.run(action)

    def run_on_device(
        self, function: str, inputs: Files, params: Mapping[str, Json], run: DeviceRun, device: DeviceChoice
    ) -> Record:
        """Keyed by artifact, inputs, command, runtime and device. Its server and folder are only places."""
        action = Action(
            f"htpflow.toolchains.sdk.device_running:{function}",
            inputs,
            params={**params, "call": asdict(run.invocation), "soc": run.soc.name, "device": device.name},
            tools=self.identity(run.sdk_files.values()),
            extras={
                "sdk": self.sdk.location,
                "servers": device.servers,
                "folder": run.folder,
                "job": run.job,
            },
            needs=(f"device:{device.name or run.soc.name}",),
        )
        return self.job.run(action)

    def describe(self, context: File) -> ContextInfo:
        record = self.run(
            "running:describe", {commands.CONTEXT: context}, {}, also=[commands.describe_context()]
        )
        return cast(ContextInfo, record.evidence)
