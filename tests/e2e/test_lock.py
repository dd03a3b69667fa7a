import json

import numpy as np
import pytest

from tests.support.small import TWO_TARGETS, samples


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

    (built / "calib.npz").unlink()
    lock["pipelines"]["net"]["inputs"] = {"calib.npz": inputs[names[1]], "model.onnx": inputs["model.onnx"]}
    (built / "net.lock").write_text(json.dumps(lock))
    built.run("--locked").ok()
