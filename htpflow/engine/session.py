"""One run's view of a set of tasks: the status of each, and how to bring it up to date."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TypeVar

from htpflow.checks import worst
from htpflow.engine.action import Action, Failure, Record
from htpflow.engine.cache.store import MissingBlob
from htpflow.engine.execution.executor import Executor
from htpflow.engine.job import Stale, TaskJob
from htpflow.engine.outputs import GATE, Contents, OutputFolder
from htpflow.engine.records import Attempt, Records
from htpflow.engine.result import Result, gate_report
from htpflow.engine.sources import Sources
from htpflow.engine.store import Store
from htpflow.engine.task import Task, with_needs
from htpflow.errors import HtpflowError, InputError, ToolError, explain
from htpflow.text import json_bytes

T = TypeVar("T")
_USAGE = {None: "local_hits", "other run": "local_hits", "shared": "shared_hits", "ran": "misses"}


class Session:
    """Evaluates and builds the tasks of one run.

    Args:
        strict: A gate that warns counts as failed.
    """

    def __init__(self, tasks: Iterable[Task], store: Store, build: Path, *, strict: bool = False) -> None:
        self.store = store
        self.sources = Sources(store.digests)
        self.tasks: dict[str, Task] = {}
        self.groups: dict[str, list[Task]] = {}
        self.outputs: dict[str, OutputFolder] = {}
        self._build = build
        self.add(tasks)
        self.results: dict[str, Result] = {}
        self.head_starts: dict[str, tuple[Attempt, float]] = {}
        self.redone: set[str] = set()  # Tasks that were put in place again after a record was dropped
        self._failing = {"fail", "warn"} if strict else {"fail"}
        self._records = Records(store, self.sources)
        self._rebuilding = threading.Lock()
        self._drops_handled = 0

    def add(self, tasks: Iterable[Task]) -> dict[str, Task]:
        """Add the tasks of new groups, even while others are building. Returns them with their needs."""
        added = with_needs(tasks)
        for task in added.values():
            if task.group not in self.groups:
                self.outputs[task.group] = OutputFolder(self._build / task.group, self.store)
            self.groups.setdefault(task.group, []).append(task)
        self.tasks = self.tasks | added  # A new dict, since another thread may be iterating over the old one
        return added

    def ask_shared_caches(self) -> None:
        """Let `probe` look in the shared caches too, without uploading. For a session that builds nothing."""
        self._records.ask_shared = True
        for cache in self.store.shared.values():
            cache.stop_writing()

    def probe(self, task: Task) -> Result:
        """The task's status, found without running anything or touching the build folder."""
        if task.name not in self.results:
            try:
                result = self._waiting(task) or self._evaluate(task, self.job(group=task.group))
            except MissingBlob:
                result = Result(task, "stale")
            self.results[task.name] = result
        return self.results[task.name]

    def lacks_records(self, task: Task) -> bool:
        """Whether any of its Actions has to run. The gates that it awaits need not be judged yet."""
        with suppress(Exception):
            task.make(self.job(group=task.group))
            return False
        return True

    def start_ahead(self, task: Task, executor: Executor, *, force: bool = False) -> None:
        """Run its Actions early, unless a gate that it awaits fails. Only `build` puts the files in place."""
        started, attempt = time.perf_counter(), Attempt(executor, force)

        def obtain(action: Action) -> Record | Failure | None:
            if self.is_barred(task):
                return None
            if isinstance(outcome := self._records.obtain(action, task.group, attempt), Failure):
                attempt.failures[action.key] = outcome
            return outcome

        with suppress(Exception):  # `build` will hit the same error, and recover from it or report it.
            task.make(replace(self.job(group=task.group), obtain=obtain))
        self.head_starts[task.name] = attempt, time.perf_counter() - started

    def is_barred(self, task: Task) -> bool:
        """Whether a gate that it awaits has failed."""
        return any(self.probe(gate).status in ("failed", "blocked") for gate in task.awaits())

    def build(self, task: Task, executor: Executor, *, force: bool = False) -> Result:
        """Run what has no record, or everything with `force`, and put the files in place."""
        attempt, spent = self.head_starts.pop(task.name, (Attempt(executor, force), 0))
        started = time.perf_counter() - spent
        try:
            result = self.recovering(lambda: self._build_once(task, attempt), attempt)
        except (HtpflowError, OSError) as error:
            result = Result(task, "failed", error=explain(error))
        origins = set(attempt.origins.values())
        if origins and result.usable:
            result = replace(result, status="ran" if "ran" in origins else "restored")
        if origins or result.status == "restored":
            keys = (*(action.key for action in result.actions), *attempt.origins)
            self.store.usage.count({key: _USAGE[attempt.origins.get(key)] for key in keys})
        result = replace(result, seconds=time.perf_counter() - started, shared="shared" in origins)
        self.results[task.name] = result
        return result

    def job(self, *, group: str = "", attempt: Attempt | None = None) -> TaskJob:
        """A Job for the task. Without an `attempt`, it runs nothing."""

        records = self._records

        def obtain(action: Action) -> Record | Failure | None:
            return records.obtain(action, group, attempt) if attempt else records.look_up(action, group)

        job = TaskJob(self.store, self.sources, lambda task: self.probe(task).made, obtain, group)
        return replace(job, remote_hits=records.remote_hits, distrust_remote=bool(records.dropped))

    def pin(self, group: str) -> None:
        """Pin the results that the group's tasks need now, so that pruning keeps them."""
        results = [self.probe(task) for task in self.groups[group]]
        actions = (action for result in results for action in result.actions)
        self.store.pin(self.outputs[group].folder, actions, complete=all(each.made for each in results))

    def recovering(self, work: Callable[[], T], attempt: Attempt) -> T:
        """Call `work()`, and repeat it whenever a record had to be dropped.

        A remote hit's blobs are downloaded lazily, so it can prove unusable after tasks have built on it. Its
        Action then runs here and may give other bytes, so the finished tasks are evaluated again first.
        """
        while True:
            drops = len(self._records.dropped)
            try:
                if self._rebuild_finished(attempt, drops):
                    result = work()
                    if drops == len(self._records.dropped):
                        return result
            except MissingBlob as missing:
                self._records.drop_naming(missing.file)
                if drops == len(self._records.dropped):
                    raise

    def _rebuild_finished(self, attempt: Attempt, drops: int) -> bool:
        """Evaluate the finished tasks again. Returns False if more records were dropped meanwhile."""
        with self._rebuilding:
            for name, task in self.tasks.items() if drops > self._drops_handled else ():
                if name in self.results and self.results[name].usable:
                    result = self._build_once(task, replace(attempt, force=False))
                    if drops != len(self._records.dropped):
                        return False
                    self.results[name] = result
                    self.redone.add(name)
                    if not result.usable:
                        raise result.error or ToolError(f"{name} fails when built here. Run again.")
            self._drops_handled = max(drops, self._drops_handled)
        return True

    def _build_once(self, task: Task, attempt: Attempt) -> Result:
        result = self.probe(task)
        if result.waits_for:
            result = replace(result, status="failed", error=InputError(f"build {result.waits_for} first."))
        elif attempt.force or result.made is None or self._records.dropped:
            result = self._evaluate(task, self.job(group=task.group, attempt=attempt))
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
            expected = isinstance(exception, HtpflowError | OSError | MemoryError)
            if not expected and self._drop_remote_hits(task, job):
                return Result(task, "stale")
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

    def _drop_remote_hits(self, task: Task, job: TaskJob) -> bool:
        """Drop the remote records of a task that raised unexpectedly, since they may be the cause."""
        earlier = (self.probe(need).actions for need in with_needs(task.needs()).values())
        return self._records.drop_remote_hits(chain(*earlier, job.actions))
