"""doit's own commands, from the dodo.py that the repository ships."""

import re
import shutil
import sys
import tarfile

import numpy as np
import pytest

from tests.support.project import ROOT, Project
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
    assert not {"context", "manifest.json", "report.html"} & {path.name for path in built.build.iterdir()}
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
    assert "net:profile:SA8255: its gate fails" in built.doit("info", "net").out
    outcome = built.spec(targets=["SM0000"]).doit()
    assert (outcome.code, "unknown SoC" in outcome.err) == (2, True)


def test_its_own_tasks_keep_their_state_in_a_dep_file(built):
    with (built / "dodo.py").open("a") as dodo:
        dodo.write(
            "DOIT_CONFIG['dep_file'] = 'own.db'\n"
            "def task_ship():\n    return {'actions': ['echo >> shipped'], 'file_dep': ['net.yaml']}\n"
        )
    for arguments in (["ship"], ["ship"], ["forget", "ship"], ["ship"]):
        built.doit(*arguments).ok()
    assert (built / "shipped").read_text() == "\n" * 2


def test_clean_takes_every_variant_of_a_matrix_and_can_forget(built):
    built.spec(**TWO_TARGETS, matrix={"vtcm_mb": [4, 8]}).run("--stage", "model").ok()
    built.doit("clean", "--forget", "net").ok()
    assert not list((built / "build").iterdir())
    assert built.status().tasks["model"]["status"] == "stale"


@pytest.mark.parametrize("command", [["htpflow", "run", "net.yaml"], ["doit"]])
def test_what_escapes_a_build_is_an_error_and_never_exit_0(built, command):
    (built / "broken.py").write_text(
        "import runpy, sys\nfrom htpflow.runs.run import Run\nRun.build = lambda *_: 1 / 0\n"
        "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    )
    (built.build / "bundle/bundle.dlc").unlink()
    outcome = built.htpflow(*command, module="broken")
    assert (outcome.code, outcome.err) == (3, "error: unexpected ZeroDivisionError: division by zero\n")


def test_doits_process_pool_is_refused(built):
    outcome = built.doit("-P", "process")
    assert (outcome.code, "leave out `-P process`" in outcome.err) == (2, True)


def test_an_argument_that_is_spelt_like_a_command_is_not_taken_for_one(built):
    outcome = built.doit("-a", "--output-file", "list", "net:model")
    assert (ran(outcome), "key figure" in outcome.out) == ({"net:model"}, True)


def test_the_manuals_example_gives_the_new_app_in_one_run(built):
    dodo, spec = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/doit.md").read_text(), re.DOTALL)
    (built / "dodo.py").write_text(dodo.replace("python ", f"{sys.executable} "))
    (built / "net.yaml").write_text(spec)
    (built / "export.py").write_text(
        "import sys, numpy, onnx\nfrom tests.support.small import small_model\n"
        "onnx.save(small_model(numpy.load(sys.argv[1])['gain']), sys.argv[2])"
    )
    (built / "model.onnx").unlink()
    shutil.rmtree(built / "build")

    def packed(gain, *arguments):
        np.savez(built / "checkpoint.npz", gain=gain)
        built.doit(*arguments).ok()
        with tarfile.open(built / "app.tar") as app:
            return app.extractfile("bundle.dlc").read()

    old, new = packed(1.0, "app"), packed(2.0)
    assert old != new == (built.build / "bundle/bundle.dlc").read_bytes()
    again = built.doit().ok()
    assert not ran(again) and {"-- export", "-- app"} <= set(again.out.splitlines())


def test_a_dodo_in_another_folder_builds_there_with_the_settings_of_this_one(built):
    (built / "elsewhere").mkdir()
    (built / "dodo.py").rename(built / "elsewhere/tasks.py")
    (built / "elsewhere/doit.cfg").write_text("[GLOBAL]\ndep_file = own.json\nbackend = json\n")
    shutil.rmtree(built / "build")
    Project(built / "elsewhere").doit("-f", "tasks.py", "--dir", "..", "net:model").ok()
    assert (built.build / "model/model.onnx").exists() and (built / "own.json").exists()


@pytest.mark.parametrize(
    ("command", "module"),
    [("htpflow", "argparse"), ("htpflow", "htpflow.engine.store"), ("doit", "htpflow.engine.store")],
)
def test_ctrl_c_while_modules_load_gives_no_traceback(built, command, module):
    (built / "interrupted.py").write_text(
        "import os, runpy, signal, sys\n"
        f"sys.addaudithook(lambda event, args: event == 'import' and args[0] == {module!r} "
        "and os.kill(os.getpid(), signal.SIGINT))\n"
        "runpy.run_module(sys.argv.pop(1), run_name='__main__')"
    )
    arguments = ["run", "net.yaml"] if command == "htpflow" else []
    assert built.htpflow(command, *arguments, module="interrupted").code == 130
