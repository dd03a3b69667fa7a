import json

import pytest
import yaml

from tests.support.accuracy import CULPRIT, outlier_project

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("debug")]


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return outlier_project(tmp_path_factory.mktemp("debug"))


def test_debug_names_the_culprit_of_a_passing_spec_and_compiles_nothing(net):
    first = net.spec(gates={"min_sqnr_db": 1}).htpflow("debug", "net.yaml").ok()
    assert CULPRIT in first.out.splitlines()[3]
    assert yaml.safe_load(first.out[first.out.index("encodings:\n") :]) == {
        "encodings": {"overrides": {CULPRIT: {"bits": 16}}}
    }
    assert "context" not in first.err
    assert not (net / "build").exists()


def test_a_diagnosis_is_kept_whatever_the_gates_say(net):
    net.spec().htpflow("debug", "net.yaml").ok()
    again = net.spec(gates={"min_sqnr_db": 25, "kernels": {"missing": "Conv"}}).htpflow(
        "debug", "net.yaml", "--json"
    )
    [diagnosis] = json.loads(again.ok().out)["diagnoses"]
    assert again.err == ""
    assert diagnosis["tensors"][0]["name"] == CULPRIT
    assert diagnosis["sqnr_db"] < 25 < diagnosis["overrides_sqnr_db"]


def test_a_gate_that_fails_before_there_are_encodings_is_shown(net):
    encodings = {"calibration": "calib.npz", "overrides": {"w3": {"bits": 16}}}
    outcome = net.spec(encodings=encodings, targets=["SM8450"]).htpflow("debug", "net.yaml")
    assert (outcome.code, outcome.out) == (1, "")
    assert "FAIL [target-support]" in outcome.err
