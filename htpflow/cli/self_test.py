"""`doctor --self-test`: a tiny model through every route that this machine's SDK and devices allow."""

import argparse
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

from htpflow.cli.repro import run_uncached
from htpflow.devices.address import known_servers
from htpflow.errors import InputError
from htpflow.spec.pipeline import Devices
from htpflow.text import printable
from htpflow.toolchains.sdk.installation import Feature, Installation, find_sdk


class Route(NamedTuple):
    """A spec's sections, or why this machine cannot try them."""

    name: str
    sections: dict[str, Any]
    obstacle: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("with --self-test")
    group.add_argument("--sdk", metavar="ROOT", help="default: $QAIRT_SDK_ROOT, then $QNN_SDK_ROOT")
    group.add_argument("--sdk-python", metavar="PYTHON", help="the interpreter for the SDK's Python tools")
    group.add_argument(
        "--server", action="append", default=[], metavar="HOST[:PORT]", help="an adb server; may be repeated"
    )
    group.add_argument(
        "--device-folder", default=Devices.folder, metavar="FOLDER", help="default: %(default)s"
    )


def self_test(args: argparse.Namespace) -> int:
    """Each route is a spec, built by `htpflow run` with no cache. What failed is kept to look into."""
    routes = list(_routes(args))
    folder, status = Path(mkdtemp(prefix="htpflow-self-test-")), 0
    _write_model(folder)
    for number, route in enumerate(routes):
        code, reason = (
            (0, route.obstacle) if route.obstacle else _build(folder / f"route{number}.yaml", route)
        )
        verdict = "skip" if route.obstacle else "FAIL" if code else "pass"
        print(printable(f"{verdict}  {route.name}" + (f": {reason}" if reason else "")), flush=True)
        status = max(status, code)
    if status:
        print(f"The specs and logs are in {folder}.")
    else:
        shutil.rmtree(folder)
    return status


def _routes(args: argparse.Namespace) -> Iterator[Route]:
    from htpflow.toolchains.embedded import compiler_problem

    yield Route("embedded: compile and emulate", {}, compiler_problem())
    try:
        sdk = find_sdk(args.sdk, args.sdk_python)
    except InputError as error:
        if args.sdk or args.sdk_python:
            raise
        yield Route("SDK and devices", {}, str(error))
        return
    base = {"toolchain": "sdk", "sdk": {key: value for key, value in sdk.location.items() if value}}
    yield Route(f"SDK {sdk.version}: compile and emulate", base)
    yield Route("SDK: FCB", {**base, "targets": ["SM8650", "SM8550"]}, _too_old(sdk, "An FCB"))
    hextimate = {"profile": {"route": "hextimate", "soc": "SA8255"}}
    yield Route("SDK: Hextimate", base | hextimate, _too_old(sdk, "Hextimate"))
    yield from _device_routes(sdk, base | {"devices": {"folder": args.device_folder}}, args.server)


def _device_routes(sdk: Installation, base: dict[str, Any], servers: Sequence[str]) -> Iterator[Route]:
    from htpflow.devices.discovery import survey

    seen = survey(known_servers(servers))
    usable = [(str(each.device), each.soc.name) for each in seen.attached if each.soc]
    if not usable:
        yield Route("devices", {}, f"none has an HTP. {seen.summary()}")
    for device, soc in usable:
        on, label = {**base, "targets": [soc]}, f"{soc} at {device}"
        verify = {"verify": {"devices": [device]}}
        fcb = {
            "targets": [soc, "SM8550" if soc == "SM8650" else "SM8650"],
            "bundle": {"weight_sharing": False},
        }
        yield Route(f"{label}: verify a context", on | verify)
        yield Route(f"{label}: verify an FCB", on | verify | fcb, _too_old(sdk, "An FCB"))
        for prepare in ("offline", "online"):
            profile = {"route": "optrace", "prepare": prepare, "device": device, "runs": 3}
            yield Route(f"{label}: optrace, {prepare} prepare", on | {"profile": profile})


def _too_old(sdk: Installation, feature: Feature) -> str | None:
    try:
        sdk.require(feature)
    except InputError as error:
        return str(error)
    return None


def _write_model(folder: Path) -> None:
    import numpy as np
    import onnx

    random, shape = np.random.default_rng(0), (1, 32, 4, 4)
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : 21]> '
        f"self_test (float{list(shape)} x) => (float{list(shape)} y) {{ y = Conv(x, w, b) }}"
    )
    for name, size in (("w", (32, 32, 1, 1)), ("b", (32,))):
        values = random.uniform(-1, 1, size).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "calibration.npz", x=random.uniform(-1, 1, (4, *shape)).astype(np.float32))


def _build(spec: Path, route: Route) -> tuple[int, str | None]:
    common = {"model": "model.onnx", "encodings": {"calibration": "calibration.npz"}}
    spec.write_text(json.dumps({**common, "targets": ["SM8650"], "gates": {"max_lsb": 2}, **route.sections}))
    done = run_uncached(spec.parent, [spec.name, "--json"], {})
    if not done.returncode:
        return 0, None
    tasks = json.loads(done.stdout)["tasks"] if done.stdout else []
    faults = (
        f"{task['name']}: {task.get('error', 'its gate failed')}"
        for task in tasks
        if task["status"] == "failed"
    )
    return max(done.returncode, 1), next(faults, done.stderr.strip())
