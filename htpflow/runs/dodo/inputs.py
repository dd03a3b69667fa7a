"""Makes each stage depend on the tasks that write its inputs, so that it reads no file before it is made."""

import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from htpflow.engine.action import File
from htpflow.engine.cache.digest_cache import DigestCache
from htpflow.engine.scheduling import head_start_name
from htpflow.engine.session import Session
from htpflow.engine.sources import Sources
from htpflow.engine.task import Task
from htpflow.errors import InputError
from htpflow.runs.dodo.graph import Graph, hidden_name
from htpflow.stages.plan import declared_inputs
from htpflow.stages.stage import Stage


@dataclass(frozen=True)
class InputEdges:
    """Adds those dependencies.

    `stages_for` gives htpflow's tasks that make a file, since one pipeline may read another's artifact.
    """

    graph: Graph
    session: Session
    stages_for: Callable[[Path], list[str]]

    def add(self, stages: Collection[Task]) -> None:
        waits = {stage.name: self._waits(stage) for stage in stages if isinstance(stage, Stage)}
        for stage in stages:
            # A task that starts early probes these tasks, so it must wait for their inputs too.
            for gate in stage.awaits():
                self.graph.tasks[head_start_name(stage)].task_dep += waits[gate.name]

    def _waits(self, stage: Stage) -> list[str]:
        """Gives the stage its dependencies, and returns them."""
        graph, inputs, name = self.graph, declared_inputs(stage), hidden_name("inputs", stage.name)

        def declared() -> list[str]:
            return self._acyclic(stage, (maker for path in inputs for maker in self._makers(path)))

        def more() -> list[str]:
            return [*declared(), *self._indirect(stage, graph.tasks[name].task_dep)]

        task, waits = graph.tasks[stage.name], declared()
        if inputs and graph.running and graph.own:
            waits.append(graph.placeholder(name, [*task.task_dep, *waits], more, repeat=True))
        task.task_dep += waits
        return waits

    def _makers(self, path: Path) -> Iterator[str]:
        """The tasks that write a path.

        It may be a file, a folder or a glob, and a target may be a file or a folder.
        """
        real = self.graph.real(path)
        yield from (name for target, name in self.graph.targets.items() if _overlaps(target, real))
        yield from self.stages_for(path)
        for task in self.graph.own.values():
            regex = task.loader and task.loader.target_regex
            if regex and any(re.match(regex, each) for each in (os.path.relpath(path), str(real))):
                yield task.name

    def _indirect(self, stage: Stage, finished: Collection[str]) -> list[str]:
        """The next task to wait for because an input names its target, as a model names its weight files."""

        def unfinished(path: Path) -> list[str]:
            real = Path(os.path.realpath(path))
            makers = (self.graph.targets.get(each) for each in (real, *real.parents))
            return self._acyclic(stage, (name for name in makers if name and name not in finished))

        sources = _GuardedSources(self.session.store.digests, unfinished)
        if any(name not in finished for name in self.graph.targets.values()):
            with suppress(Exception):  # The stage itself reports what is wrong with its inputs.
                stage.causes(replace(self.session.job(group=stage.group), sources=sources))
        return sources.makers

    def _acyclic(self, stage: Task, makers: Iterable[str]) -> list[str]:
        """Drop the tasks that need the stage itself, such as one that copies a profile to its baseline."""
        return [name for name in dict.fromkeys(makers) if stage.name not in self.graph.closure([name])]


class _GuardedSources(Sources):
    """Stops before the first file that a task has yet to make, and notes that task in `makers`."""

    def __init__(self, digests: DigestCache, unfinished: Callable[[Path], list[str]]) -> None:
        super().__init__(digests)
        self.makers: list[str] = []
        self._unfinished = unfinished

    def file(self, path: Path) -> File:
        if makers := self._unfinished(path):
            self.makers += makers
            raise InputError(f"{path} is not made yet.")
        return super().file(path)


def _overlaps(target: Path, pattern: Path) -> bool:
    """Whether one of them is the other, or lies inside it."""
    for part, wanted in zip(target.parts, pattern.parts, strict=False):
        if wanted == "**":
            return not target.suffix or fnmatchcase(target.name, pattern.name)
        if part != wanted and not fnmatchcase(part, wanted):
            return False
    return True
