import json
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from htpflow.runs.tuning import Tuning, shortened
from htpflow.spec.pipeline import Pipeline
from tests.support.accuracy import CULPRIT, outlier_project

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("tune")]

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


def test_a_bound_that_only_the_cpu_reaches_is_not_claimed(net):
    """With 16-bit weights the oracle has 60 dB, but the kernels' own rounding leaves less."""
    outcome = net.spec(gates={"min_sqnr_db": 55}).htpflow("tune", "net.yaml", "--json")
    best = tuning(outcome)
    assert (outcome.code, best["reached"], best["measured_on"]) == (1, False, "emulator")
    assert best["overrides"]["w2"] == {"bits": 16}
    assert best["before_sqnr_db"] + 10 < best["sqnr_db"] < 55
    assert f"best within reach is {best['sqnr_db']:.1f} dB on the emulator" in best["message"]


def test_an_old_target_rules_out_16_bit_weights(net):
    net.spec(gates={"min_sqnr_db": 55}, targets=["SM8650", "SM8450"], verify={"targets": ["SM8650"]})
    outcome = net.htpflow("tune", "net.yaml", "--json")
    best = tuning(outcome)
    assert (outcome.code, best["measured_on"]) == (1, "cpu")
    assert set(best["overrides"]) == {"x", "first", CULPRIT, "y"}
    assert "drop the targets before v73" in best["message"]


def test_a_set_that_overshoots_is_cut_to_the_head_that_was_proved():
    every = Tuning(Pipeline(Path("net.yaml")), 0, {f"t{n}": {"bits": 16} for n in range(20)}, 50)
    cut = shortened(
        every, lambda fewer: replace(every, overrides=fewer, sqnr_db=12 if "t6" in fewer else None)
    )
    assert (list(cut.overrides), cut.sqnr_db) == ([f"t{n}" for n in range(7)], 12)
