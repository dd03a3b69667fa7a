"""Sharing and clusters through the commands, with the real compiler."""

import json
import re
import shutil
import signal
import socket
import time
from contextlib import closing

import pytest

from htpflow.engine.cache.memo import unseal
from htpflow.runs.run import Run
from htpflow.runs.workspace import Workspace
from tests.support.cluster import running_cluster
from tests.support.project import ROOT, Project
from tests.support.s3 import KEY, SECRET, without_list_bucket
from tests.support.small import TWO_TARGETS, deliverables, small_project

pytestmark = pytest.mark.slow


def checkout(project, folder, **env):
    shutil.copytree(project.folder, folder, ignore=shutil.ignore_patterns("build", ".htpflow"))
    return Project(folder, env=env)


def without(folder, *modules):
    """A PYTHONPATH on which the modules cannot be imported or found."""
    folder.mkdir()
    (folder / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({modules}))")
    return f"{ROOT}:{folder}"


def warnings(outcome):
    return [line for line in outcome.err.splitlines() if line.startswith("warning: ")]


def test_a_checkout_with_no_compiler_builds_from_s3_and_then_imports_no_extra(tmp_path, built, s3):
    built.env = s3.env
    published = built.run().ok()
    assert (published.ran, warnings(published)) == (set(), [])
    second = checkout(
        built, tmp_path / "second", **s3.env, PYTHONPATH=without(tmp_path / "path", "onnxruntime_qnn")
    )
    outcome = second.run().ok()
    assert (outcome.having("restored"), warnings(outcome)) == (set(outcome.tasks), [])
    assert second.json("manifest.json") == built.json("manifest.json")
    fetched, shared = (len(list(folder.glob("v1/blobs/*"))) for folder in (second / ".htpflow", s3.folder))
    assert fetched < shared

    second.env |= {"PYTHONPROFILEIMPORTTIME": "1"}
    idle = second.run().ok()
    assert idle.having("fresh") == set(idle.tasks)
    imported = set(re.findall(r"\| +(\w+)$", idle.err, re.MULTILINE))
    assert imported & {"htpflow", "doit", "fsspec", "s3fs", "distributed", "dask"} == {"htpflow"}


def test_wrong_s3_credentials_give_one_warning_and_are_told_nowhere(built, s3):
    built.env = s3.env | {"AWS_SECRET_ACCESS_KEY": f"{SECRET}-wrong"}
    outcome = built.run().ok()
    (warning,) = warnings(outcome)
    assert "s3://bucket/cache cannot be" in warning
    assert "(SignatureDoesNotMatch)" in warning
    written = [path.read_bytes() for path in built.folder.rglob("*") if path.is_file()]
    for text in (outcome.out.encode(), outcome.err.encode(), *written):
        assert KEY.encode() not in text
        assert SECRET.encode() not in text


def test_the_cache_is_the_specs_unless_the_environment_names_one(tmp_path, built):
    built.spec(**TWO_TARGETS, remote="team")
    elsewhere = Project(tmp_path, env={"HTPFLOW_CACHE": str(built / ".htpflow")})

    def published(**env):
        Project(tmp_path, env=elsewhere.env | env).htpflow("run", built / "net.yaml", "--stage", "model").ok()
        return {path.parents[1] for path in tmp_path.rglob("v1/records")} - {built / ".htpflow"}

    assert published(HTPFLOW_REMOTE="none") == published(HTPFLOW_REMOTE_READ_ONLY="1") == set()
    assert published(HTPFLOW_REMOTE="mine") == {tmp_path / "mine"}
    assert published() == {tmp_path / "mine", built / "team"}


def test_status_counts_on_the_cache_and_sends_it_nothing_but_doit_does(tmp_path, built, remote):
    built.env = {"HTPFLOW_REMOTE": str(remote)}
    built.status().ok()
    assert not remote.exists()
    built.doit().ok()
    second = checkout(built, tmp_path / "second", **built.env)
    status = second.status().ok()
    assert status.having("restored") == set(status.tasks)
    assert not (second / "build").exists()


def test_ctrl_c_does_not_wait_for_a_silent_cache(built):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        built.env = {"HTPFLOW_REMOTE": url, "HTPFLOW_REMOTE_TIMEOUT": "600"}
        shutil.rmtree(built / ".htpflow")
        silent.settimeout(60)
        with built.start("run", "net.yaml") as run, silent.accept()[0]:
            run.send_signal(signal.SIGINT)
            said = run.communicate(timeout=30)[1].strip()
            assert said == "Stopped by Ctrl-C. Finished stages are kept for the next run."
            assert run.returncode == 130
    assert not list(built.folder.glob(".htpflow/v1/tmp/*"))


def test_a_missing_extra_is_one_line(tmp_path, built):
    built.env = {"PYTHONPATH": without(tmp_path / "path", "fsspec", "distributed"), "HTPFLOW_REMOTE": "team"}
    (warning,) = warnings(built.run().ok())
    assert "pip install 'htpflow[remote]'" in warning
    worker = built.htpflow("worker", "tcp://127.0.0.1:1")
    assert (worker.code, worker.err) == (
        2,
        "error: Dask is not installed. Run `pip install 'htpflow[cluster]'`.\n",
    )


@pytest.mark.parametrize("env", [{}, {"HTPFLOW_REMOTE": "team", "HTPFLOW_REMOTE_READ_ONLY": "1"}])
def test_a_cluster_needs_a_cache_to_write_to(built, env):
    built.env = env
    outcome = built.run("--scheduler", "tcp://127.0.0.1:1")
    assert outcome.code == 2
    assert "--scheduler needs one shared cache" in outcome.err


def test_two_workers_give_the_bytes_of_a_local_build_though_one_is_killed(tmp_path, built, remote):
    project = small_project(tmp_path / "spread", **TWO_TARGETS)
    project.env = {"HTPFLOW_REMOTE": str(remote)}
    with running_cluster(tmp_path / "cluster") as cluster:
        for name in ("one", "two"):
            cluster.start(name, "--jobs", "1")
        cluster.wait_for("one", "two")
        with project.start("run", "net.yaml", "--json", "--scheduler", cluster.address) as run:
            while not (victim := cluster.worker_running("write_context")):
                assert run.poll() is None, run.stderr.read()
                time.sleep(0.01)
            cluster.workers[victim].kill()
            out, err = run.communicate()
    assert run.returncode == 0, err
    assert {task["status"] for task in json.loads(out)["tasks"]} == {"ran"}
    assert deliverables(project) == deliverables(built)
    assert project.json("manifest.json") == built.json("manifest.json")


def test_without_the_right_to_list_a_miss_on_s3_is_a_miss(tmp_path, built, s3):
    with without_list_bucket(s3) as env:
        first, second = (checkout(built, tmp_path / name, **env) for name in ("first", "second"))
        made, restored = (each.run("--stage", "calibrate").ok() for each in (first, second))
    assert (made.ran, restored.having("restored")) == ({"model", "calibrate"},) * 2
    assert warnings(made) == warnings(restored) == []


def lose(remote, name):
    """Remove the blob of each output with this name, and keep its record."""
    outputs = [
        json.loads(unseal(path.read_bytes()))["value"]["files"] for path in remote.glob("v1/records/*")
    ]
    digests = {files[name]["sha256"] for files in outputs if name in files}
    assert digests
    for digest in digests:
        (remote / "v1/blobs" / digest).unlink()


def test_a_blob_that_only_a_new_target_needs_may_have_expired(tmp_path, built, remote):
    built.env = {"HTPFLOW_REMOTE": str(remote)}
    built.run().ok()
    lose(remote, "names.json")
    second = checkout(built, tmp_path / "second", **built.env)
    outcome = second.spec(**TWO_TARGETS | {"targets": ["SM8550", "SM8650", "SM8750"]}).run().ok()
    assert (outcome.ran, len(warnings(outcome))) == ({"context:SM8750", "bundle"}, 1)
    second.htpflow("check", "build/net").ok()


def test_a_fresh_task_that_is_made_again_for_a_lost_blob_is_not_blocked(tmp_path, built, remote):
    built.env = {"HTPFLOW_REMOTE": str(remote)}
    built.run().ok()
    second = checkout(built, tmp_path / "second", **built.env)
    second.run().ok()
    lose(remote, "names.json")
    outcome = second.spec(**TWO_TARGETS | {"targets": ["SM8550", "SM8650", "SM8750"]}).run().ok()
    assert not outcome.having("blocked")
    assert outcome.tasks["quantize"]["why"] == "a file of its record was lost"


def test_a_cache_only_command_makes_a_lost_file_again(tmp_path, built, remote):
    built.env = {"HTPFLOW_REMOTE": str(remote)}
    built.run().ok()
    lose(remote, "ranges.json")
    second = checkout(built, tmp_path / "second", **built.env)
    assert len(warnings(second.htpflow("freeze", "net.yaml").ok())) == 1
    assert json.loads((second / "net.ranges.json").read_bytes())["samples"] == 3


def test_work_after_a_build_as_in_package_makes_a_lost_file_again(tmp_path, built, remote, monkeypatch):
    built.env = {"HTPFLOW_REMOTE": str(remote)}
    built.run().ok()
    lose(remote, "names.json")
    second = checkout(built, tmp_path / "second")
    monkeypatch.chdir(second.folder)
    monkeypatch.setenv("HTPFLOW_REMOTE", str(remote))
    monkeypatch.delenv("HTPFLOW_CACHE", raising=False)
    with closing(Workspace()) as workspace:
        run = Run(workspace, workspace.load([second / "net.yaml"]))
        assert {result.status for result in run.execute(run.tasks)} == {"restored"}
        quantize = run.tasks["net:quantize"]
        names = run.with_job(
            run.pipelines["net"], lambda job: job.path(job.made(quantize).kept["names.json"])
        )
        assert json.loads(names.read_bytes())
    second.htpflow("check", "build/net").ok()
