"""`htpflow.build` and `htpflow.load`, as a user's own tests would call them."""

import re
import shutil
import signal

import numpy as np
import pytest

import htpflow
from htpflow.engine import code, identity
from tests.support.project import ROOT
from tests.support.small import TWO_TARGETS


@pytest.fixture
def here(built, monkeypatch):
    monkeypatch.chdir(built.folder)
    monkeypatch.delenv("HTPFLOW_CACHE", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    return built


def assert_gives_what_verify_got(model, project):
    [shape] = model.inputs.values()
    with (
        np.load(project / "calib.npz") as data,
        np.load(project.build / f"verify/{model.soc}/outputs.npz") as verified,
    ):
        assert np.array_equal(model({"x": data["x"][0].reshape(shape)})["y"], verified["y"][0])


def test_the_manuals_example_runs_and_leaves_ctrl_c_alone(here, capsys):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    handler, names = signal.getsignal(signal.SIGINT), {}
    exec(example, names)
    assert set(names["built"].statuses.values()) == {"fresh"}
    assert not names["model"].unshared_twin
    assert_gives_what_verify_got(names["model"], here)
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_failed_gate_and_a_bad_spec_raise(here, capsys):
    here.spec(**TWO_TARGETS, gates={"max_context_mb": 0.001})
    with pytest.raises(htpflow.GateError, match=r"\[context-size\] net:context:SM\d+: "):
        htpflow.build("net.yaml", quiet=True)
    assert capsys.readouterr().out == ""
    with pytest.raises(htpflow.InputError, match=r"absent\.yaml"):
        htpflow.build("absent.yaml")


def test_each_build_sees_what_was_installed_since_the_last(here, tmp_path, monkeypatch):
    identity.installed()
    (tmp_path / "site/late-1.2.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    htpflow.build("net.yaml", quiet=True)
    assert identity.versions("late") == {"late": "1.2"}
    identity.installed.cache_clear()

    monkeypatch.setitem(code.package_files(), "htpflow/errors.py", "as it was before an upgrade")
    with pytest.raises(htpflow.InputError, match="Restart"):
        htpflow.build("net.yaml")


@pytest.mark.parametrize("text", ["[]", '{"schema": 1, "package": 3}', '{"schema": 1, "package": {"a": 1}}'])
def test_a_damaged_manifest_is_named(tmp_path, text):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(htpflow.InputError, match=r"manifest\.json is damaged"):
        htpflow.load(tmp_path)


def test_a_package_with_shared_weights_runs_its_twin_and_says_so(here, caplog, tmp_path, monkeypatch):
    here.htpflow("package", "net.yaml").ok()
    model = htpflow.load("dist/net")
    assert model.unshared_twin
    assert "runs the unshared twin" in caplog.text
    assert_gives_what_verify_got(model, here)

    shutil.copytree("dist/net", tmp_path / "elsewhere")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(htpflow.InputError, match="package --soc"):
        htpflow.load("elsewhere")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (np.zeros(3), "with a dict"),
        ({}, "No value was given for the input x"),
        ({"X": 0}, "Did you mean 'x'"),
        ({"x": np.zeros(3)}, r"x has shape \[3\], but the model was built for"),
    ],
)
def test_wrong_inputs_are_named(_built_once, inputs, message):
    with pytest.raises(htpflow.InputError, match=message):
        htpflow.load(_built_once.build)(inputs)


@pytest.mark.parametrize(
    ("folder", "options", "message"),
    [
        ("..", {}, "holds no model"),
        (".", {"soc": "SM8750"}, "not verified"),
        (".", {"graph": "decode"}, "no name"),
    ],
)
def test_what_cannot_be_loaded_is_named(_built_once, folder, options, message):
    with pytest.raises(htpflow.InputError, match=message):
        htpflow.load(_built_once.build / folder, **options)
