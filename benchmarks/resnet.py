"""ResNet-50 W8A8 with 32 calibration images: a cold build, and the loop after one change."""

import json
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from measuring import ENVIRONMENT, HTPFLOW, ROOT, Row, medians, peak_mb, run, seconds

BY_HAND = [sys.executable, ROOT / "benchmarks/baselines/by_hand.py"]
FLOOR = [sys.executable, ROOT / "benchmarks/baselines/floor.py"]
BUILD = [*HTPFLOW, "run", "net.yaml"]
PROFILE = [*BUILD, "--stage", "profile"]
HEXTIMATE = {"route": "hextimate", "soc": "SA8255"}
# A new one for each round, so that no round finds its result in the store.
TENSORS = [f"layer{layer}.{block}.relu1.out" for layer in (1, 2, 3, 4) for block in (0, 1, 2)]


def prepare(folder):
    if not (folder / "model.onnx").exists():
        shutil.copy(hf_hub_download("microsoft/resnet-50", "model.safetensors"), folder)
        run(folder, sys.executable, ROOT / "pipelines/resnet50.py")
    start_afresh(folder)


def start_afresh(folder):
    for name in ("build", ".htpflow"):
        shutil.rmtree(folder / name, ignore_errors=True)


def write_spec(folder, profile=HEXTIMATE, **encodings):
    spec = {
        "model": "model.onnx",
        "encodings": {"calibration": "calibration.npz", **encodings},
        "targets": ["SM8550", "SM8650", "SM8750", "SM8850"],
        "profile": profile,
    }
    (folder / "net.yaml").write_text(json.dumps(spec))


def cold(folder, rounds):
    prepare(folder)
    write_spec(folder, profile="static")

    def htpflow(_):
        start_afresh(folder)
        return seconds(folder, *BUILD)

    took = medians(rounds, htpflow=htpflow, by_hand=lambda _: seconds(folder, *BY_HAND, "cold"))
    work = "Cold: four contexts, the FCB, one emulator run, all gates"
    yield Row(work, took["htpflow"], "by hand", took["by_hand"], 0.7)
    start_afresh(folder)
    ours, theirs = peak_mb(folder, *BUILD), peak_mb(folder, *BY_HAND, "cold")
    yield Row("Its peak memory in any one process", ours, "by hand", theirs, 1, "MB")


def loop(folder, rounds):
    prepare(folder)
    write_spec(folder)
    run(folder, *PROFILE)
    shutil.copy(folder / "build/net/convert/model_encoded.onnx", folder / "qdq.onnx")

    def floor(_):
        return seconds(folder, *FLOOR, "dlc", "qdq.onnx") + seconds(folder, *FLOOR, "estimate")

    def override(number):
        write_spec(folder, overrides={TENSORS[number]: {"bits": 16}})
        return seconds(folder, *PROFILE)

    def undo(_):
        write_spec(folder)
        return seconds(folder, *PROFILE)

    took = medians(
        rounds,
        floor=floor,
        override=override,
        undo=undo,
        by_hand=lambda number: seconds(folder, *BY_HAND, "profile", TENSORS[number]),
    )
    yield Row("One override, then `run --stage profile`", took["override"], "the floor", took["floor"], 1.2)
    yield Row("The same", took["override"], "by hand", took["by_hand"], 0.25)
    yield Row("Undoing that override", took["undo"], "the floor", took["floor"], 0.2)
    took = _watched(folder, rounds, floor)
    yield Row("One override under `watch`", took["override"], "the floor", took["floor"], 1.11)
    took = _edited(folder, rounds, floor)
    yield Row("One edited weight with pinned ranges", took["edit"], "the floor", took["floor"], 1.93)


def _watched(folder, rounds, floor):
    command = [*HTPFLOW, "watch", "net.yaml", "--stage", "profile"]
    with subprocess.Popen(
        command, cwd=folder, env=ENVIRONMENT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as watch:

        def override(number):
            write_spec(folder, overrides={TENSORS[-1 - number]: {"bits": 16}})
            started = time.perf_counter()
            lines = list(iter(watch.stdout.readline, "Watching for changes.\n"))
            assert any(line.startswith("ran") and ":profile:" in line for line in lines), lines
            return time.perf_counter() - started

        try:
            list(iter(watch.stdout.readline, "Watching for changes.\n"))
            override(rounds)  # The workers are warm from here on.
            return medians(rounds, floor=floor, override=override)
        finally:
            watch.send_signal(signal.SIGINT)


def _edited(folder, rounds, floor):
    write_spec(folder, ranges="ranges.json")
    run(folder, *HTPFLOW, "freeze", "net.yaml")
    run(folder, *PROFILE)
    original, model = (folder / "model.onnx").read_bytes(), onnx.load(folder / "model.onnx")
    weight = next(each for each in model.graph.initializer if each.name == "layer3.0.conv1.weight")

    def edit(_):
        weight.raw_data = (np.frombuffer(weight.raw_data, np.float32) * np.float32(1.01)).tobytes()
        onnx.save(model, folder / "model.onnx")
        return seconds(folder, *PROFILE)

    try:
        return medians(rounds, floor=floor, edit=edit)
    finally:
        (folder / "model.onnx").write_bytes(original)


def calibration(folder, _):
    prepare(folder)
    images = np.load(folder / "calibration.npz")["image"]
    # Shifted copies, since an image seen before would cost nothing.
    np.savez(folder / "many.npz", image=np.concatenate([np.roll(images, shift, -1) for shift in range(10)]))
    write_spec(folder)
    run(folder, *BUILD, "--stage", "model")
    for method in ("minmax", "percentile", "mse"):
        peaks = []
        for data in ("calibration.npz", "many.npz"):
            shutil.rmtree(folder / ".htpflow/v1/memos", ignore_errors=True)
            write_spec(folder, calibration=data, method=method)
            run(folder, *HTPFLOW, "status", "net.yaml")  # Reading the model again is no part of calibration.
            peaks.append(peak_mb(folder, *BUILD, "--stage", "calibrate"))
        yield Row(
            f"Peak memory to calibrate on 320 images, {method}", peaks[1], "32 images", peaks[0], 1.2, "MB"
        )
