"""A few graphs of the differential test. benchmarks/differential.py builds thousands."""

import json
import subprocess
import sys

import pytest

from benchmarks.generator import GENERATORS, NO_GENERATOR, make_case
from htpflow.operators.table import OPS
from tests.support.project import ROOT


def differential(folder, *arguments):
    command = [sys.executable, ROOT / "benchmarks/differential.py", "--work", folder, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (folder / "results.jsonl").exists(), done.stderr
    return done, [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def test_every_operator_that_htp_can_run_has_a_generator_or_a_reason():
    runnable = {name for name, row in OPS.items() if row.kernel != "none" or row.decomposition}
    assert runnable - GENERATORS.keys() == NO_GENERATOR.keys()
    assert GENERATORS.keys() <= runnable


def test_each_generator_makes_a_valid_graph_with_its_operator():
    for seed, op in enumerate(GENERATORS):
        assert op in [node.op_type for node in make_case(seed, op, most_nodes=1).model.graph.node]


def test_a_seed_always_gives_the_same_case():
    first, again = make_case(7), make_case(7)
    assert (first.model, first.spec) == (again.model, again.spec)


@pytest.mark.slow
def test_generated_graphs_are_right_on_samples_that_no_gate_saw(tmp_path):
    done, results = differential(tmp_path, "--start", "3", "--count", "4")
    assert [each["outcome"] for each in results] == ["right"] * 4, done.stdout
    assert done.returncode == 0


@pytest.mark.slow
def test_its_own_measure_sees_a_real_fault(tmp_path):
    _, [result] = differential(
        tmp_path, "--first", "GatherElements", "--without", "negative_indices", "--seeds", "42"
    )
    assert result["outcome"] in ("WRONG", "caught")
