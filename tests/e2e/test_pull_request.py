"""A pull request's summary in a fresh clone, made by the command in the shipped workflow."""

import json
import os
import shlex
import shutil
import subprocess

import pytest
import yaml

from tests.support.project import ROOT, Project
from tests.support.small import TWO_TARGETS

pytestmark = pytest.mark.slow

WIDE = {"calibration": "calib.npz", "precision": "w8a16"}
STEPS = yaml.safe_load((ROOT / ".github/workflows/htpflow.yml").read_text())["jobs"]["build"]["steps"]


def git(project, *arguments):
    identity = "-c", "user.name=Test", "-c", "user.email=test@example.com"
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(["git", *identity, *arguments], cwd=project.folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().strip()


def commit(project):
    git(project, "add", "--all")
    git(project, "commit", "--allow-empty", "-m", "Change")
    return git(project, "rev-parse", "HEAD")


@pytest.fixture
def origin(built):
    (built / ".gitignore").write_text("build\n.htpflow\nresults\nsummary.md\n")
    git(built, "init", "-b", "main")
    return built


def clone(origin, folder, *options, **env):
    git(origin, "clone", *options, origin.folder.as_uri(), folder)
    return Project(folder, env=env)


def summary(project, *more):
    (script,) = (step["run"] for step in STEPS if step.get("name") == "Build")
    line = (
        script.splitlines()[-1]
        .replace("${specs[@]}", "net.yaml")
        .replace("$GITHUB_STEP_SUMMARY", "summary.md")
    )
    project.htpflow(*shlex.split(line)[1:], *more).ok()
    return (project / "summary.md").read_text()


def test_with_only_a_shared_cache_it_shows_what_moved_against_the_base(origin, tmp_path):
    cache = {"HTPFLOW_REMOTE": str(tmp_path / "cache")}
    origin.env = dict(cache)
    base = commit(origin)
    assert "What moved" not in summary(origin)
    unbuilt = commit(origin)
    git(origin, "switch", "-c", "wider")
    origin.spec(**TWO_TARGETS, encodings=WIDE).run("--summary", "summary.md").ok()  # Edited, so not recorded
    commit(origin)

    whole = clone(origin, tmp_path / "whole", **cache, GITHUB_BASE_REF="main")
    text = summary(whole)
    assert (
        f"The base, {unbuilt[:10]}, was not built, so this is against {base[:10]}, 1 commit earlier." in text
    )
    assert all(part in text for part in ("same figures: context:SM8550", "SQNR", "| conv1", "Total cycles"))

    (tmp_path / "event.json").write_text(json.dumps({"pull_request": {"base": {"sha": base}}}))
    event = {"GITHUB_BASE_REF": "main", "GITHUB_EVENT_PATH": str(tmp_path / "event.json")}
    shallow = clone(origin, tmp_path / "shallow", "--depth=1", **cache, **event)
    assert summary(shallow).partition(f"Against the base, {base[:10]}.")[2] == text.partition("earlier.")[2]

    unknown = shallow.run("--summary", "summary.md", "--base", "main")
    assert (unknown.code, "Fetch that branch" in unknown.err) == (2, True)


def test_with_only_a_committed_baseline_it_compares_with_the_bases_though_it_accepts_another(
    origin, tmp_path
):
    sections = TWO_TARGETS | {"profile": TWO_TARGETS["profile"] | {"baseline": "baseline.json"}}
    shutil.copy(origin.build / "profile/SA8255/profile.json", origin / "baseline.json")
    base = commit(origin.spec(**sections))
    git(origin, "switch", "-c", "wider")
    origin.spec(**sections, encodings=WIDE).htpflow("accept", "net.yaml").ok()
    commit(origin)

    fresh = clone(origin, tmp_path / "fresh", GITHUB_BASE_REF="main")
    text = summary(fresh, "--stage", "profile")
    assert f"No build of the base, {base[:10]}, is in" in text
    assert all(part in text for part in ("against the baselines in the base.", "| conv1", "Total cycles"))
    assert "New:" not in text
