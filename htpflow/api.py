"""The Python API: profile a context or a DLC that is already built, with the QAIRT SDK."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from numpy.typing import NDArray

from htpflow.devices.address import known_servers
from htpflow.devices.discovery import reserved
from htpflow.errors import InputError
from htpflow.spec.pipeline import Devices, Prepare, Target
from htpflow.spec.socs import find_soc, require_hextimate
from htpflow.toolchains import profiler

__all__ = [
    "HtpProfileArtifacts",
    "estimate_htp_profile_result",
    "generate_htp_profile_result",
    "view_reports",
]

StrPath = str | PathLike[str]
Sample = Mapping[str, NDArray[Any]]
Mode = Literal["optrace", "hextimate"]

_PREPARE_MODES: dict[str, Prepare] = {".bin": "offline", ".dlc": "online"}


@dataclass(frozen=True)
class HtpProfileArtifacts:
    """The reports on one binary. A path is None where the SDK wrote no usable file."""

    binary_path: Path
    profile_mode: Mode
    prepare_mode: Prepare
    qhas_html: Path
    qhas_json: Path | None
    chrometrace_json: Path
    htp_graph_json: Path | None
    htp_graph_before_json: Path | None

    def visualizer_reports(self) -> list[str]:
        return [str(path) for path in (self.chrometrace_json, self.qhas_json) if path]


def generate_htp_profile_result(
    artifact_dir: StrPath,
    soc: str,
    binary: StrPath | Sequence[StrPath],
    inputs: Sample | Sequence[Sample],
    device: str | None = None,
    *,
    sdk_root: StrPath | None = None,
    servers: Sequence[str] = (),
    device_folder: str = Devices.folder,
) -> list[HtpProfileArtifacts]:
    """Trace each binary on a device. The reports go into a folder for each under `artifact_dir`.

    Args:
        binary: A context (.bin) with its schematic beside it, or a DLC, which the device compiles.
        inputs: Arrays by input name, or a list of such samples. Floats are quantized for you.
        device: `serial`, `host:serial` or `host:port:serial`. None: any attached `soc`.
    """
    target, binaries = _target(soc), _binaries(binary)
    tools, to = profiler(sdk_root), Path(artifact_dir)
    if not device_folder.startswith("/"):
        raise InputError("device_folder must start with /.")
    with TemporaryDirectory() as scratch:
        works = [Path(scratch, str(number)) for number in range(len(binaries))]
        checked = [
            tools.check(path, target.soc, work, to) for path, work in zip(binaries, works, strict=True)
        ]
        with reserved(target.soc, device, known_servers(servers)) as found:
            for each, work in zip(checked, works, strict=True):
                tools.trace(found, device_folder, each, target, inputs, work)
        return _results(binaries, "optrace", map(tools.publish, works, _folders(to, binaries, "optrace")))


def estimate_htp_profile_result(
    artifact_dir: StrPath, soc: str, binary: StrPath | Sequence[StrPath], *, sdk_root: StrPath | None = None
) -> list[HtpProfileArtifacts]:
    """Estimate each DLC with Hextimate, on this machine. The SDK truncates its QHAS JSON."""
    target = _target(soc)
    require_hextimate(target.soc)
    binaries = _binaries(binary)
    if contexts := [path for path in binaries if _prepare_mode(path) == "offline"]:
        raise InputError(
            f"Hextimate estimates while it compiles, and {contexts[0]} is compiled. Give the .dlc."
        )
    tools, to = profiler(sdk_root), Path(artifact_dir)
    with TemporaryDirectory() as scratch:
        works = [Path(scratch, str(number)) for number in range(len(binaries))]
        for path, work in zip(binaries, works, strict=True):
            tools.estimate(path, target, work)
        return _results(binaries, "hextimate", map(tools.publish, works, _folders(to, binaries, "hextimate")))


def view_reports(results: Iterable[HtpProfileArtifacts]) -> None:
    """Open the reports in qairt-visualizer if it is installed, and else print their paths."""
    try:
        import qairt_visualizer
    except ImportError:
        for result in results:
            print(f"{result.binary_path}:", result.qhas_html, *result.visualizer_reports(), sep="\n  ")
        return
    for result in results:
        # It can draw a DLC's graph, but not a context's.
        model = [str(result.binary_path)] if result.prepare_mode == "online" else []
        qairt_visualizer.view(*model, reports=result.visualizer_reports())


def _target(name: str) -> Target:
    soc = find_soc(name)
    return Target(soc, soc.vtcm_mb)


def _binaries(binary: StrPath | Sequence[StrPath]) -> list[Path]:
    paths = [Path(binary)] if isinstance(binary, str | PathLike) else [Path(each) for each in binary]
    for path in paths:
        _prepare_mode(path)
    return paths


def _prepare_mode(binary: Path) -> Prepare:
    if mode := _PREPARE_MODES.get(binary.suffix.lower()):
        return mode
    raise InputError(
        f"{binary} is neither a context (.bin, offline prepare) nor a DLC (.dlc, online prepare)."
    )


def _folders(parent: Path, binaries: Sequence[Path], mode: Mode) -> list[Path]:
    """One for each binary."""
    stems = [f"{path.stem}_{n}" if len(binaries) > 1 else path.stem for n, path in enumerate(binaries)]
    return [parent / f"{stem}_{mode}" for stem in stems]


def _results(
    binaries: Sequence[Path],
    mode: Mode,
    published: Iterable[tuple[Path, Path | None, Path, Path | None, Path | None]],
) -> list[HtpProfileArtifacts]:
    results = [
        HtpProfileArtifacts(binary, mode, _prepare_mode(binary), *reports)
        for binary, reports in zip(binaries, published, strict=True)
    ]
    for binary in (result.binary_path for result in results if not result.qhas_json):
        message = (
            f"The QHAS JSON of {binary} is truncated, so qhas_json is None. The other reports are whole."
        )
        warnings.warn(message, stacklevel=3)
    return results
