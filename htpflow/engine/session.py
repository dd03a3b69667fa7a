"""One run's view of a set of tasks: where each stands, and how to bring it up to date."""

import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from htpflow.checks import worst
from htpflow.engine.action import Action, Failure, Record
from htpflow.engine.cache.store import MissingBlob
from htpflow.engine.execution.executor import Executor
from htpflow.engine.job import Stale, TaskJob
from htpflow.engine.outputs import GATE, Contents, OutputFolder
from htpflow.engine.records import Records, Turn
from htpflow.engine.result import Result, gate_report
from htpflow.engine.sources import Sources
from htpflow.engine.store import Store
from htpflow.engine.task import Task, with_needs
from htpflow.errors import HtpflowError, InputError, ToolError, explain
from htpflow.text import json_bytes

_USAGE = {None: "local_hits", "other run": "local_hits", "shared": "shared_hits", "ran": "misses"}


class _Suspect(Exception):
    """A task tripped over evidence, which may be that of this Action's borrowed record."""

    def __init__(self, action: Action) -> None:
        self.action = action


class Session:
    """
    Args:
        strict: A gate that warns counts as failed.
    """

    def __init__(self, tasks: Iterable[Task], store: Store, build: Path, *, strict: bool = False) -> None:
        self.tasks = with_needs(tasks)
        self.store = store
        self.sources = Sources(store.digests)
        self.groups: dict[str, list[Task]] = {}
        for task in self.tasks.values():
            self.groups.setdefault(task.group, []).append(task)
        self.outputs = {group: OutputFolder(build / group, store) for group in self.groups}
        self.results: dict[str, Result] = {}
        self.head_starts: dict[str, tuple[Turn, float]] = {}
        self._failing = {"fail", "warn"} if strict else {"fail"}
        self._records = Records(store, self.sources)
        self._revision = 0
        self._catching_up = threading.Lock()
        self._wary = False

    def ask_shared_caches(self) -> None:
        """For a session that builds nothing: `probe` counts on their records too, and sends them none."""
        self._records.ask_shared = True
        for cache in self.store.shared.values():
            cache.stop_writing()

    def probe(self, task: Task) -> Result:
        """Where the task stands, with nothing run and nothing put in the build folder."""
        if task.name not in self.results:
            try:
                result = self._waiting(task) or self._evaluate(task, self.job(group=task.group))
            except (MissingBlob, _Suspect):
                result = Result(task, "stale")
            self.results[task.name] = result
        return self.results[task.name]

    def lacks_records(self, task: Task) -> bool:
        """Whatever the gates that it awaits will say."""
        with suppress(Exception):
            task.make(self.job(group=task.group))
            return False
        return True

    def start_ahead(self, task: Task, executor: Executor, *, force: bool = False) -> None:
        """Run its Actions into the store, until a gate that it awaits fails. Only `build` shows them."""
        started, turn = time.perf_counter(), Turn(executor, force)

        def obtain(action: Action) -> Record | Failure | None:
            if self.is_barred(task):
                return None
            if isinstance(outcome := self._records.obtain(action, task.group, turn), Failure):
                turn.failures[action.key] = outcome
            return outcome

        with suppress(Exception):  # `build` meets the same trouble, and mends or reports it.
            task.make(replace(self.job(group=task.group), obtain=obtain))
        self.head_starts[task.name] = turn, time.perf_counter() - started

    def is_barred(self, task: Task) -> bool:
        """Whether a gate that it awaits has failed."""
        return any(self.probe(gate).status in ("failed", "blocked") for gate in task.awaits())

    def build(self, task: Task, executor: Executor, *, force: bool = False) -> Result:
        """Run what has no record, or everything with `force`, and put the files in place."""
        turn, spent = self.head_starts.pop(task.name, (Turn(executor, force), 0))
        started = time.perf_counter() - spent
        try:
            result = self._persist(task, turn)
        except (HtpflowError, OSError) as error:
            result = Result(task, "failed", error=explain(error))
        origins = set(turn.origins.values())
        if origins and result.usable:
            result = replace(result, status="ran" if "ran" in origins else "restored")
        if origins or result.status == "restored":
            keys = (*(action.key for action in result.actions), *turn.origins)
            self.store.usage.count({key: _USAGE[turn.origins.get(key)] for key in keys})
        result = replace(result, seconds=time.perf_counter() - started, shared="shared" in origins)
        self.results[task.name] = result
        return result

    def job(self, *, group: str = "", turn: Turn | None = None) -> TaskJob:
        """Without a turn, it runs nothing."""

        def obtain(action: Action) -> Record | Failure | None:
            return self._records.obtain(action, group, turn) if turn else self._records.look_up(action, group)

        return TaskJob(
            self.store, self.sources, lambda task: self.probe(task).made, obtain, group, self._wary
        )

    def _persist(self, task: Task, turn: Turn) -> Result:
        """Borrowed records can let a task down late. Each time, one of them is made here instead."""
        while True:
            revision = self._records.revision
            try:
                self._catch_up(turn)
                result = self._attempt(task, turn)
            except MissingBlob as lost:
                self._records.recover(lost.file, turn)
            except _Suspect as suspect:
                self._wary = True
                self._records.remake(suspect.action, turn, "holds a record that makes no sense")
            else:
                if revision == self._records.revision:
                    return result

    def _catch_up(self, turn: Turn) -> None:
        """If a record came out differently when it was made again, redo the tasks that built on the old."""
        with self._catching_up:
            if (revision := self._records.revision) == self._revision:
                return
            for name, task in self.tasks.items():
                if name in self.results and self.results[name].usable:
                    self.results[name] = result = self._attempt(task, replace(turn, force=False))
                    if not result.usable:
                        raise result.error or ToolError(
                            f"{name} fails when built here. Run again to see why."
                        )
            self._revision = revision

    def _attempt(self, task: Task, turn: Turn) -> Result:
        result = self.probe(task)
        if result.waits_for:
            result = replace(result, status="failed", error=InputError(f"build {result.waits_for} first."))
        elif turn.force or result.made is None or self._records.revision:
            result = self._evaluate(task, self.job(group=task.group, turn=turn))
        try:
            self.outputs[task.group].show(result.contents)
        except OSError as error:
            return Result(task, "failed", error=result.error or explain(error))
        return result

    def _waiting(self, task: Task) -> Result | None:
        unusable = [result for need in task.needs() if not (result := self.probe(need)).usable]
        if not unusable:
            return None
        first = min(unusable, key=lambda result: result.status == "stale")
        status = "stale" if first.status == "stale" else "blocked"
        return Result(task, status, waits_for=first.waits_for or first.task.name)  # type: ignore[arg-type]

    def _evaluate(self, task: Task, job: TaskJob) -> Result:
        try:
            made = task.make(job)
            checks = tuple(task.check(made))
            files: Contents = {**made.files, GATE: json_bytes(gate_report(task, made, checks))}
        except Stale:
            return Result(task, "stale", actions=tuple(job.actions))
        except MissingBlob:
            raise
        except Exception as exception:
            if not isinstance(exception, HtpflowError | OSError | MemoryError):
                self._suspect_borrowed(task, job)
            if os.environ.get("HTPFLOW_TRACEBACK") and not isinstance(exception, HtpflowError):
                raise
            log = job.failure.log if job.failure else None
            contents = {f"{task.folder}/error.log": log} if log and log.size else {}
            return Result(
                task, "failed", contents=contents, actions=tuple(job.actions), error=explain(exception)
            )
        shown = {f"{task.folder}/{name}": content for name, content in files.items()}
        outdated = tuple(self.outputs[task.group].outdated(shown))
        result = Result(task, "fresh", made, checks, shown, outdated, tuple(job.actions))
        if worst(checks) in self._failing:
            return replace(result, status="failed")
        return result if result.artifacts_in_place else replace(result, status="restored")

    def _suspect_borrowed(self, task: Task, job: TaskJob) -> None:
        earlier = (self.probe(need).actions for need in with_needs(task.needs()).values())
        for action in reversed([*chain.from_iterable(earlier), *job.actions]):
            if self._records.is_borrowed(action):
                raise _Suspect(action)
