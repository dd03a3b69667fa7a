"""Pipelines as the tasks of a dodo.py."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from doit import Globals
from doit.reporter import ConsoleReporter
from doit.runner import ERROR

from htpflow.engine.execution.admission import usable_cores
from htpflow.engine.outputs import MANIFEST, REPORT
from htpflow.engine.scheduling import DOIT_SETTINGS, doit_tasks, matching, members
from htpflow.engine.store import Store, default_root
from htpflow.errors import InputError, explain
from htpflow.report.progress import Progress, print_any_name, print_error
from htpflow.runs.closing import print_closing
from htpflow.runs.doit_command import DoitCommand
from htpflow.runs.executors import executor_for
from htpflow.runs.options import Options
from htpflow.runs.run import Run
from htpflow.runs.signals import exit_on_signals
from htpflow.spec.load import load_specs


class Pipelines:
    """The specs in some files or folders, as doit tasks. A whole dodo.py:

    from htpflow import Pipelines

    pipelines = Pipelines("pipelines")
    DOIT_CONFIG = pipelines.doit_config()
    """

    def __init__(self, *specs: str | os.PathLike[str]) -> None:
        self._specs = [Path(spec) for spec in specs or ["pipelines"]]
        self._command = DoitCommand.parse(sys.argv[1:])
        self._escaped: list[Exception] = []
        # doit looks for this on every name in the dodo.py. On the class, it would find it twice.
        self.create_doit_tasks = self._create_doit_tasks

    def doit_config(self) -> dict[str, Any]:
        """Threads on all cores, no state of doit's own, and the pipelines that a bare `doit` builds."""
        with _plain_errors():
            pipelines = self._run.pipelines.values()
        return DOIT_SETTINGS | {
            "num_process": self._run.options.jobs,
            "reporter": _Reporter,
            "default_tasks": [pipeline.name for pipeline in pipelines if pipeline.by_default],
        }

    @cached_property
    def _run(self) -> Run:
        if self._command.processes:
            raise InputError("leave out `-P process`: htpflow gives each tool a process of its own.")
        exit_on_signals()
        print_any_name()
        store = Store(default_root())
        pipelines = load_specs(self._specs, store.remember)
        jobs = self._command.jobs
        options = Options(usable_cores() if jobs is None else max(jobs, 1), force=self._command.always)
        return Run(pipelines, store, executor_for(store, pipelines), options, Progress(sys.stdout))

    def _create_doit_tasks(self) -> Iterator[dict[str, Any]]:
        with _plain_errors():
            run = self._run
            names = members(run.tasks)
            self._refuse_unknown(names)
        self._take_over_state(names)
        for task in doit_tasks(run.tasks, run, self._escaped):
            name = task.pop("name")
            # The stem of a matrix has no folder of its own.
            groups = dict.fromkeys(run.tasks[member].group for member in names.get(name, ()))
            clean = [_Clean(run.options.build / group, name.split(":")[1:]) for group in groups]
            yield task | {"basename": name, "clean": clean, "meta": {"htpflow": True}}

    def _refuse_unknown(self, names: dict[str, list[str]]) -> None:
        """doit itself ignores a pattern without a match, and takes `a=b` for a variable."""
        stems = {name.partition(":")[0] for name in names}
        own_tasks = any(
            name.startswith("task_") for name in vars(sys.modules.get(self._command.dodo_module, sys))
        )
        for name in self._command.names:
            if name.partition(":")[0] in stems or not (own_tasks or "=" in name):
                matching(name, names)

    def _take_over_state(self, names: dict[str, list[str]]) -> None:
        """The store hears when doit's database forgets a task, or closes. The dodo's own tasks need both."""
        state = Globals.dep_manager
        if self._command.name in ("forget", "clean"):
            state.remove = _both(state.remove, lambda name: self._forget(names.get(name, [])))
            state.remove_all = _both(state.remove_all, lambda: self._forget(list(self._run.tasks)))
        elif self._command.name == "run":
            state.close = _both(state.close, self._finish)

    def _finish(self) -> None:
        interrupted = sys.exception() is not None
        self._run.stop()
        with _plain_errors():
            selected = members(self._run.tasks)
            asked = self._command.names or self.doit_config()["default_tasks"]
            chosen = (
                match
                for name in asked
                if "*" in name or name in selected
                for match in matching(name, selected)
            )
            results = self._run.finish(self._run.tasks[task] for name in chosen for task in selected[name])
            if self._escaped:
                raise self._escaped[0]
            if not interrupted:
                print_closing(self._run, results, sys.stdout)
            # doit saw these tasks succeed, before an edit overtook them.
            if any(
                result.error and result is not self._run.built.get(result.task.name) for result in results
            ):
                raise SystemExit(ERROR)

    def _forget(self, names: list[str]) -> None:
        session = self._run.session
        for task in self._run.tasks.values():
            session.probe(task)  # A task's keys follow from the records before it, so look first.
        for name in names:
            for action in session.results[name].actions:
                session.store.forget(action)


def _both(first: Callable[..., None], second: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: str) -> None:
        first(*arguments)
        second(*arguments)

    return call


@dataclass(frozen=True)
class _Clean:
    pipeline: Path
    within: list[str]

    def __call__(self, dryrun: bool) -> None:
        folder = self.pipeline.joinpath(*self.within)
        if folder.is_dir() and not dryrun:
            for name in (MANIFEST, REPORT):
                (self.pipeline / name).unlink(missing_ok=True)
            shutil.rmtree(folder)

    def __repr__(self) -> str:
        """`doit clean` prints this without its first character."""
        return f" remove {self.pipeline.joinpath(*self.within)}"


class _Reporter(ConsoleReporter):  # type: ignore[misc]
    """Reports the dodo.py's other tasks as doit does. Ours report themselves."""

    def execute_task(self, task: Any) -> None:
        if not _is_ours(task):
            super().execute_task(task)

    def skip_uptodate(self, task: Any) -> None:
        if not _is_ours(task):
            super().skip_uptodate(task)

    def add_failure(self, task: Any, fail: Any) -> None:
        if not _is_ours(task):
            super().add_failure(task, fail)


def _is_ours(task: Any) -> bool:
    return bool(task.meta and task.meta.get("htpflow"))


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # As in `doit | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise SystemExit(141) from None
    except Exception as exception:
        if os.environ.get("HTPFLOW_TRACEBACK"):
            raise
        error = explain(exception)
        print_error(error)
        raise SystemExit(error.exit_code) from None
