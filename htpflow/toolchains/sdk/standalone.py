"""Profiling a binary that no pipeline built, on the caller's arrays."""

import logging
import math
import shutil
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from htpflow.devices.device import Device
from htpflow.errors import InputError
from htpflow.spec.pipeline import Target
from htpflow.spec.socs import Soc, soc_by_id
from htpflow.text import listing
from htpflow.toolchains.artifacts.container import context_records, dlc_version, is_container
from htpflow.toolchains.evidence import GraphInfo, Tensor
from htpflow.toolchains.names import match_names, qnn_name
from htpflow.toolchains.sdk import commands, reports
from htpflow.toolchains.sdk.commands import CONTEXT, DLC, OUT, PROFILING_LOG, SCHEMATIC, TRACE
from htpflow.toolchains.sdk.installation import find_sdk
from htpflow.toolchains.sdk.invocation import DeviceRun
from htpflow.toolchains.sdk.reports import GRAPH, GRAPH_BEFORE, QHAS_HTML, QHAS_JSON
from htpflow.toolchains.sdk.runners import DeviceRunner, Host

Inputs = Mapping[str, NDArray[Any]] | Sequence[Mapping[str, NDArray[Any]]]


class Binary(NamedTuple):
    """A DLC has neither `graph` nor `schematic` until the device has compiled it."""

    path: Path
    graph: GraphInfo | None = None
    schematic: Path | None = None


class Reports(NamedTuple):
    """None where the viewer wrote no usable file."""

    qhas_html: Path
    qhas_json: Path | None
    trace: Path
    graph: Path | None
    graph_before: Path | None


class Profiler:
    """`trace` and `estimate` leave the viewer's reports in `work`, for `publish` to move."""

    def __init__(self, root: str | PathLike[str] | None) -> None:
        self.host = Host(find_sdk(root), logging.getLogger("htpflow").debug)

    def check(self, path: Path, soc: Soc, work: Path, artifact_dir: Path) -> Binary:
        """Raises InputError for a binary that cannot be traced on `soc`."""
        if path.suffix.lower() == ".dlc":
            _require_plain_dlc(self.host, path)
            return Binary(path)
        _require_file(path)
        context = self.host.describe(path, work / "utility")
        self.host.sdk.require_able_to_load(str(path), context["build"])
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
        self, device: Device, folder: str, binary: Binary, target: Target, inputs: Inputs, work: Path
    ) -> None:
        raw = _write_raw(inputs, binary.graph["inputs"] if binary.graph else None, work / "in")
        artifact = CONTEXT if binary.graph else DLC
        plain = commands.run(artifact, raw.names, raw.samples, native_inputs=raw.native)
        run = DeviceRun(commands.traced(plain, (), target, raw.samples), target.soc, folder, "api")
        DeviceRunner(self.host, device, run, work / "run").trace({artifact: binary.path, **raw.files}, work)
        schematic = binary.schematic or work / SCHEMATIC
        reports.write_reports(self.host, work / PROFILING_LOG, schematic, work / "viewer", work)

    def estimate(self, dlc: Path, target: Target, work: Path) -> None:
        self.host.sdk.require("Hextimate")
        _require_plain_dlc(self.host, dlc)
        outcome = self.host.run(commands.estimate((), target), work / "generator", {DLC: dlc})
        log, schematic = outcome.output(f"{OUT}/{PROFILING_LOG}"), outcome.output("*_schematic.bin")
        reports.write_reports(self.host, log, schematic, work / "viewer", work)

    def publish(self, work: Path, folder: Path) -> Reports:
        """Move the reports into `folder`, where none from an earlier run may stay."""

        def moved(name: str) -> Path | None:
            (folder / name).unlink(missing_ok=True)
            return Path(shutil.move(work / name, folder / name)) if (work / name).exists() else None

        folder.mkdir(parents=True, exist_ok=True)
        html, qhas, trace, graph, before = map(moved, (QHAS_HTML, QHAS_JSON, TRACE, GRAPH, GRAPH_BEFORE))
        assert html and trace
        return Reports(html, qhas, trace, graph, before)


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


class RawInputs(NamedTuple):
    """`native`: the files hold the graph's own types. Otherwise float32, which the tool converts."""

    names: dict[str, int]
    files: dict[str, Path]
    samples: int
    native: bool


def _write_raw(inputs: Inputs, tensors: Sequence[Tensor] | None, folder: Path) -> RawInputs:
    """`tensors` are the graph's inputs, where they are known: no tool lists those of a DLC."""
    samples = [inputs] if isinstance(inputs, Mapping) else inputs
    if (
        not isinstance(samples, Sequence)
        or not samples
        or not all(isinstance(s, Mapping) and s for s in samples)
    ):
        raise InputError(
            "inputs must be arrays by input name, as in {'x': array}, or a list of such samples."
        )
    keys = _keys(list(samples[0]), tensors)
    if any(sample.keys() != samples[0].keys() for sample in samples):
        raise InputError("every sample in inputs must name the same inputs.")
    rows = [[np.asarray(sample[key]) for key in keys.values()] for sample in samples]
    native = not any(array.dtype.kind == "f" for row in rows for array in row)
    files = {}
    for number, row in enumerate(rows):
        (folder / str(number)).mkdir(parents=True)
        for index, array in enumerate(row):
            if tensors:
                _require_fit(array, tensors[index], native)
            files[f"in/{number}/{index}.raw"] = path = folder / f"{number}/{index}.raw"
            (array if native else array.astype(np.float32)).tofile(path)
    return RawInputs({name: index for index, name in enumerate(keys)}, files, len(rows), native)


def _keys(given: list[str], tensors: Sequence[Tensor] | None) -> dict[str, str]:
    """The caller's name for each of the graph's inputs."""
    if tensors is None:
        return {qnn_name(name): name for name in given}
    wanted = [tensor["name"] for tensor in tensors]
    matches = {compiled: name for name, compiled in match_names(given, wanted).items()}
    if len(matches) < len(wanted):
        raise InputError(f"the graph takes {listing(wanted)}, but inputs has {listing(given)}.")
    return {name: matches[name] for name in wanted}


def _require_fit(array: NDArray[Any], tensor: Tensor, native: bool) -> None:
    if array.size != math.prod(tensor["shape"]) or (native and array.dtype.name != tensor["dtype"]):
        raise InputError(
            f"input {tensor['name']} is {array.dtype} {list(array.shape)}, but the graph takes "
            f"{tensor['dtype']} {tensor['shape']}, or floats of that shape."
        )
