"""doit's own commands, from the dodo.py that the repository ships."""

import pytest

from tests.support.small import TWO_TARGETS


def ran(outcome):
    return {line.split()[1] for line in outcome.ok().out.splitlines() if line.startswith("ran ")}


def listed(project):
    return {line.split()[1]: line[0] for line in project.doit("list", "-s").ok().out.splitlines()}


def test_every_prefix_is_a_task_and_all_are_up_to_date(built):
    tasks = listed(built)
    assert {"net", "net:context", "net:context:SM8650", "net:bundle"} <= set(tasks)
    assert set(tasks.values()) == {"U"}


def test_list_and_info_tell_the_truth_behind_a_stale_task(built):
    built.spec(**TWO_TARGETS, encodings={"calibration": "calib.npz", "overrides": {"hidden": {"bits": 16}}})
    assert {name for name, status in listed(built).items() if status == "U"} == {"net:model", "net:calibrate"}
    assert "hidden bits 8 -> 16" in built.doit("info", "net:bundle").out
    assert ran(built.doit("-n", "2", "net:convert")) == {"net:encodings", "net:convert"}
    assert not (built.build / "bundle").exists()


def test_forget_runs_one_task_again(built):
    built.doit("forget", "net:context:SM8650").ok()
    assert ran(built.doit()) == {"net:context:SM8650"}
    assert (built.build / "manifest.json").exists()


def test_always_runs_the_tools_despite_the_store(built):
    assert ran(built.doit("-a", "net:calibrate")) == {"net:model", "net:calibrate"}
    assert (built.build / "manifest.json").exists()


def test_clean_removes_a_folder_and_the_store_brings_it_back(built):
    built.doit("clean", "--dry-run", "net:context").ok()
    assert (built.build / "context").exists()
    built.doit("clean", "net:context").ok()
    assert not {"context", "manifest.json"} & {path.name for path in built.build.iterdir()}
    assert not ran(built.doit())
    assert (built.build / "context/SM8650/context.bin").exists()


@pytest.mark.parametrize(
    "arguments", [["net:contxt"], ["net:x*"], ["nope*"], ["net:a=b"], ["info", "net:nope"]]
)
def test_a_name_that_matches_no_task_is_an_error(built, arguments):
    outcome = built.doit(*arguments)
    assert (outcome.code, "no task matches" in outcome.err) == (2, True)


def test_a_failed_gate_and_a_bad_spec_fail_doit(built):
    outcome = built.spec(**TWO_TARGETS, gates={"max_usec": 0.001}).doit()
    assert (outcome.code, "FAIL [latency]" in outcome.out) == (1, True)
    outcome = built.spec(targets=["SM0000"]).doit()
    assert (outcome.code, "unknown SoC" in outcome.err) == (2, True)


def test_a_dodo_may_have_tasks_of_its_own(built):
    with (built / "dodo.py").open("a") as dodo:
        dodo.write(
            "\ndef task_ship():\n    return {'actions': ['touch shipped'], 'task_dep': ['net:bundle']}\n"
        )
    built.doit("ship").ok()
    assert (built / "shipped").exists()
