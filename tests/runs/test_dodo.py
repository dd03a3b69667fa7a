"""htpflow's tasks beside a dodo.py's own, with doit in this process.

The store already holds the build, and the tasks put back inputs that a test has taken away. So a stage that
reads its input too early fails, and no tool has to run.
"""

import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import onnx
import pytest
from doit import Globals, create_after
from doit.cmd_base import ModuleTaskLoader
from doit.doit_cmd import DoitMain

from htpflow import Pipelines
from tests.support.project import Outcome
from tests.support.small import TWO_TARGETS, samples, small_model

FCB = "build/net/bundle/bundle.dlc"


class Dodo:
    def __init__(self, project, capsys):
        self.project, self.specs, self.tasks, self.ran = project, ["net.yaml"], {}, []
        self._capsys = capsys

    def task(self, name, action=lambda: None, **fields):
        def run():
            if action() is False:
                return False
            self.ran.append(name)
            return True

        self.tasks[f"task_{name}"] = lambda: {"actions": [run], **fields}

    def making(self, name, path, target=None, **fields):
        """Take a file away, and add a task that puts it back."""
        path, data = Path(path), Path(path).read_bytes()
        path.unlink()

        def write():
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data)

        self.task(name, write, **{"targets": [target or path], "uptodate": [True], **fields})

    def app(self, file=FCB, **fields):
        self.task(
            "app", lambda: shutil.copy(file, "app"), **{"file_dep": [file], "targets": ["app"], **fields}
        )

    def __call__(self, *arguments, config=lambda pipelines: pipelines.doit_config()):
        self.ran.clear()
        pipelines = Pipelines(*self.specs)
        settings = config(pipelines) | {"outfile": sys.stdout}
        loader = ModuleTaskLoader({"pipelines": pipelines, "DOIT_CONFIG": settings, **self.tasks})
        outcome = Outcome(DoitMain(loader).run(list(arguments)) or 0, *self._capsys.readouterr())
        Globals.dep_manager.close()  # Some commands leave that to the end of the process.
        assert "Traceback" not in outcome.out + outcome.err, outcome
        return outcome


@pytest.fixture
def doit(built, monkeypatch, capsys):
    monkeypatch.chdir(built.folder)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name in [name for name in os.environ if name.startswith("HTPFLOW_")]:
        monkeypatch.delenv(name)
    shutil.rmtree("build")
    return Dodo(built, capsys)


def is_whole():
    return Path("build/net/manifest.json").exists()


@pytest.mark.parametrize(
    ("arguments", "spell"),
    [
        ([], str),
        (["app"], Path),
        (["-n", "0", "app"], os.path.abspath),
        (["--continue", "-n", "4", "app"], lambda path: f"./build/../{path}"),
    ],
)
def test_a_fresh_clone_exports_builds_and_packs_in_one_run(doit, arguments, spell):
    Path("build").mkdir()
    doit.making("export", "model.onnx", spell("model.onnx"))
    doit.making("data", "calib.npz", spell("calib.npz"))
    doit.app(spell(FCB))
    doit.task("unrelated", targets=["notes.txt"])
    doit(*arguments).ok()
    assert sorted(doit.ran) == ["app", "data", "export"]
    assert is_whole() == (not arguments)
    doit(*arguments).ok()
    assert doit.ran == []


def test_a_stage_waits_only_for_its_own_inputs(doit):
    doit.making("data", "calib.npz")
    doit("net:model").ok()
    assert doit.ran == []


@pytest.mark.parametrize("target", ["samples/calib.npz", "samples"])
def test_a_target_may_lie_in_a_data_folder_or_be_one(doit, target):
    Path("samples").mkdir()
    Path("calib.npz").rename("samples/calib.npz")
    doit.project.spec(**TWO_TARGETS, encodings={"calibration": "samples"})
    doit.making("data", "samples/calib.npz", target)
    Path("samples").rmdir()
    doit("net:calibrate").ok()
    assert doit.ran == ["data"]


def test_files_that_only_an_input_names_are_waited_for(doit):
    onnx.save(small_model(), "model.onnx", save_as_external_data=True, location="weights.bin")
    samples(1).tofile("one.raw")
    Path("list.txt").write_text("one.raw\n")
    doit.project.spec(encodings={"calibration": "list.txt"})
    for name in ("model.onnx", "weights.bin", "list.txt", "one.raw"):
        doit.making(name, name)
    doit("-n", "0", "net:calibrate").ok()
    assert sorted(doit.ran) == ["list.txt", "model.onnx", "one.raw", "weights.bin"]


def test_every_kind_of_input_gives_an_edge(doit):
    doit.project.spec(
        model={"script": "make.py", "inputs": ["lib/**/*.py"]},
        encodings={"calibration": "calib.npz", "file": "given.json", "ranges": "pinned.json"},
        verify={"inputs": "verify.npz"},
        profile={**TWO_TARGETS["profile"], "baseline": "baseline.json"},
    )
    edges = {
        "make.py": "net:model",
        "lib/deep/layers.py": "net:model",
        "given.json": "net:encodings",
        "pinned.json": "net:encodings",
        "verify.npz": "net:verify:SM8650",
        "baseline.json": "net:profile:SA8255",
    }
    for target in (*edges, "lib/notes.txt"):
        doit.task(target, targets=[target])
    for target, stage in edges.items():
        assert f" - {target}\n" in doit("info", "--no-status", stage).out.partition("task_dep")[2]
    assert "notes" not in doit("info", "--no-status", "net:model").out


def test_a_head_start_does_not_read_the_verify_data_early(doit, monkeypatch):
    shutil.copy("calib.npz", "verify.npz")
    doit.project.spec(**TWO_TARGETS, verify={"inputs": "verify.npz"})
    asked = []
    monkeypatch.setattr("htpflow.runs.run.Run.can_start_ahead", lambda *_: asked.append(1) or False)
    doit.task("data", lambda: False, targets=["verify.npz"])
    assert doit("--continue", "net:bundle").code == 2
    assert Path("build/net/context/SM8650/context.bin").exists()
    assert not asked


def test_a_task_that_makes_a_baseline_from_the_profile_is_not_pulled_in(doit):
    profile = "build/net/profile/SA8255/profile.json"
    doit("net:profile").ok()
    shutil.copy(profile, "baseline.json")
    doit.project.spec(**TWO_TARGETS | {"profile": {**TWO_TARGETS["profile"], "baseline": "baseline.json"}})
    doit.task("accept", file_dep=[profile], targets=["baseline.json"])
    doit("net").ok()
    assert doit.ran == []


def test_an_undeclared_change_to_an_input_is_an_error(doit):
    doit().ok()
    doit.task("late", lambda: onnx.save(small_model(2), "model.onnx"), task_dep=["net:bundle"])
    doit.task("lint")
    doit("ignore", "lint").ok()  # An ignored task excuses only the stages that it blocks.
    outcome = doit("late")
    assert (outcome.code, "an input changed during the run" in outcome.err) == (2, True)
    assert not Path(FCB).exists()


def test_a_failed_export_builds_nothing_from_the_old_model(doit):
    doit.task("export", lambda: False, targets=["model.onnx"])
    doit.app()
    assert doit("--continue").code == 2
    assert (doit.ran, Path("build").exists()) == ([], False)


@pytest.mark.parametrize("file", ["manifest.json", "report.html", "convert/io.json"])
def test_any_file_of_a_pipeline_can_be_a_file_dep(doit, file):
    doit.app(f"build/net/{file}")
    doit("app").ok()
    assert Path("app").read_bytes() == Path(f"build/net/{file}").read_bytes()
    doit("app").ok()
    assert doit.ran == []


def test_the_file_of_a_dropped_target_is_not_packed(doit):
    doit().ok()
    doit.project.spec(**TWO_TARGETS | {"targets": ["SM8550"]})
    doit.task("app", file_dep=["build/net/context/SM8650/context.bin"])
    assert (doit("app").code, doit.ran) == (2, [])


def test_calculated_and_delayed_tasks_are_joined_too(doit):
    doit.making("export", "model.onnx")
    doit.tasks["task_export"] = create_after(target_regex=r"model\.onnx")(doit.tasks["task_export"])
    doit.app("./build/net/convert/io.json")
    doit.tasks["task_app"] = create_after()(doit.tasks["task_app"])
    doit.tasks["task_scan"] = lambda: {"actions": [lambda: {"file_dep": [str(Path(FCB).absolute())]}]}
    doit.task("ship", calc_dep=["scan"])
    doit("-n", "0", "app", "ship").ok()
    assert sorted(doit.ran) == ["app", "export", "ship"]


def test_one_pipeline_may_read_the_artifact_of_another(doit):
    Path("next.yaml").write_text(
        Path("net.yaml")
        .read_text()
        .replace("calibration: calib.npz", "ranges: build/net/calibrate/ranges.json")
    )
    doit.specs = ["next.yaml", "net.yaml"]
    doit("next:encodings").ok()
    assert Path("build/next/encodings/quantization_overrides.json").exists()


@pytest.mark.parametrize(
    ("specs", "target", "arguments"),
    [
        ("specs/net.yaml", "specs/net.yaml", []),
        ("specs", "specs/net.yaml", ["app", "ship"]),
        ("specs", "specs", ["app", "net:*:SA8255"]),
    ],
)
def test_a_spec_may_be_generated(doit, specs, target, arguments):
    Path("specs").mkdir()
    text = (
        Path("net.yaml").read_text().replace("model.onnx", "../model.onnx").replace("calib.n", "../calib.n")
    )
    Path("specs/net.yaml").write_text(text)
    doit.specs = [specs]
    doit.making("spec", "specs/net.yaml", target)
    Path("specs").rmdir()
    doit.making("export", "model.onnx")
    doit.app()
    doit.task("ship", lambda: shutil.copy("build/net/manifest.json", "shipped"), task_dep=["net"])
    assert "`doit spec` makes it" in doit("list").ok().out
    doit(*arguments).ok()
    assert doit.ran[:2] == ["spec", "export"]
    assert is_whole() and Path("app").exists()
    outcome = doit("net:contxt")
    assert (outcome.code, "Did you mean 'net:context'" in outcome.err) == (2, True)


def test_a_regenerated_spec_is_the_one_that_is_built(doit):
    doit.making("spec", "net.yaml", uptodate=[False])
    Path("net.yaml").write_text("model: model.onnx\ntargets: [SM8750]\ndefault: false\n")
    doit().ok()
    assert is_whole() and not Path("build/net/context/SM8750").exists()


def test_a_broken_spec_fails_only_its_own_tasks(doit):
    Path("bad.yaml").write_text("model: model.onnx\ntargets: [SM0000]\n")
    doit.specs = ["bad.yaml", "net.yaml"]
    doit.task("lint")
    doit.task("ship", task_dep=["bad:bundle"])
    assert doit("lint", "net:model").ok().err == ""
    for arguments in ([], ["bad", "lint"], ["ship"], ["info", "bad:model"]):
        outcome = doit(*arguments)
        assert (outcome.code, outcome.err.count("unknown SoC")) == (2, 1)
        assert doit.ran == [name for name in arguments if name == "lint"]
        assert is_whole()
    doit("clean").ok()
    assert not is_whole()


def test_a_hand_written_config_with_processes_builds_on_every_run(doit):
    doit.task("lint")
    for _ in range(2):
        doit(config=lambda _: {"num_process": 2}).ok()
        assert is_whole() and doit.ran == ["lint"]
        shutil.rmtree("build")


def test_a_hand_written_config_leaves_out_specs_that_are_not_default(doit):
    doit.project.spec(**TWO_TARGETS, default=False)
    doit.tasks["task_lint"] = lambda: {"actions": [lambda files: doit.ran.append(files)], "pos_arg": "files"}
    doit(config=lambda _: {}).ok()
    assert (doit.ran, Path("build").exists()) == ([[]], False)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("doit.cfg", "[GLOBAL]\ndep_file = own.json\nbackend = json\nnum_process = 0\n"),
        ("pyproject.toml", '[tool.doit]\ndep_file = "own.json"\nbackend = "json"\nnum_process = 0\n'),
    ],
)
def test_doits_configuration_files_are_honoured(doit, name, text):
    Path(name).write_text(text)
    threads = []
    doit.task("ship", lambda: threads.append(threading.current_thread()), file_dep=[FCB])
    doit().ok()
    assert threads == [threading.main_thread()]
    assert "ship" in json.loads(Path("own.json").read_text())


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_stated_process_pool_is_refused_only_where_a_pipeline_takes_part(doit):
    Path("doit.cfg").write_text("[run]\npar_type = process\n")
    doit.tasks["task_lint"] = lambda: {"actions": [lambda: Path("linted").write_text(str(os.getpid())) > 0]}
    outcome = doit()
    assert (outcome.code, len(outcome.err.splitlines())) == (2, 1)
    doit("-n", "2", "lint").ok()
    assert Path("linted").read_text() != str(os.getpid())
    doit("-P", "thread").ok()


def test_doit_keeps_a_database_only_for_tasks_of_ones_own(doit):
    doit().ok()
    assert not list(Path().glob(".doit*"))
    doit.app()
    for arguments, ran in (([], ["app"]), ([], []), (["forget", "app"], []), ([], ["app"])):
        doit(*arguments).ok()
        assert doit.ran == ran


@pytest.mark.parametrize("reporter", ["console", "zero", "json"])
def test_findings_reach_the_terminal_beside_python_tasks_that_overlap(doit, reporter):
    doit.project.spec(**TWO_TARGETS, gates={"max_usec": 0.001})
    first, second, first_ended = (threading.Event() for _ in range(3))
    doit.task("one", lambda: (first.set(), second.wait(10)))
    doit.tasks["task_start"] = lambda: {"actions": [lambda: first.wait(10)], "io": {"capture": False}}
    doit.task("two", lambda: (second.set(), first_ended.wait(10)), task_dep=["start"])
    doit.task("end", first_ended.set, task_dep=["one"], io={"capture": False}, verbosity=0)
    outcome = doit("-n", "4", "--continue", "-r", reporter, "end", "two", "net:profile:SA8255")
    assert outcome.code == 1
    assert "FAIL [latency]" in (outcome.err if reporter == "json" else outcome.out)
    if reporter == "json":
        assert "fail" in [task["result"] for task in json.loads(outcome.out)["tasks"]]


def test_a_single_task_never_passes_unbuilt(doit):
    assert "Leave out -s" in doit("-s", "net").err
    onnx.save(small_model(2), "model.onnx")
    outcome = doit("-s", "net:calibrate")
    assert (outcome.code, "build net:model first" in outcome.err) == (2, True)


def test_arguments_of_ones_own_task_are_not_taken_for_names(doit):
    doit.tasks["task_ship"] = lambda: {
        "actions": [lambda to: doit.ran.append(to)],
        "params": [{"name": "to", "long": "to", "default": ""}],
    }
    doit("ship", "--to", "net:store", f"./{FCB}").ok()
    assert doit.ran == ["net:store"] and Path(FCB).exists()


def test_a_task_and_a_spec_of_one_name_are_told_apart(doit):
    doit.task("net")
    outcome = doit("net:model")
    assert (outcome.code, "both called net. Rename one" in outcome.err) == (2, True)


def test_two_sets_of_pipelines_share_one_run(doit):
    shutil.copy("net.yaml", "extra.yaml")
    doit.tasks["more"] = Pipelines("extra.yaml")
    doit().ok()
    assert is_whole() and not Path("build/extra").exists()
    doit("extra:model").ok()
    assert Path("build/extra/model/model.onnx").exists()


def test_list_describes_each_task_and_sees_a_stale_export(doit):
    doit().ok()
    doit.task("export", targets=["model.onnx"])
    rows = [line.split(maxsplit=2) for line in doit("list", "-s", config=lambda _: {}).ok().out.splitlines()]
    described = {name: (status, doc) for status, name, doc in (row for row in rows if row[1] != "export")}
    assert len(described) == len(rows) - 1
    assert described["net:bundle"] == ("R", "Bundle the contexts into an FCB, in build/net/bundle/")
    assert described["net:context"] == ("R", "Build 2 context tasks of net.yaml")
    assert "after export" in doit("info", "net:bundle").out


def test_a_task_function_may_yield_the_pipelines_unless_it_is_delayed(doit):
    def task_npu():
        yield from Pipelines("extra.yaml").create_doit_tasks()

    shutil.copy("net.yaml", "extra.yaml")
    doit.tasks["task_npu"] = task_npu
    doit("extra:model").ok()
    assert Path("build/extra/model/model.onnx").exists()
    create_after()(task_npu)
    outcome = doit("npu")
    assert (outcome.code, "take Pipelines out of create_after" in outcome.err) == (3, True)
