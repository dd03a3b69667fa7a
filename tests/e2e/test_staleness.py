"""What runs after each kind of change, through the real command, compiler and emulator."""

import json
import os
import shutil
import subprocess
import sys

import jsonschema
import numpy as np
import onnx
import pytest
import yaml

from htpflow.spec.load import schema_path
from tests.support.project import ROOT
from tests.support.small import TWO_TARGETS, deliverables, samples, small_model

FOUR_BIT = {"calibration": "calib.npz", "overrides": {"conv2.weight": {"bits": 4}}}


def test_a_move_a_touch_a_comment_and_reordered_keys_leave_everything_fresh(built):
    for name in ("model.onnx", "calib.npz"):
        (built / name).touch()
    spec = yaml.safe_load((built / "net.yaml").read_text())
    (built / "net.yaml").write_text(
        "# a comment\n" + yaml.safe_dump(dict(reversed(spec.items())), sort_keys=False)
    )
    outcome = built.run().ok()
    assert outcome.having("fresh") == set(outcome.tasks)


def test_an_idle_run_imports_nothing_heavy_and_writes_nothing(built):
    built.run().ok()
    stamps = {path: path.stat().st_mtime_ns for path in built.build.rglob("*") if path.is_file()}
    script = "import sys; from htpflow.cli import main; main(['run', 'net.yaml']); print(*sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=built.folder,
        env={"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    modules = set(done.stdout.split())
    assert "htpflow.stages.bundle" in modules
    assert not modules & {"numpy", "onnx", "onnxruntime", "yaml", "jsonschema", "rich", "adbutils", "fsspec"}
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}


def test_a_deleted_or_damaged_build_folder_is_restored(built):
    before = deliverables(built)
    (built.build / "bundle/bundle.dlc").write_bytes(b"junk")
    assert built.htpflow("check", "build").code == 1
    assert built.run().ok().having("restored") == {"bundle"}
    shutil.rmtree(built / "build")
    outcome = built.run().ok()
    assert outcome.having("restored") == set(outcome.tasks)
    assert deliverables(built) == before
    built.htpflow("check", "build").ok()


def test_a_threshold_fails_and_passes_again_with_no_compile(built):
    failing = built.spec(**TWO_TARGETS, gates={"max_context_mb": 0.001}).run("--keep-going")
    assert (failing.code, failing.ran) == (1, set())
    assert failing.having("failed") == {"context:SM8550", "context:SM8650"}
    assert failing.having("blocked") == {"verify:SM8550", "bundle"}
    assert (built.build / "context/SM8550/context.bin").exists()
    assert not (built.build / "bundle").exists()
    assert not (built.build / "manifest.json").exists()
    assert built.run().code == 1
    assert not built.spec(**TWO_TARGETS).run().ok().ran
    assert (built.build / "manifest.json").exists()


def test_an_override_reprofiles_alone_says_why_and_is_undone_for_free(built):
    before = deliverables(built)
    built.spec(**TWO_TARGETS, encodings=FOUR_BIT)
    why = "encodings.overrides: conv2.weight bits 8 -> 4"
    assert {task["why"] for task in built.status().tasks.values() if task["status"] == "stale"} == {why}
    outcome = built.run("--stage", "profile").ok()
    assert outcome.ran == {"encodings", "convert", "quantize", "profile:SA8255"}
    assert outcome.tasks["profile:SA8255"]["why"] == why
    assert "since its previous build" in outcome.err
    assert "Not rebuilt" in outcome.err
    assert not {"context", "verify", "bundle", "manifest.json"} & {
        path.name for path in built.build.iterdir()
    }
    assert not built.spec(**TWO_TARGETS).run().ok().ran
    assert deliverables(built) == before


def test_a_run_that_only_fails_again_keeps_the_diff_in_its_report(built):
    def moved():
        return (built.build / "report.html").read_text().split('id="diff"')[1].split("</section>")[0]

    built.spec(**TWO_TARGETS, encodings=FOUR_BIT, gates={"max_usec": 0.001})
    first = built.run("--stage", "profile")
    shown = moved()
    again = built.run("--stage", "profile")
    assert (first.code, again.code, again.ran) == (1, 1, set())
    assert "conv2" in shown
    assert moved() == shown
    assert "since its previous build" not in again.err


def test_a_folder_that_holds_only_a_report_goes_when_the_spec_becomes_a_matrix(built):
    (built / "model.onnx").write_bytes(b"")
    assert built.run().code == 2
    assert (built.build / "report.html").exists()
    foreign = built / "build/net@mine/report.html"
    foreign.parent.mkdir()
    foreign.write_text("<p>not htpflow's</p>")
    built.spec(matrix={"precision": ["w8a8", "w8a16"]}).run()
    assert not built.build.exists()
    assert foreign.exists()


def test_an_override_that_changes_no_encoding_stops_at_encodings(built):
    built.spec(
        **TWO_TARGETS, encodings={"calibration": "calib.npz", "overrides": {"conv2.weight": {"bits": 8}}}
    )
    assert built.run().ok().ran == {"encodings"}


def test_force_with_a_stage_runs_that_stage_alone(built):
    assert built.run("--force", "--stage", "profile").ok().ran == {"profile:SA8255"}


def test_an_input_saved_while_a_later_stage_runs_fails_the_run(built):
    built.spec(**TWO_TARGETS, encodings=FOUR_BIT)
    with built.start("run", "net.yaml") as run:
        next(line for line in run.stdout if line.split() == ["running", "net:quantize"])
        onnx.save(small_model(gain=2), built / "model.onnx")
        errors = run.communicate()[1]
    assert (run.returncode, "changed during the run" in errors) == (2, True)
    assert not (built.build / "manifest.json").exists()


def test_a_new_last_target_compiles_for_that_soc_alone(built):
    records = set((built / ".htpflow/v1/records").iterdir())
    outcome = built.spec(**TWO_TARGETS | {"targets": ["SM8550", "SM8650", "SM8750"]}).run().ok()
    assert {name: outcome.tasks[name]["why"] for name in outcome.ran} == {
        "context:SM8750": "target SM8750 added",
        "bundle": "target SM8750 added",
    }
    assert len(set((built / ".htpflow/v1/records").iterdir()) - records) == 2  # its context, and its append
    assert not built.spec(**TWO_TARGETS).run().ok().ran
    assert not (built.build / "context/SM8750").exists()


def test_a_weight_edited_under_the_old_mtime_is_noticed_by_name(built):
    before = (built / "model.onnx").stat()
    onnx.save(small_model(gain=2), built / "model.onnx")
    os.utime(built / "model.onnx", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (built / "model.onnx").stat().st_size == before.st_size
    assert built.status().tasks["model"]["why"] == "weights of conv2.weight"
    assert built.run("--stage", "calibrate").ok().ran == {"model", "calibrate"}


def test_a_changed_external_weight_file_is_noticed_by_name(built):
    def save(gain):
        (built / "weights.bin").unlink(missing_ok=True)
        onnx.save(small_model(gain), built / "model.onnx", save_as_external_data=True, location="weights.bin")
        return (built / "model.onnx").read_bytes()

    graph = save(1)
    assert built.run().ok().ran == {"model"}  # The same model, wherever its weights are kept
    assert save(2) == graph
    outcome = built.run("--stage", "model").ok()
    assert (outcome.ran, outcome.tasks["model"]["why"]) == ({"model"}, "weights of conv2.weight")
    (built / "weights.bin").unlink()
    missing = built.run()
    assert (missing.code, "keeps weights in weights.bin" in missing.err) == (2, True)


def test_changed_calibration_data_is_noticed(built):
    np.savez(built / "calib.npz", x=samples(seed=2))
    outcome = built.run("--stage", "encodings").ok()
    assert (outcome.ran, outcome.tasks["calibrate"]["why"]) == ({"calibrate", "encodings"}, "calib.npz")


def test_pinned_ranges_spare_an_edited_weight_the_calibration(built):
    before = deliverables(built)["bundle/bundle.dlc"]
    assert "ranges: net.ranges.json" in built.htpflow("freeze", "net.yaml").ok().out
    built.spec(**TWO_TARGETS, encodings={"calibration": "calib.npz", "ranges": "net.ranges.json"})
    assert built.run().ok().ran <= {"encodings"}
    assert deliverables(built)["bundle/bundle.dlc"] == before
    manifest = built.json("manifest.json")
    built.htpflow("freeze", "net.yaml").ok()
    assert built.json("manifest.json") == manifest
    onnx.save(small_model(gain=2), built / "model.onnx")
    assert built.run("--stage", "encodings").ok().ran == {"model", "encodings"}
    assert built.checks("encodings")["pinned-ranges"]["status"] == "warn"
    strict = built.run("--stage", "encodings", "--strict")
    assert (strict.code, "With --strict" in strict.err) == (1, True)
    built.htpflow("freeze", "net.yaml").ok()
    built.run("--stage", "encodings", "--strict").ok()


def test_a_matrix_shares_its_common_stages_and_ends_in_one_table(built):
    outcome = built.spec(**TWO_TARGETS, matrix={"vtcm_mb": [1, 8]}).run("--stage", "profile").ok()
    assert [task["name"] for task in json.loads(outcome.out)["tasks"] if task["status"] == "ran"] == [
        "net@vtcm1:profile:SA8255"
    ]
    assert "Pareto" in outcome.err
    assert sorted(path.name for path in (built / "build").iterdir()) == ["net@vtcm1", "net@vtcm8"]


@pytest.mark.parametrize(
    ("pattern", "schema"),
    [
        ("manifest.json", "manifest"),
        ("**/gate.json", "gate"),
        ("**/profile.json", "profile"),
        ("**/io.json", "io"),
    ],
)
def test_files_fit_their_schemas(built, pattern, schema):
    paths = list(built.build.glob(pattern))
    assert paths
    for path in paths:
        jsonschema.validate(json.loads(path.read_bytes()), json.loads(schema_path(schema).read_bytes()))
