"""Pipelines as the tasks of a dodo.py."""

import inspect
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from doit.cmd_base import DoitCmdBase
from doit.reporter import ConsoleReporter
from doit.runner import ERROR

from htpflow.engine.outputs import MANIFEST, REPORT
from htpflow.engine.scheduling import DOIT_SETTINGS, doit_tasks, matching, members
from htpflow.errors import InputError
from htpflow.report.progress import exit_code, print_any_name
from htpflow.runs.run import Run
from htpflow.runs.signals import exit_on_signals
from htpflow.runs.summary import print_summary
from htpflow.runs.workspace import Options, Workspace


class Pipelines:
    """The specs in some files or folders, as doit tasks. A whole dodo.py:

    from htpflow import Pipelines

    pipelines = Pipelines("pipelines")
    DOIT_CONFIG = pipelines.doit_config()
    """

    def __init__(self, *specs: str | os.PathLike[str]) -> None:
        self._specs = [Path(spec) for spec in specs or ["pipelines"]]
        self._escaped: list[Exception] = []
        # doit looks for this on every name in the dodo.py. On the class, it would find it twice.
        self.create_doit_tasks = self._create_doit_tasks

    def doit_config(self) -> dict[str, Any]:
        """Threads on all cores, no state of doit's own, and the pipelines that a bare `doit` builds."""
        with _plain_errors():
            defaults = [each.name for each in self._workspace.load(self._specs) if each.by_default]
        return DOIT_SETTINGS | {
            "num_process": Options().jobs,
            "reporter": _Reporter,
            "default_tasks": defaults,
        }

    @cached_property
    def _workspace(self) -> Workspace:
        exit_on_signals()
        print_any_name()
        return Workspace()

    def _create_doit_tasks(self) -> Iterator[dict[str, Any]]:
        command, params = _running_command()
        with _plain_errors():
            if params.get("num_process") and params.get("par_type") == "process":
                raise InputError("leave out `-P process`: htpflow gives each tool a process of its own.")
            self._workspace.options = Options(params.get("num_process") or 1, params.get("always", False))
            self._run = run = Run(self._workspace, self._workspace.load(self._specs))
            names = members(run.tasks)
            if command:
                _refuse_unknown(command, names)
                self._take_over_state(command, names)
        for task in doit_tasks(run.tasks, run, self._escaped):
            name = task.pop("name")
            # The stem of a matrix has no folder of its own.
            groups = dict.fromkeys(run.tasks[member].group for member in names.get(name, ()))
            clean = [_Clean(run.options.build / group, name.split(":")[1:]) for group in groups]
            yield task | {"basename": name, "clean": clean, "meta": {"htpflow": True}}

    def _take_over_state(self, command: Any, names: dict[str, list[str]]) -> None:
        """Tell the store when doit's database forgets a task, or closes."""
        state = command.dep_manager
        if command.name in ("forget", "clean"):
            state.remove = _both(state.remove, lambda name: self._forget(names.get(name, [])))
            state.remove_all = _both(state.remove_all, lambda: self._forget(list(self._run.tasks)))
        elif command.name == "run":
            state.close = _both(state.close, lambda: self._finish(command.control.selected_tasks, names))

    def _finish(self, selected: list[str], names: dict[str, list[str]]) -> None:
        interrupted = sys.exception() is not None
        self._run.stop()
        with _plain_errors():
            chosen = (task for name in selected for task in names.get(name, ()))
            results = self._run.finish(self._run.tasks[task] for task in chosen)
            if self._escaped:
                raise self._escaped[0]
            if not interrupted:
                print_summary(self._run, results, sys.stdout)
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


def _running_command() -> tuple[Any, dict[str, Any]]:
    """The doit command that is loading tasks, and its options. doit passes neither to a dodo.py."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not DoitCmdBase.execute.__code__:
        frame = frame.f_back
    return (frame.f_locals["self"], frame.f_locals["params"]) if frame else (None, {})


def _refuse_unknown(command: Any, names: dict[str, list[str]]) -> None:
    """doit itself ignores a pattern without a match, and takes `a=b` for a variable."""
    stems = {name.partition(":")[0] for name in names}
    own_tasks = any(name.startswith("task_") for name in command.loader.namespace)
    for name in (*(command.sel_tasks or ()), *(word for word in sys.argv if "=" in word)):
        if name.partition(":")[0] in stems or not (own_tasks or "=" in name):
            matching(name, names)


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
    except Exception as exception:
        raise SystemExit(exit_code(exception)) from None
