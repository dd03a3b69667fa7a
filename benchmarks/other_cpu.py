"""How far ResNet-50's calibration moves on another CPU, and whether pinned ranges then give the same bytes.

The other CPU is QEMU's Nehalem, which has neither AVX nor FMA, so ONNX Runtime and numpy pick other kernels.
Needs `qemu-x86_64` on PATH, and takes a few minutes.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import resnet
from measuring import HTPFLOW, run

QEMU = ["qemu-x86_64", "-cpu", "Nehalem"]
# Workers start with sys.executable, so they must be told of the emulator too.
MAIN = "import sys; sys.executable = sys.argv.pop(1); from htpflow.cli import main; sys.exit(main())"
ARTIFACTS = ("calibrate/ranges.json", "encodings/quantization_overrides.json", "convert/model_encoded.onnx")


def build(folder, command):
    resnet.start_afresh(folder)
    run(folder, *command, "run", "net.yaml", "--stage", "convert")
    paths = (folder / "build/net" / name for name in ARTIFACTS)
    return {path.name: path.read_bytes() for path in paths if path.exists()}


def main(folder):
    python = folder / "python"
    python.write_text(f'#!/bin/sh\nexec {" ".join(QEMU)} "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    emulated = [python, "-c", MAIN, python]
    resnet.prepare(folder)
    resnet.write_spec(folder, calibration={"path": "calibration.npz", "limit": 2})
    here, there = build(folder, HTPFLOW), build(folder, emulated)
    ours, theirs = (
        np.float32(
            [[each["min"], each["max"]] for each in json.loads(built["ranges.json"])["tensors"].values()]
        )
        for built in (here, there)
    )
    moved = np.abs(ours - theirs).max(axis=1) / np.ptp(ours, axis=1)
    print(
        f"{np.count_nonzero(moved)} of {len(moved)} ranges moved, by at most {moved.max():.1e} of their width"
    )
    print("Calibrated:", _same(here, there))
    (folder / "ranges.json").write_bytes(here["ranges.json"])
    resnet.write_spec(folder, ranges="ranges.json")
    print("Pinned:", _same(build(folder, HTPFLOW), build(folder, emulated)))


def _same(here, there):
    return ", ".join(f"{name} {'is the same' if here[name] == there[name] else 'differs'}" for name in here)


with tempfile.TemporaryDirectory(prefix="htpflow-benchmark-") as scratch:
    main(Path(scratch))
