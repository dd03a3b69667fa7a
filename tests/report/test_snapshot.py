import json
import shutil

import jsonschema
import pytest

from htpflow.errors import InputError
from htpflow.report.snapshot import Snapshot
from tests.support.builds import write_build, write_gate
from tests.support.profiles import estimate, validate


def test_a_snapshot_holds_gates_in_stage_order_with_their_figures(tmp_path):
    gates = write_build(tmp_path / "net").gates
    assert list(gates) == ["model", "context:SM8550", "verify:SM8550", "profile:SA8255"]
    assert (gates["context:SM8550"].size_bytes, gates["verify:SM8550"].sqnr_db) == (2000, 30)
    assert gates["profile:SA8255"].profile.total.cycles == 10000


def test_it_survives_json(tmp_path):
    snapshot = write_build(tmp_path / "net")
    assert Snapshot.from_json(json.loads(json.dumps(snapshot.to_json()))) == snapshot


@pytest.mark.parametrize(
    "data", [None, {"gates": [{}]}, {"gates": [{"folder": 1, "report": {}, "profile": 0}]}]
)
def test_what_is_no_snapshot_is_refused(data):
    with pytest.raises(InputError, match="damaged"):
        Snapshot.from_json(data)


def test_a_missing_folder_is_an_empty_snapshot(tmp_path):
    assert Snapshot.read(tmp_path / "net") == Snapshot("net")


@pytest.mark.parametrize("content", ["{", "[]", '{"stage": "model"}'])
def test_a_damaged_gate_is_named(tmp_path, content):
    write_build(tmp_path)
    (tmp_path / "model" / "gate.json").write_text(content)
    with pytest.raises(InputError, match=r"model: its gate\.json"):
        Snapshot.read(tmp_path)


def test_what_a_partial_run_left_out_is_carried_while_the_spec_has_it(tmp_path):
    full = write_build(tmp_path / "net")
    shutil.rmtree(tmp_path / "net" / "context")
    partial = Snapshot.read(tmp_path / "net")
    kept = partial.carried_over(partial.carried_over(full))
    assert kept.gates["context:SM8550"].size_bytes == 2000
    assert kept.current() == partial.current()
    assert partial.carried_over(full, planned=["net:model"]) == partial.carried_over(None) == partial


def test_the_gate_schema_takes_a_gate_and_refuses_an_unknown_status(tmp_path):
    report = write_build(tmp_path / "net").gates["verify:SM8550"].report
    validate(report, "gate")
    with pytest.raises(jsonschema.ValidationError):
        validate({**report, "status": "fine"}, "gate")


def test_a_parts_profile_is_left_to_the_sum_once_there_is_one(tmp_path):
    def profiled():
        return [name for name, gate in Snapshot.read(tmp_path).gates.items() if gate.profile]

    write_gate(tmp_path, "profile:SA8255:part1", profile=estimate(conv=2000), part="part1")
    assert profiled() == ["profile:SA8255:part1"]
    write_gate(tmp_path, "profile:SA8255", profile=estimate(conv=2000))
    assert profiled() == ["profile:SA8255"]
