"""What a pull request is compared with, in a fresh checkout that has no previous build.

A run on a clean checkout records its figures under its git commit, in the store and the shared cache. A pull
request looks up those of its base commit, and without them falls back on the committed baselines.
"""

import io
import json
import os
import re
import subprocess
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from htpflow.engine.digests import digest_json
from htpflow.errors import InputError
from htpflow.profiles.read import read_profile
from htpflow.report.ci import Comparison
from htpflow.report.diff import diff_snapshots
from htpflow.report.snapshot import Gate, Snapshot
from htpflow.runs.reporting import saved_build
from htpflow.runs.run import Run
from htpflow.spec.pipeline import Pipeline
from htpflow.stages.profile import ProfileStage
from htpflow.text import counted, read_json

_MOST_ANCESTORS = 20
_COMMIT = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


class Checkout:
    """The git repository that holds a spec. Outside one, or without git, every answer is empty."""

    def __init__(self, spec: Path) -> None:
        self._spec = spec

    @cached_property
    def spec_path(self) -> str:
        """The spec's path from the repository's root. Empty if it is not committed."""
        return self._text("--literal-pathspecs", "ls-files", "--full-name", "--", self._spec.name)

    @cached_property
    def clean_commit(self) -> str:
        """The commit that is checked out, if no tracked file differs from it."""
        edited = self._text("status", "--porcelain", "--untracked-files=no")
        return self._text("rev-parse", "--verify", "HEAD") if self.spec_path and not edited else ""

    def base(self, revision: str | None) -> str:
        """The commit where this branch left `revision`, by default the target of a GitHub pull request."""
        if revision:
            if commit := self._fork_point(revision):
                return commit
            raise InputError(
                f"--base {revision}: git finds no commit that it shares with the checkout of {self._spec}. "
                "Fetch that branch with its history, or give a full commit hash."
            )
        if branch := os.environ.get("GITHUB_BASE_REF"):
            return self._fork_point(f"origin/{branch}") or self._fork_point(_event_base())
        return ""

    def ancestors(self, commit: str) -> list[str]:
        """`commit`, then those before it on its branch, as far as they were fetched."""
        return self._text("rev-list", "--first-parent", f"-{_MOST_ANCESTORS}", commit, "--").split() or [
            commit
        ]

    def _fork_point(self, revision: str) -> str:
        """The merge base with a revision.

        A full hash is used as it is, since a shallow clone has no history.
        """
        found = self._text("merge-base", "--end-of-options", revision, "HEAD")
        return found or (revision if _COMMIT.fullmatch(revision) else "")

    def _text(self, *arguments: str) -> str:
        return os.fsdecode(_git(self._spec.parent, *arguments)).strip()


def check_base(run: Run, revision: str) -> None:
    """Refuse a revision that git does not know, before the build and not after it."""
    for spec in {pipeline.spec for pipeline in run.pipelines.values()}:
        Checkout(spec).base(revision)


def record_builds(run: Run, names: Iterable[str]) -> None:
    """Record these pipelines' figures under their commit, merged with other jobs' for that commit."""
    store, checkouts = run.session.store, {it.spec: Checkout(it.spec) for it in run.pipelines.values()}
    for pipeline in (run.pipelines[name] for name in names):
        checkout = checkouts[pipeline.spec]
        if not checkout.clean_commit:
            continue
        key = _key(checkout, pipeline, checkout.clean_commit)
        now = Snapshot.read(run.options.build / pipeline.name, store.digests.digest)
        merged = replace(now, gates={**_find(run, pipeline, key).gates, **now.gates}).to_json()
        store.notes.put(key, json.dumps(merged).encode())
        if cache := store.shared.get(pipeline.name):
            cache.replace_note(key, merged)


def compare_with_base(run: Run, now: Snapshot, revision: str | None) -> Comparison:
    """Find what to compare a build with.

    A named base is preferred to the previous build, which may be any branch's.
    """
    pipeline = run.pipelines[now.name]
    checkout = Checkout(pipeline.spec)
    base, last = checkout.base(revision), None
    previous = saved_build(run.options.build / pipeline.name, run.session.store, "previous")
    if previous and previous.gates:
        last = Comparison("Against the previous build.", diff_snapshots(previous, now))
    if not base and last:
        return last
    history = checkout.ancestors(base or "HEAD") if checkout.spec_path else []
    for distance, commit in enumerate(history):
        if not base and commit == checkout.clean_commit:
            continue  # That is this very build.
        found = _find(run, pipeline, _key(checkout, pipeline, commit))
        if any(gate.has_figures for gate in found.gates.values()):
            return Comparison(_against(commit, base, distance), diff_snapshots(found, now))
    other = _against_baselines(run, now, base) or last or Comparison()
    missing = f"No build of the base, {base[:10]}, is in the store or a shared cache. " if base else ""
    return other._replace(note=(missing + other.note).strip())


def _against(commit: str, base: str, distance: int) -> str:
    if not base:
        return f"Against {commit[:10]}, the latest commit of this branch that was built."
    if not distance:
        return f"Against the base, {base[:10]}."
    earlier = f"{commit[:10]}, {counted(distance, 'commit')} earlier"
    return f"The base, {base[:10]}, was not built, so this is against {earlier}."


def _against_baselines(run: Run, now: Snapshot, base: str) -> Comparison | None:
    """Compare with the baselines as of the base commit, since the pull request may have accepted new ones."""
    before, origins = {}, set()
    for gate in now.current("profile"):
        task = run.tasks.get(gate.task)
        if isinstance(task, ProfileStage) and (path := task.baseline_path):
            committed = _git(path.parent, "cat-file", "blob", f"{base}:./{path.name}") if base else b""
            with suppress(InputError):  # The profile's own gate reports a missing or damaged baseline.
                baseline = read_profile(io.BytesIO(committed) if committed else path)
                before[gate.name] = replace(gate, profile=baseline, digest=None)
                origins.add("the base" if committed else "this checkout")
    if not before:
        return None
    after = replace(now, gates={name: now.gates[name] for name in before})
    note = f"Profiles against the baselines in {' and '.join(sorted(origins))}."
    return Comparison(note, diff_snapshots(Snapshot(now.name, before), after))


def _key(checkout: Checkout, pipeline: Pipeline, commit: str) -> str:
    """The cache key of a commit's figures.

    It omits htpflow's version, so an upgrade's effects show in the diff.
    """
    return digest_json(["build of commit", commit, checkout.spec_path, pipeline.variant])


def _find(run: Run, pipeline: Pipeline, key: str) -> Snapshot:
    """A commit's figures, from the shared cache and the store. A malformed entry counts as a miss."""
    store, gates = run.session.store, dict[str, Gate]()
    if cache := store.shared.get(pipeline.name):
        with suppress(KeyError, InputError):
            gates.update(Snapshot.from_json(cache.note(key)).gates)
    if saved := store.notes.get(key):
        with suppress(InputError):
            gates.update(Snapshot.from_json(json.loads(saved)).gates)
    return Snapshot(pipeline.name, gates)


def _event_base() -> str:
    with suppress(InputError, LookupError, TypeError):
        return str(read_json(Path(os.environ["GITHUB_EVENT_PATH"]))["pull_request"]["base"]["sha"])
    return ""


def _git(folder: Path, *arguments: str) -> bytes:
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=True
        ).stdout
    return b""
