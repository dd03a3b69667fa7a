"""The doit tasks of one command: the dodo.py's own, and htpflow's.

Some edges are known only while doit runs: a generated spec's stages, or the weight files that an exported
model names. A hidden placeholder task stands for them, and gains dependencies once its earlier ones have run.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote

from doit.exceptions import TaskError
from doit.task import DelayedLoader
from doit.task import Task as DoitTask

from htpflow.engine.scheduling import QUIET
from htpflow.errors import HtpflowError, InputError

_META = {"htpflow": True}


def is_ours(task: DoitTask) -> bool:
    return task.meta is _META


def hidden_name(kind: str, subject: str | Path) -> str:
    """The name of a hidden task.

    Its underscore keeps it out of `doit list`. doit allows no `=` or `*` in a name.
    """
    return f"_{kind}:{quote(os.fsencode(subject), safe=':/@')}"


class Graph:
    """The task graph of one doit command. "Own" tasks are those that the dodo.py defines.

    Attributes:
        running: doit will run tasks with their dependencies, and not only list, clean or forget them.
        own: The dodo.py's own tasks, by name. `tasks` has htpflow's too.
        targets: The own task that makes each file, by the file's real path.
        foreseen: For a placeholder, the tasks that it would stand for if it were resolved now.
        on_new_task: Tells doit of a task that is added during the run.
    """

    def __init__(self, own: Sequence[DoitTask], *, running: bool) -> None:
        self.running = running
        self.own: dict[str, DoitTask] = {}
        self.tasks: dict[str, DoitTask] = {}
        self.targets: dict[Path, str] = {}
        self.foreseen: dict[str, Callable[[], list[str]]] = {}
        self.on_new_task: Callable[[DoitTask], None] = lambda task: None
        self.real = cache(lambda path: Path(os.path.realpath(path)))
        for task in own:
            if task.name in self.own:
                raise InputError(f"two tasks are called {task.name}. Rename one.")
            self.add_own(task)

    def add_own(self, task: DoitTask) -> None:
        self.own[task.name] = self.tasks[task.name] = task
        self.targets |= {self.real(target): task.name for target in task.targets}

    def add(self, name: str, actions: list[Any] | None = None, **fields: Any) -> str:
        self.tasks[name] = task = DoitTask(name, actions, **fields, meta=_META)
        self.on_new_task(task)
        return name

    def maker(self, file: str | Path) -> str | None:
        return self.targets.get(self.real(file))

    def placeholder(
        self, name: str, after: list[str], more: Callable[[], list[str]], *, repeat: bool = False
    ) -> str:
        """Add a task that, once the tasks `after` have run, also depends on those that `more` gives.

        It fails if `more` raises. With `repeat`, `more` is asked again until it gives nothing new.
        """

        def create() -> DoitTask:
            try:
                added = [each for each in more() if each not in after]
            except HtpflowError as error:
                failure = TaskError(str(error), report=False)
                return self.tasks[self.add(name, [lambda: failure], **QUIET)]
            if added and repeat:
                return self.tasks[self.placeholder(name, [*after, *added], more, repeat=True)]
            return self.tasks[self.add(name, task_dep=[*after, *added])]

        # The regular expression matches nothing, so `--auto-delayed-regex` never creates the task early.
        return self.add(name, task_dep=after, loader=DelayedLoader(create, target_regex="(?!)"))

    def closure(self, names: Iterable[str], *, required_only: bool = False) -> dict[str, DoitTask]:
        """The tasks that these names, patterns or targets lead to.

        Args:
            required_only: For after a run. Leaves out setup tasks, which run only if their task is stale.
        """
        found: dict[str, DoitTask] = {}
        waiting = list(names)
        while waiting:
            if (name := waiting.pop()) in found:
                continue
            if task := self.tasks.get(name):
                found[name] = task
                waiting += task.task_dep if required_only else self._dependencies(task)
            elif "*" in name:
                waiting += (each for each in self.tasks if fnmatchcase(each, name))
            elif maker := self.maker(name):
                waiting.append(maker)
        return found

    def _dependencies(self, task: DoitTask) -> Iterator[str]:
        yield from (*task.task_dep, *task.wild_dep, *task.setup_tasks, *task.calc_dep)
        yield from filter(None, map(self.maker, task.file_dep))
        yield from self.foreseen.get(task.name, list)()
