import json

import jsonschema
import numpy as np
import pytest

from htpflow.cli import main
from tests.support.project import ROOT
from tests.support.small import TWO_TARGETS, samples

SCHEMA = json.loads((ROOT / "schemas/lock.schema.json").read_text())


@pytest.fixture
def namesakes(built, tmp_path):
    """Calibration and verification data of one name in two absolute folders, and a third beside the spec."""
    files = [tmp_path / folder / "calib.npz" for folder in "ab"]
    for file, data in zip(files, (samples(), samples(seed=2)), strict=True):
        file.parent.mkdir()
        np.savez(file, x=data)
    built.spec(**TWO_TARGETS, encodings={"calibration": str(files[0])}, verify={"inputs": str(files[1])})
    built.htpflow("lock", "net.yaml").ok()
    return files


def test_inputs_that_share_a_base_name_stay_apart_and_older_locks_that_merged_them_hold(built, namesakes):
    names = [".../a/calib.npz", ".../b/calib.npz", "model.onnx"]
    lock = json.loads((built / "net.lock").read_text())
    inputs = lock["pipelines"]["net"]["inputs"]
    assert [each["path"] for each in built.json("manifest.json")["inputs"]] == list(inputs) == names
    built.run("--locked", "--stage", "calibrate").ok()

    np.savez(namesakes[0], x=samples(4))
    assert "input .../a/calib.npz changed" in built.run("--locked", "--stage", "calibrate").err
    np.savez(namesakes[0], x=samples())

    np.savez(built / "calib.npz", x=samples(1))
    lock["pipelines"]["net"]["inputs"] = {"calib.npz": inputs[names[1]], "model.onnx": inputs["model.onnx"]}
    (built / "net.lock").write_text(json.dumps(lock))
    built.run("--locked").ok()
    built.run("--locked", "--stage", "calibrate").ok()


def test_drift_names_the_specs_edit_first_and_a_changed_gate_is_drift(built):
    gates = {"min_sqnr_db": 20, "allow_float": ["conv1", "conv2"]}
    built.spec(**TWO_TARGETS, gates=gates).htpflow("lock", "net.yaml").ok()
    jsonschema.validate(lock := json.loads((built / "net.lock").read_text()), SCHEMA)
    respelt = {"allow_float": ["conv2", "conv1"], "min_sqnr_db": 20.0}
    built.spec(**TWO_TARGETS, gates=respelt, model={"path": "model.onnx"}, remote="team").run("--locked").ok()

    loosened = built.spec(**TWO_TARGETS, gates=gates | {"min_sqnr_db": 5}).run("--locked")
    assert (loosened.code, loosened.tasks) == (1, {})
    assert "net.lock: the spec changed: gates.min_sqnr_db 20 -> 5. If" in loosened.err

    built.spec(**TWO_TARGETS, gates=gates, bundle=False, model={"path": "model.onnx"})
    assert (
        "net.lock: the spec changed: bundle (not set) -> false; artifact bundle/" in built.run("--locked").err
    )

    del lock["pipelines"]["net"]["spec"], lock["pipelines"]["net"]["gates"]
    (built / "net.lock").write_text(json.dumps(lock))
    built.spec(**TWO_TARGETS, gates=gates).run("--locked").ok()


DEEP = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    "content",
    [
        DEEP,
        "<<<<<<< HEAD\n{",
        "null",
        '{"schema": 2}',
        '{"schema": 1, "route": "static", "total": 7, "deliverables": [{"path": [], "sha256": 1}], '
        '"pipelines": {"net": {"tools": {"onnx": [[]]}, "inputs": {}, "hub": {}, "artifacts": {}}}}',
        f'{{"schema": 1, "route": "static", "total": {DEEP}}}',
    ],
    ids=["deep", "conflict", "null", "newer", "misshapen", "deep field"],
)
def test_a_damaged_lock_manifest_or_baseline_exits_2_with_one_message(built, monkeypatch, capsys, content):
    monkeypatch.chdir(built.folder)
    for file, command in {
        "net.lock": ["run", "net.yaml", "--locked"],
        "build/net/manifest.json": ["check", "build/net"],
        "baseline.json": ["diff", "baseline.json", "build/net"],
    }.items():
        (built / file).write_text(content)
        assert main(command) == 2
        (message,) = capsys.readouterr().err.splitlines()
        assert message.startswith(f"error: {file}")


def test_a_damaged_baseline_fails_its_profile_with_one_message(built):
    (built / "baseline.json").write_text(f'{{"route": "hextimate", "total": {DEEP}}}')
    built.spec(**TWO_TARGETS | {"profile": TWO_TARGETS["profile"] | {"baseline": "baseline.json"}})
    outcome = built.run("--summary", "summary.md")
    assert (outcome.code, outcome.err.count("error: "), "baseline.json: " in outcome.err) == (2, 1, True)
