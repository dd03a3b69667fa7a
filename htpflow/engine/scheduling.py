"""Schedules tasks with doit. A task has no `file_dep`: its one `uptodate` callable asks the store."""

import fnmatch
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, Protocol

from doit.control import TaskControl
from doit.dependency import Dependency, SqliteDB
from doit.exceptions import BaseFail, TaskError, TaskFailed
from doit.reporter import ZeroReporter
from doit.runner import MThreadRunner
from doit.task import dict_to_task

from htpflow.engine.result import Result
from htpflow.engine.task import Task
from htpflow.errors import InputError, did_you_mean

IN_MEMORY = ":memory:"
# Otherwise doit swaps sys.stdout around each action, and actions that overlap in threads never swap it back.
QUIET = {"io": {"capture": False}, "verbosity": 0}


class Builder(Protocol):
    def is_current(self, task: Task) -> bool: ...

    def why(self, task: Task) -> str: ...

    def build(self, task: Task) -> Result: ...

    def can_start_ahead(self, task: Task) -> bool: ...

    def start_ahead(self, task: Task) -> None: ...


def prefixes(name: str) -> Iterator[str]:
    """The prefixes of a task's name: `net@w4:context:SM8650` has `net`, `net@w4` and `net@w4:context`."""
    words = name.split(":")
    if "@" in words[0]:
        yield words[0].partition("@")[0]
    for length in range(1, len(words)):
        yield ":".join(words[:length])


def members(tasks: Iterable[str]) -> dict[str, list[str]]:
    """The tasks that each name selects. Every prefix of a task's name is a name too."""
    found: dict[str, list[str]] = {}
    for name in tasks:
        for each in (*prefixes(name), name):
            found.setdefault(each, []).append(name)
    return found


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """Select tasks as doit does, except that a pattern which matches nothing is an error."""
    found = fnmatch.filter(names, pattern) if "*" in pattern else [name for name in names if name == pattern]
    if not found:
        raise InputError(
            f"no task matches {pattern!r}.{did_you_mean(pattern, names)} `doit list` shows them."
        )
    return found


def doit_tasks(
    tasks: Mapping[str, Task], builder: Builder, escaped: list[Exception]
) -> Iterator[dict[str, Any]]:
    """The tasks as doit's.

    Exceptions go into `escaped` for the caller to raise, since doit would swallow them.
    """
    for name, within in members(tasks).items():
        if task := tasks.get(name):
            needs = [need.name for need in task.needs()]
            if task.awaits():
                ahead = _head_start(builder, task)
                needs.append(ahead["name"])
                yield ahead
            yield {
                "name": name,
                "actions": [_action(builder, task, escaped)],
                "uptodate": [_IsCurrent(builder, [task])],
                "task_dep": needs,
                **QUIET,
            }
        else:
            current = _IsCurrent(builder, [tasks[member] for member in within])
            yield {"name": name, "actions": None, "uptodate": [current], "task_dep": within}


def schedule(tasks: Mapping[str, Task], builder: Builder, *, jobs: int, keep_going: bool) -> None:
    """Run the tasks in dependency order, as `doit` would."""
    escaped: list[Exception] = []
    control = TaskControl([dict_to_task(it) for it in doit_tasks(tasks, builder, escaped) if it["actions"]])
    control.process(list(tasks))
    state = Dependency(SqliteDB, IN_MEMORY)
    runner = MThreadRunner(state, ZeroReporter(sys.stderr, {}), continue_=keep_going, num_process=jobs)
    runner.run_all(control.task_dispatcher())
    if escaped:
        raise escaped[0]


def head_start_name(task: Task) -> str:
    """The name of the hidden task that starts a task's Actions early.

    Its underscore keeps it out of `doit list`.
    """
    return f"_ahead:{task.name}"


def _head_start(builder: Builder, task: Task) -> dict[str, Any]:
    """A hidden task that runs `task`'s Actions early, in parallel with the tasks whose gates it waits for."""
    awaited = {gate.name for gate in task.awaits()}
    needs = (need.name for each in (task, *task.awaits()) for need in each.needs())
    return {
        "name": head_start_name(task),
        "actions": [lambda: builder.start_ahead(task)],
        "uptodate": [lambda: not builder.can_start_ahead(task)],
        "task_dep": [name for name in dict.fromkeys(needs) if name not in awaited],
        **QUIET,
    }


def _action(builder: Builder, task: Task, escaped: list[Exception]) -> Callable[[], BaseFail | None]:
    def build() -> BaseFail | None:
        try:
            result = builder.build(task)
        except Exception as exception:
            escaped.append(exception)
            return TaskError(str(exception), report=False)
        if result.error:
            return TaskError(str(result.error), report=False)
        return None if result.usable else TaskFailed("its gate failed", report=False)

    return build


class _IsCurrent:
    def __init__(self, builder: Builder, tasks: list[Task]) -> None:
        self._builder, self._tasks = builder, tasks

    def __call__(self) -> bool:
        return all(map(self._builder.is_current, self._tasks))

    def __repr__(self) -> str:
        """`doit info` prints this as the reason."""
        stale = (task for task in self._tasks if not self._builder.is_current(task))
        reasons = (f"{task.name}: {self._builder.why(task) or 'its gate fails'}" for task in stale)
        return next(reasons, "up to date")
