import subprocess
import sys

import numpy as np
import pytest

from htpflow.errors import InputError
from htpflow.package.wrappers import wrapper
from htpflow.stages.context import Context
from htpflow.toolchains.embedded.toolchain import EmbeddedToolchain
from tests.support.bench import bench_fixture, pipeline
from tests.support.project import ROOT
from tests.support.qdq_graphs import difference, one_conv

bench = bench_fixture()
SPEC = pipeline()
CONTEXT = Context(SPEC, target=SPEC.targets[0])
NAMES = ("a.é", "a/é", "out put:0")

RUN_WRAPPER = """
import htpflow, numpy as np, onnxruntime as ort
from htpflow.toolchains.embedded.provider import use_provider
options = ort.SessionOptions()
use_provider(options, {})
session = ort.InferenceSession("wrapper.onnx", options)
np.save("output.npy", session.run(["out put:0"], dict(np.load("inputs.npz")))[0])
"""


def emulate(bench, qdq, samples, io=None):
    context = bench.given(qdq).make(CONTEXT).files["context.bin"]
    inputs = {
        f"{number}/{index}.raw": bench.put(array.tobytes())
        for number, arrays in enumerate(samples)
        for index, array in enumerate(arrays)
    }
    record = EmbeddedToolchain().emulate(bench.job, context, inputs, io or qdq.facts["io"])
    return {name: np.fromfile(bench.store.path(file), np.uint8) for name, file in record.files.items()}


def operands():
    return np.random.default_rng(0).integers(80, 170, (2, 1, 8, 8, 32), np.uint8)


def test_each_sample_is_within_1_lsb_of_integer_arithmetic(bench):
    qdq = one_conv()
    samples = np.random.default_rng(0).integers(0, 256, (2, 1, 64, 64), np.uint8)
    outputs = emulate(bench, qdq, samples)
    for number, (x,) in enumerate(samples):
        sums = qdq.values["conv.w"][:, :, 0, 0] @ (x.astype(int) - 128) + qdq.values["conv.b"][:, None]
        expected = np.clip(np.round(sums * 0.01) + 128, 0, 255)
        assert np.abs(outputs[f"{number}/0.raw"] - expected.ravel()).max() <= 1


def test_inputs_are_bound_by_name_whatever_their_order(bench):
    qdq, (a, b) = difference(NAMES), operands()
    io = {**qdq.facts["io"], "inputs": qdq.facts["io"]["inputs"][::-1]}
    output = emulate(bench, qdq, [(b, a)], io)["0/0.raw"]
    assert np.abs(output - (a.astype(int) - b + 128).ravel()).max() <= 1


def test_an_input_of_the_wrong_size_is_refused(bench):
    with pytest.raises(InputError, match="Input x has 3 bytes, but the context takes 4,096"):
        emulate(bench, one_conv(), [(np.zeros(3, np.uint8),)])


@pytest.mark.parametrize("artifact", ["context.bin", "bundle.dlc"])
def test_onnx_runtime_runs_the_wrapper(bench, tmp_path, artifact):
    """From an FCB the emulator always picks the SM8350 context."""
    qdq, (a, b) = difference(NAMES), operands()
    made = bench.given(qdq).make(CONTEXT)
    if artifact == "bundle.dlc":
        targets = pipeline("SM8650", "SM8350").targets
        made = EmbeddedToolchain().bundle(bench.job, [bench.make(*CONTEXT.needs())], targets, False)
    (tmp_path / artifact).write_bytes(bench.store.path(made.files[artifact]).read_bytes())
    model = wrapper(qdq.facts["io"], "model", artifact, multi_soc=artifact == "bundle.dlc")
    (tmp_path / "wrapper.onnx").write_bytes(model)
    np.savez(tmp_path / "inputs.npz", **{NAMES[0]: a, NAMES[1]: b})
    subprocess.run(
        [sys.executable, "-c", RUN_WRAPPER], cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}, check=True
    )
    assert np.abs(np.load(tmp_path / "output.npy") - (a.astype(int) - b + 128)).max() <= 1
