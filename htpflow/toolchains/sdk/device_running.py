"""Carrying out a DeviceRun, and the Actions that do so."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from htpflow.devices.address import known_servers
from htpflow.devices.device import Device
from htpflow.devices.discovery import reserved
from htpflow.errors import ToolError
from htpflow.spec.socs import find_soc
from htpflow.toolchains.evidence import Tensor
from htpflow.toolchains.sdk import logs
from htpflow.toolchains.sdk.commands import DLC, OUT, PROFILING_LOG, SCHEMATIC
from htpflow.toolchains.sdk.host import Host, Outcome, require_flags
from htpflow.toolchains.sdk.invocation import Invocation
from htpflow.toolchains.sdk.on_device import DeviceRun
from htpflow.toolchains.sdk.raw_files import locate_outputs
from htpflow.toolchains.sdk.working import SCRATCH, Call, Location, given_files, host_at


@dataclass(frozen=True)
class Runner:
    """The caller holds the device's lock."""

    host: Host
    device: Device
    run: DeviceRun
    scratch: Path

    def outputs(self, inputs: Mapping[str, Path], tensors: Sequence[Tensor], samples: int, to: Path) -> None:
        sizes = self._execute(inputs)
        for name, file in locate_outputs(sizes, tensors, samples, f"on device {self.device}").items():
            self.device.pull(f"{self.run.work}/{file}", to / name, sizes[file])

    def trace(self, inputs: Mapping[str, Path], to: Path) -> None:
        """The profiling log, and the schematic too if the device compiled the graph."""
        sizes = self._execute(inputs)
        wanted = {PROFILING_LOG: f"{OUT}/{PROFILING_LOG}"}
        if DLC in inputs:
            wanted[SCHEMATIC] = next((name for name in sizes if name.endswith("_schematic.bin")), "schematic")
        for name, file in wanted.items():
            if not sizes.get(file):
                raise ToolError(
                    f"qnn-net-run on device {self.device} exited with status 0, but wrote no {file}."
                )
            self.device.pull(f"{self.run.work}/{file}", to / name, sizes[file])

    def _execute(self, inputs: Mapping[str, Path]) -> dict[str, int]:
        """The size of each file that the run left in its folder."""
        invocation = self.run.invocation
        self.host.log(f"pushed to {self.device}: {', '.join(self._push(inputs)) or 'nothing'}")
        if invocation.probed:
            require_flags(invocation, self._call("--help"), self.host.sdk)
        self.host.log(f"$ {self.run.command(*invocation.args)}")
        outcome = self._call(*invocation.args)
        self.host.log(outcome.log)
        self.device.require_headroom(self.run.work, "the run")
        outcome.require_executed()
        return self.device.sizes(self.run.work)

    def _call(self, *args: str) -> Outcome:
        status, output = self.device.run(self.run.command(*args))
        return Outcome(
            f"qnn-net-run on device {self.device}", status, logs.plain(output.encode()), self.scratch
        )

    def _push(self, inputs: Mapping[str, Path]) -> list[str]:
        run = self.run
        folders: dict[str, dict[str, Path]] = {}
        for place, file in run.sdk_files.items():
            folder, _, name = f"{run.folder}/{place}".rpartition("/")
            folders.setdefault(folder, {})[name] = self.host.sdk.file(file)
        folders[run.work] = {**inputs, **run.invocation.write_files(self.scratch)}
        # An earlier run's results must not pass for this one's.
        self.device.clear(run.work, keep={name.partition("/")[0] for name in folders[run.work]})
        return [name for folder, files in folders.items() for name in self.device.push(files, folder)]


def infer(outputs: Sequence[Tensor], samples: int, **where: Any) -> dict[str, Any]:
    """Action: from in/<sample>/<index>.raw to <sample>/<index>.raw."""
    with _runner(**where) as runner:
        runner.outputs(given_files(), outputs, samples, Path())
    return {"device": str(runner.device)}


def trace(**where: Any) -> dict[str, Any]:
    """Action: the profiling log of a traced run."""
    with _runner(**where) as runner:
        runner.trace(given_files(), Path())
    return {"device": str(runner.device)}


@contextmanager
def _runner(
    call: Call, sdk: Location, soc: str, device: str | None, servers: Sequence[str], folder: str, job: str
) -> Iterator[Runner]:
    run = DeviceRun(Invocation(**call), find_soc(soc), folder, job)
    with reserved(run.soc, device, known_servers(servers)) as found:
        yield Runner(host_at(sdk), found, run, SCRATCH)
