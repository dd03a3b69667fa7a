import json
import os
import shutil
import signal
from contextlib import suppress
from xml.etree import ElementTree

import jsonschema
import onnx
import pytest

import htpflow
from htpflow.cli import COMMANDS, main, self_test
from htpflow.spec.load import schema_path
from tests.support.small import TWO_TARGETS, small_model, small_project
from tests.support.toy import wait_until

WIDE = {"calibration": "calib.npz", "precision": "w8a16"}


def test_the_python_api_is_small():
    assert sorted(htpflow.__all__) == [
        "Build", "CompiledModel", "GateError", "HtpProfileArtifacts", "HtpflowError", "InputError",
        "Pipelines", "SpecError", "ToolError", "build", "estimate_htp_profile_result",
        "generate_htp_profile_result", "load", "view_reports",
    ]  # fmt: skip
    assert all(getattr(htpflow, name) for name in htpflow.__all__)


def test_help_lists_every_command(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    assert set(COMMANDS) <= set(capsys.readouterr().out.split())


def test_doctor_names_the_compiler(project):
    assert "onnxruntime-qnn 2.7.0" in project.htpflow("doctor").ok().out


def test_profile_takes_a_folder_for_its_only_profile(built):
    assert "conv2" in built.htpflow("profile", "build/net").ok().out


def test_a_dry_run_has_no_json(capsys):
    assert (main(["run", "net.yaml", "--dry-run", "--json"]), capsys.readouterr().out) == (2, "")


def test_accept_refuses_one_baseline_for_two_specs(project):
    shutil.copy(
        project.spec(profile={"route": "static", "baseline": "b.json"}) / "net.yaml", project / "b.yaml"
    )
    assert "both have b.json as their baseline" in project.htpflow("accept", ".").err


def test_json_output_fits_its_schema(built):
    schema = json.loads(schema_path("run").read_bytes())
    jsonschema.validate(json.loads(built.run().out), schema)
    jsonschema.validate(json.loads(built.spec(encodings=WIDE).status().out), schema)


def test_accept_sets_the_baseline_that_the_regression_gate_holds(built):
    sections = {
        "targets": TWO_TARGETS["targets"],
        "profile": TWO_TARGETS["profile"] | {"baseline": "base/line.json"},
        "gates": {"max_regression_percent": 1},
    }
    assert "htpflow accept" in built.spec(**sections).run().err
    built.htpflow("accept", "net.yaml").ok()
    assert not built.run().ok().ran
    slower = built.spec(**sections, encodings=WIDE).run("--stage", "profile", "--summary", "summary.md")
    assert (slower.code, slower.having("failed")) == (1, {"profile:SA8255"})
    assert "conv2" in built.checks("profile:SA8255")["regression"]["subjects"]
    assert "cycles" in (built / "summary.md").read_text().lower()
    built.htpflow("accept", "net.yaml").ok()
    assert built.checks("profile:SA8255")["regression"]["status"] == "pass"


def test_ci_output_has_a_case_for_each_check_and_points_at_the_spec(built):
    built.spec(**TWO_TARGETS, gates={"kernels": {"conv2": "q::Nonsense"}})
    outcome = built.run("--keep-going", "--junit", "out/junit.xml", "--annotations")
    line = (built / "net.yaml").read_text().splitlines().index("    conv2: q::Nonsense") + 1
    assert f"::error file=net.yaml,line={line}," in outcome.err
    cases = ElementTree.parse(built / "out/junit.xml").findall(".//testcase[@classname='net:context:SM8650']")
    assert [case.get("name") for case in cases] == list(built.checks("context:SM8650"))
    assert [case.get("name") for case in cases if case.find("failure") is not None] == ["expected-kernels"]


def test_a_bad_spec_is_in_the_ci_output_too(project):
    outcome = project.spec(targets=["SM0000"]).run("--junit", "junit.xml", "--annotations")
    assert (outcome.code, "::error file=net.yaml,line=5,title=spec::" in outcome.err) == (2, True)
    assert "unknown SoC" in ElementTree.parse(project / "junit.xml").find(".//error").text


def test_an_error_inside_a_task_is_annotated_at_its_line(built):
    built.spec(**TWO_TARGETS, encodings={"calibration": "calib.npz", "overrides": {"nothing": {"bits": 16}}})
    line = (built / "net.yaml").read_text().splitlines().index("    nothing:") + 1
    assert f"::error file=net.yaml,line={line},title=net%3Aencodings::" in built.run("--annotations").err


def test_a_locked_run_names_what_drifted(built):
    assert built.run("--locked").code == 2
    built.htpflow("lock", "net.yaml").ok()
    lock = (built / "net.lock").read_text()
    jsonschema.validate(json.loads(lock), json.loads(schema_path("lock").read_bytes()))
    built.run("--locked").ok()

    def drift():
        outcome = built.run("--locked")
        assert outcome.code == 1
        return outcome

    (built / "net.lock").write_text(lock.replace('"2.7.0"', '"2.6.0"'))
    assert "tool onnxruntime-qnn is 2.7.0, locked at 2.6.0" in drift().err
    variants = json.loads(lock)["pipelines"]
    (built / "net.lock").write_text(
        json.dumps({"schema": 1, "pipelines": variants | {"net@a": variants["net"]}})
    )
    assert "variant net@a is gone" in drift().err
    (built / "net.lock").write_text(lock)
    built.spec(**TWO_TARGETS, bundle=False)
    assert "artifact bundle/bundle.dlc is gone" in drift().err
    built.spec(**TWO_TARGETS | {"profile": TWO_TARGETS["profile"] | {"vtcm_mb": 1, "hvx_threads": 1}})
    assert "artifact profile/SA8255/chrometrace.json changed" in drift().err
    onnx.save(small_model(gain=2), built / "model.onnx")
    early = drift()
    assert ("input model.onnx changed" in early.err, early.tasks) == (True, {})


def test_check_refuses_a_folder_without_a_manifest(built):
    (built.build / "context/SM8650/context.bin").unlink()
    assert "context.bin is missing" in built.htpflow("check", "build/net").out
    (built.build / "manifest.json").unlink()
    assert built.htpflow("check", "build").code == 2


def test_repro_finds_the_same_bytes_in_other_surroundings(built):
    assert "Reproducible" in built.htpflow("repro", "net.yaml").ok().out


@pytest.mark.slow
def test_repro_names_the_first_artifact_and_member_that_differ(tmp_path):
    project = small_project(tmp_path, model={"script": "make.py", "inputs": ["model.onnx"]})
    (project / "make.py").write_text(
        "import os, shutil, numpy\nshutil.move('model.onnx', 'net.onnx')\n"
        "numpy.savez('calib.npz', x=numpy.linspace(-1, len(os.environ['USER']), 2048).reshape(1, 32, 8, 8))"
    )
    outcome = project.htpflow("repro", "net.yaml")
    assert outcome.code == 1
    assert "net/calibrate/ranges.json is the first that differs, at /tensors/x/max" in outcome.out


def test_a_terminal_gets_spinners_and_the_same_lines(built):
    built.env |= {"CI": "", "TERM": "xterm"}
    ours, theirs = os.openpty()
    with built.start("run", "net.yaml", "--force", "--stage", "quantize", stdout=theirs), suppress(OSError):
        os.close(theirs)
        shown = b""
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert b"\x1b[" in shown
    assert b"ran      net:quantize" in shown
    assert b"running" not in shown


def test_watch_rebuilds_on_save_and_survives_a_broken_spec(built, tmp_path):
    log = tmp_path / "watch.log"

    def after(words, count=1):
        wait_until(lambda: log.read_text().count(words) >= count)

    with (
        log.open("w") as stream,
        built.start("watch", "net.yaml", "--stage", "profile", stdout=stream, stderr=stream) as watch,
    ):
        try:
            after("Watching")
            (built / "net.yaml").write_text("targets: [")
            after("not valid YAML")
            built.spec(**TWO_TARGETS, encodings=WIDE)
            after("since its previous build")
        finally:
            watch.send_signal(signal.SIGINT)
    assert watch.returncode == 130
    assert "w8a8 -> w8a16" in log.read_text()
    assert "Traceback" not in log.read_text()


def test_watch_stops_uploading_once_the_spec_drops_its_remote(built, tmp_path):
    log, shared = tmp_path / "watch.log", tmp_path / "shared"

    def edit(builds, **sections):
        built.spec(**TWO_TARGETS, **sections)
        wait_until(lambda: log.read_text().count("Watching") >= builds)

    def records():
        return [path for path in shared.rglob("*") if path.is_file() and "records" in path.parts]

    with (
        log.open("w") as stream,
        built.start("watch", "net.yaml", "--stage", "encodings", stdout=stream, stderr=stream) as watch,
    ):
        try:
            wait_until(lambda: "Watching" in log.read_text())
            edit(2, encodings=WIDE, remote=str(shared))
            wait_until(records)
            sent = records()
            edit(3, encodings=WIDE | {"precision": "w4a8"})
        finally:
            watch.send_signal(signal.SIGINT)
    assert "w8a16 -> w4a8" in log.read_text()
    assert records() == sent


@pytest.mark.slow
def test_the_self_test_uses_no_shared_cache(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HTPFLOW_REMOTE", str(tmp_path / "shared"))
    monkeypatch.setattr(self_test, "self_test_routes", lambda *_: [self_test.Route("embedded", {})])
    assert main(["doctor", "--self-test"]) == 0
    assert "pass  embedded" in capsys.readouterr().out
    assert not (tmp_path / "shared").exists()
