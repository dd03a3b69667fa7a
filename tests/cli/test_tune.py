import json

import pytest
import yaml

from tests.support.accuracy import CULPRIT, outlier_project

OWN = {"w1": {"bits": 8}}


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return outlier_project(tmp_path_factory.mktemp("tune"))


def tuning(outcome):
    [only] = json.loads(outcome.out)["tunings"]
    return only


def test_the_printed_yaml_passes_the_gate_and_is_already_built(net):
    gates = {"min_sqnr_db": 25}
    net.spec(encodings={"calibration": "calib.npz", "overrides": OWN}, gates=gates)
    spec = (net / "net.yaml").read_bytes()
    printed = yaml.safe_load(net.htpflow("tune", "net.yaml").ok().out)["encodings"]
    assert printed == {"overrides": {**OWN, CULPRIT: {"bits": 16}}}
    assert (net / "net.yaml").read_bytes() == spec
    assert not (net / "build").exists()

    net.spec(encodings={"calibration": "calib.npz", **printed}, gates=gates)
    assert net.run().ok().ran == set()
    assert "Nothing to tune" in net.htpflow("tune", "net.yaml").ok().out


def test_a_bound_that_needs_16_bit_weights_is_reached_only_where_targets_have_them(net):
    gates = {"min_sqnr_db": 50}
    new = tuning(net.spec(gates=gates).htpflow("tune", "net.yaml", "--json").ok())
    assert (new["reached"], new["measured_on"]) == (True, "emulator")
    assert new["overrides"]["w3"] == {"bits": 16}

    outcome = net.spec(gates=gates, targets=["SM8650", "SM8450"]).htpflow("tune", "net.yaml", "--json")
    old = tuning(outcome)
    assert (outcome.code, old["reached"]) == (1, False)
    assert set(old["overrides"]) == {"x", "first", CULPRIT, "y"}
    assert old["before_sqnr_db"] + 10 < old["sqnr_db"] < 50
    assert f"best within reach is {old['sqnr_db']:.1f} dB" in old["message"]
    assert "drop the targets before v73" in old["message"]
