"""Models from scripts and from the hub, and inputs that cannot be used."""

from types import SimpleNamespace

import numpy as np
import pytest

from htpflow.engine.action import File
from htpflow.engine.session import Session
from htpflow.engine.store import Store
from htpflow.errors import InputError
from htpflow.spec.load import load_specs
from htpflow.stages.inputs import model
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


@pytest.mark.slow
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


def test_a_script_in_a_folder_imports_its_neighbour(net):
    (net / "tools").mkdir()
    (net / "tools/helper.py").write_text("raise SystemExit('imported')")
    (net / "tools/make.py").write_text("import helper")
    outcome = net.spec(model={"script": "tools/make.py", "inputs": ["tools/helper.py"]}).run()
    assert "make.py failed: imported." in outcome.err


def test_a_script_is_keyed_on_the_source_of_an_editable_package(net, monkeypatch):
    (net / "src/my_nets").mkdir(parents=True)
    (net / "src/my_nets/__init__.py").touch()
    monkeypatch.syspath_prepend(net / "src")
    (net / "make.py").write_text("import numpy\nfrom my_nets.head import WIDTH")
    [pipeline] = load_specs([net.spec(model={"script": "make.py"}) / "net.yaml"])

    def action(width):
        (net / "src/my_nets/head.py").write_text(f"WIDTH = {width}")
        return model.script_action(Session([], Store(net / "store"), net / "build").job(), pipeline)

    assert action(8).key == action(8).key != action(16).key
    assert list(action(8).tools) == ["numpy", "my_nets/*.py"]


def test_two_hub_files_of_one_name_do_not_replace_each_other(net, monkeypatch):
    monkeypatch.setattr(model, "hub_file", lambda _, file: File(file.repo, 1))
    inputs = [{"hub": repo, "revision": "main", "file": "config.json"} for repo in ("a/one", "a/two")]
    [pipeline] = load_specs([net.spec(model={"script": "make.py", "inputs": inputs}) / "net.yaml"])
    with pytest.raises(InputError, match=r"two inputs would be called config\.json"):
        model.script_action(SimpleNamespace(source=lambda _: File("script", 1)), pipeline)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("open('calib.npz')", "holds only what model.inputs lists"),
        ("import helper", "list your own module under model.inputs"),
        ("pass", "did not write model.onnx"),
    ],
)
def test_a_failing_script_gets_one_message(net, text, words):
    (net / "make.py").write_text(text)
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
