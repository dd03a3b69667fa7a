"""After anything, a run gives what a clean build gives. benchmarks/faults.py tries many more seeds."""

import pytest

from tests.support.faults import assert_equal, complete
from tests.support.mishaps import CleanBuilds, Mishaps, State
from tests.support.small import TWO_TARGETS


def test_random_edits_reverts_deletions_corruptions_and_kills(built, clean, tmp_path):
    builds = CleanBuilds(tmp_path / "clean")
    builds[State()] = clean
    machine = Mishaps(built, builds, seed=1)
    for _ in range(3):
        machine.round()
    assert set(machine.counts) >= {"edit", "revert", "delete", "corrupt", "litter", "kill"}


def test_the_same_between_tasks_of_ones_own_with_a_shared_cache_that_loses_objects(built, clean, tmp_path):
    machine = Mishaps(built, {State(): clean}, seed=1, own_tasks=True, shared=tmp_path / "shared")
    machine.round(0)
    for _ in range(3):
        machine.lose()
    machine.corrupt()
    machine.round(0)
    assert machine.counts["lose"]


def test_the_comparison_notices_one_changed_byte(built, clean):
    path = built.build / "bundle/bundle.dlc"
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(AssertionError, match=r"bundle\.dlc"):
        assert_equal(built, clean)


def test_what_a_kill_leaves_while_the_folder_is_settled_is_cleared(built, clean):
    for name in (".partial", ".lock", ".report.123"):
        (built.build / name).touch()
    (built.build / "context/SM8450").mkdir()
    complete(built).ok()
    assert_equal(built, clean)


def test_a_report_that_a_kill_left_outdated_or_that_was_damaged_is_written_again(built, clean):
    report = built.build / "report.html"
    complete(built.spec(**TWO_TARGETS, gates={"max_usec": 1e6})).ok()
    outdated = report.read_bytes()
    complete(built.spec(**TWO_TARGETS)).ok()
    for content in (outdated, report.read_bytes()[:100]):
        report.write_bytes(content)
        complete(built).ok()
        assert_equal(built, clean)
