"""One run's view of a set of tasks: where each stands, and how to bring it up to date."""

import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from htpflow.checks import worst
from htpflow.engine.action import Action, Failure, Record
from htpflow.engine.executor import Executor
from htpflow.engine.job import Stale, TaskJob
from htpflow.engine.result import Result, gate_report, json_bytes
from htpflow.engine.shelf import GATE, Contents, Shelf
from htpflow.engine.sources import Sources
from htpflow.engine.store import Store
from htpflow.engine.task import Task, with_needs
from htpflow.errors import HtpflowError, InputError, explain


class Session:
    """
    Args:
        strict: A gate that warns counts as failed.
    """

    def __init__(self, tasks: Iterable[Task], store: Store, build: Path, *, strict: bool = False) -> None:
        self.tasks = with_needs(tasks)
        self.store = store
        self.sources = Sources(store.hashes)
        self.groups: dict[str, list[Task]] = {}
        for task in self.tasks.values():
            self.groups.setdefault(task.group, []).append(task)
        self.shelves = {group: Shelf(build / group, store) for group in self.groups}
        self.results: dict[str, Result] = {}
        self._failing = {"fail", "warn"} if strict else {"fail"}
        self._records: dict[str, Record] = {}
        self._forced: dict[str, threading.Lock] = {}

    def probe(self, task: Task) -> Result:
        """Where the task stands, with nothing run and nothing put in the build folder."""
        if task.name not in self.results:
            self.results[task.name] = self._waiting(task) or self._evaluate(task, self._look_up)
        return self.results[task.name]

    def build(self, task: Task, executor: Executor, *, force: bool = False) -> Result:
        """Run what has no record, or everything with `force`, and put the files in place."""
        started = time.perf_counter()
        ran: list[Action] = []

        def obtain(action: Action) -> Record | Failure:
            # Tasks that share an Action force it once between them.
            mine = threading.Lock()
            with self._forced.setdefault(action.key, mine):
                forcing = force and self._forced[action.key] is mine
                if not forcing and (record := self._look_up(action)):
                    return record
                outcome, did_run = executor.execute(
                    action, force=forcing, confirm_inputs=lambda: self.sources.confirm(action.inputs.values())
                )
                if isinstance(outcome, Record):
                    self._records[action.key] = outcome
            if did_run:
                ran.append(action)
            return outcome

        result = self.probe(task)
        if result.waits_for:
            result = replace(result, status="failed", error=InputError(f"build {result.waits_for} first."))
        elif force or result.made is None:
            result = self._evaluate(task, obtain)
        if ran and result.usable:
            result = replace(result, status="ran")
        try:
            self.shelves[task.group].show(result.contents)
        except OSError as error:
            result = Result(task, "failed", error=result.error or explain(error))
        self.results[task.name] = result = replace(result, seconds=time.perf_counter() - started)
        return result

    def job(self, obtain: Callable[[Action], Record | Failure | None] | None = None) -> TaskJob:
        return TaskJob(self.store, self.sources, lambda task: self.probe(task).made, obtain or self._look_up)

    def _look_up(self, action: Action) -> Record | None:
        if action.key not in self._records and (record := self.store.find(action.key)):
            self._records[action.key] = record
        return self._records.get(action.key)

    def _waiting(self, task: Task) -> Result | None:
        unusable = [result for need in task.needs() if not (result := self.probe(need)).usable]
        if not unusable:
            return None
        first = min(unusable, key=lambda result: result.status == "stale")
        status = "stale" if first.status == "stale" else "blocked"
        return Result(task, status, waits_for=first.waits_for or first.task.name)  # type: ignore[arg-type]

    def _evaluate(self, task: Task, obtain: Callable[[Action], Record | Failure | None]) -> Result:
        job = self.job(obtain)
        try:
            made = task.make(job)
            checks = tuple(task.check(made))
            files: Contents = {**made.files, GATE: json_bytes(gate_report(task, made, checks))}
        except Stale:
            return Result(task, "stale", actions=tuple(job.actions))
        except Exception as exception:
            if os.environ.get("HTPFLOW_TRACEBACK") and not isinstance(exception, HtpflowError):
                raise
            log = job.failure.log if job.failure else None
            contents = {f"{task.folder}/error.log": log} if log and log.size else {}
            return Result(
                task, "failed", contents=contents, actions=tuple(job.actions), error=explain(exception)
            )
        shown = {f"{task.folder}/{name}": content for name, content in files.items()}
        outdated = tuple(self.shelves[task.group].outdated(shown))
        result = Result(task, "fresh", made, checks, shown, outdated, tuple(job.actions))
        if worst(checks) in self._failing:
            return replace(result, status="failed")
        return result if result.artifacts_in_place else replace(result, status="restored")
