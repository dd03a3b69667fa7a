"""Profiling a binary that no pipeline built. Each function leaves the viewer's reports in `work`."""

from pathlib import Path
from typing import NamedTuple

from htpflow.devices.device import Device
from htpflow.errors import InputError
from htpflow.spec.pipeline import Target
from htpflow.spec.socs import Soc, soc_by_id
from htpflow.toolchains.artifacts.container import context_records, dlc_version, is_container
from htpflow.toolchains.evidence import GraphInfo
from htpflow.toolchains.sdk import commands, reports
from htpflow.toolchains.sdk.arrays import Inputs, write_raw
from htpflow.toolchains.sdk.commands import CONTEXT, DLC, OUT, PROFILING_LOG, SCHEMATIC
from htpflow.toolchains.sdk.context_info import read_context
from htpflow.toolchains.sdk.device_running import Runner
from htpflow.toolchains.sdk.host import Host
from htpflow.toolchains.sdk.on_device import DeviceRun


class Binary(NamedTuple):
    """A DLC has neither `graph` nor `schematic` until the device has compiled it."""

    path: Path
    graph: GraphInfo | None = None
    schematic: Path | None = None


def check_binary(host: Host, path: Path, soc: Soc, work: Path, artifact_dir: Path) -> Binary:
    if path.suffix.lower() == ".dlc":
        _require_plain_dlc(host, path)
        return Binary(path)
    _require_file(path)
    context = read_context(host, path, work / "utility")
    host.sdk.require_able_to_load(str(path), context["build"])
    if context["soc_id"] != soc.id:
        actual = soc_by_id(context["soc_id"])
        raise InputError(
            f"{path} was compiled for {actual.name if actual else 'another SoC'}, not {soc.name}."
        )
    graph, *others = context["graphs"]
    if others:
        raise InputError(f"{path} holds several graphs. Profile it from its spec, with `route: optrace`.")
    name = f"{graph['name']}_schematic.bin"
    if schematic := next(filter(Path.is_file, (path.parent / name, artifact_dir / name)), None):
        return Binary(path, graph, schematic)
    raise InputError(
        f"{path} has no {name} beside it, so it was not compiled for tracing, or was moved. "
        "Use the context in its stage's folder, or give the .dlc."
    )


def trace(
    host: Host, device: Device, folder: str, binary: Binary, target: Target, inputs: Inputs, work: Path
) -> None:
    raw = write_raw(inputs, binary.graph["inputs"] if binary.graph else None, work / "in")
    artifact = CONTEXT if binary.graph else DLC
    plain = commands.run(artifact, raw.names, raw.samples, native_inputs=raw.native)
    run = DeviceRun(commands.traced(plain, (), target, raw.samples), target.soc, folder, "api")
    Runner(host, device, run, work / "run").trace({artifact: binary.path, **raw.files}, work)
    reports.write_reports(
        host, work / PROFILING_LOG, binary.schematic or work / SCHEMATIC, work / "viewer", work
    )


def estimate(host: Host, dlc: Path, target: Target, work: Path) -> None:
    _require_plain_dlc(host, dlc)
    outcome = host.run(commands.estimate((), target), work / "generator", {DLC: dlc})
    log, schematic = outcome.output(f"{OUT}/{PROFILING_LOG}"), outcome.output("*_schematic.bin")
    reports.write_reports(host, log, schematic, work / "viewer", work)


def _require_file(path: Path) -> None:
    if not path.is_file():
        raise InputError(f"{path} does not exist.")


def _require_plain_dlc(host: Host, path: Path) -> None:
    _require_file(path)
    if not is_container(path):
        raise InputError(f"{path} is not a DLC.")
    if context_records(path):
        raise InputError(
            f"{path} is an FCB, whose contexts are compiled already. Give a context or model.dlc."
        )
    host.sdk.require_able_to_load(str(path), dlc_version(path))
