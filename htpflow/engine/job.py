"""The Job that a task is given: one that only looks in the store, or one that may run Actions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from htpflow.engine.action import Action, Failure, File, Json, Record
from htpflow.engine.sources import Sources
from htpflow.engine.store import Store
from htpflow.engine.task import Made, Task


class Stale(Exception):
    """Leaves `Task.make` at the first Action that would have to run."""


@dataclass
class TaskJob:
    """`obtain` gives an Action's outcome, or None when it has none and may not run."""

    store: Store
    sources: Sources
    upstream: Callable[[Task], Made | None]
    obtain: Callable[[Action], Record | Failure | None]
    actions: list[Action] = field(default_factory=list)
    failure: Failure | None = None
    _opened: list[File] = field(default_factory=list)

    def made(self, task: Task) -> Made:
        if (made := self.upstream(task)) is None:
            raise Stale
        return made

    def source(self, path: Path) -> File:
        return self.sources.file(path)

    def run(self, action: Action) -> Record:
        self.actions.append(action)
        outcome = self.obtain(action)
        if outcome is None:
            raise Stale
        if isinstance(outcome, Failure):
            self.failure = outcome
            raise outcome.error
        return outcome

    def path(self, file: File) -> Path:
        self._opened.append(file)
        return self.store.path(file)

    def put(self, data: bytes) -> File:
        return self.store.put(data)

    def remember(self, key: Json, compute: Callable[[], Json]) -> Json:
        def from_unchanged_files() -> Json:
            value = compute()
            self.sources.confirm(self._opened)
            return value

        return self.store.remember(key, from_unchanged_files)
