"""Models from scripts and from the hub, and inputs that cannot be used."""

import numpy as np
import pytest

from tests.support.small import samples, small_project

SCRIPT = """
import os, shutil, sys
assert sorted(os.listdir()) == ["make.py", "parts"], os.listdir()
shutil.copy("parts/source.bin", "model.onnx")
shutil.copy("parts/data.bin", sys.argv[1])
"""


@pytest.fixture
def net(tmp_path):
    return small_project(tmp_path)


def test_a_script_sees_only_its_inputs_and_both_are_hashed(net):
    (net / "parts").mkdir()
    (net / "model.onnx").rename(net / "parts/source.bin")
    (net / "calib.npz").rename(net / "parts/data.bin")
    (net / "make.py").write_text(SCRIPT)
    net.spec(model={"script": "make.py", "args": ["calib.npz"], "inputs": ["parts/*.bin"]})
    assert net.run("--stage", "calibrate").ok().ran == {"model", "calibrate"}
    (net / "make.py").write_text(SCRIPT + "# a comment\n")
    outcome = net.run("--stage", "calibrate").ok()
    assert (outcome.ran, outcome.tasks["model"]["why"]) == ({"model"}, "make.py")
    with (net / "parts/data.bin").open("wb") as stream:
        np.savez(stream, x=samples(seed=2))
    assert net.run("--stage", "calibrate").ok().ran == {"model", "calibrate"}


@pytest.mark.parametrize(
    ("script", "words"),
    [("open('calib.npz')", "holds only what model.inputs lists"), ("pass", "did not write model.onnx")],
)
def test_a_failing_script_gets_one_message(net, script, words):
    (net / "make.py").write_text(script)
    outcome = net.spec(model={"script": "make.py"}).run()
    assert (outcome.code, outcome.err.count("error:"), words in outcome.err) == (2, 1, True)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "is empty"),
        (lambda data: b"PK\x03\x04 a checkpoint", "is not an ONNX model"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_file_that_is_no_model_gets_one_message_and_exit_2(net, damage, words):
    (net / "model.onnx").write_bytes(damage((net / "model.onnx").read_bytes()))
    outcome = net.run()
    assert (outcome.code, outcome.err.count("error:"), words in outcome.err) == (2, 1, True)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"input": samples()}, "no array for the input 'x'"),
        ({"x": samples()[..., :4]}, "[1, 32, 8, 8]"),
        ({"x": samples().astype(np.complex64)}, "complex64"),
    ],
)
def test_calibration_data_that_does_not_fit_gets_one_message_and_exit_2(built, arrays, words):
    np.savez(built / "calib.npz", **arrays)
    outcome = built.run()
    assert (outcome.code, outcome.err.count("error:")) == (2, 1)
    assert words in outcome.err
    assert "calib.npz" in outcome.err


def test_a_stage_that_matches_nothing_is_an_error(net):
    outcome = net.run("--stage", "profil")
    assert (outcome.code, "Did you mean 'profile'?" in outcome.err) == (2, True)
