"""The Job that a task is given: one that only looks in the store, or one that may run Actions."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from htpflow.engine.action import Action, Failure, File, Json, Record
from htpflow.engine.digests import digest_json
from htpflow.engine.identity import code_digest
from htpflow.engine.sources import Sources
from htpflow.engine.store import Store
from htpflow.engine.task import Made, Task


class Stale(Exception):
    """Leaves `Task.make` at the first Action that would have to run."""


class _Elsewhere(BaseException):
    """Leaves the `compute` of `remember` before it downloads a blob. No `except Exception` may stop it."""


@dataclass
class TaskJob:
    """`obtain` gives an Action's outcome, or None when it has none and may not run.

    Attributes:
        group: The task's, which decides its shared cache.
        wary: Do not rely on what other machines have remembered.
    """

    store: Store
    sources: Sources
    upstream: Callable[[Task], Made | None]
    obtain: Callable[[Action], Record | Failure | None]
    group: str = ""
    wary: bool = False
    actions: list[Action] = field(default_factory=list)
    failure: Failure | None = None
    _opened: list[File] = field(default_factory=list)
    _fetching: bool = True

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
        if not (self._fetching or file.source or self.store.holds(file)):
            raise _Elsewhere
        return self.store.path(file)

    def put(self, data: bytes) -> File:
        return self.store.put(data)

    def remember(self, key: Json, compute: Callable[[], Json]) -> Json:
        """What was learnt from blobs alone is shared, so that others need not download them to learn it."""
        name, cache = digest_json([code_digest(), key]), self.store.shared.get(self.group)

        def learn() -> Json:
            if cache and not self.wary:
                with suppress(_Elsewhere):
                    return self._computed(compute, fetching=False)
                with suppress(KeyError):
                    return {"value": cache.note(name), "from_blobs": True}
            return self._computed(compute, fetching=True)

        note = self.store.remember(["job", key], learn, again=self.wary)
        if cache and note["from_blobs"]:
            cache.offer_note(name, note["value"])
        return note["value"]

    def _computed(self, compute: Callable[[], Json], *, fetching: bool) -> Json:
        start, before, self._fetching = len(self._opened), self._fetching, fetching
        try:
            value = compute()
        finally:
            self._fetching = before
        self.sources.confirm(self._opened)
        opened = self._opened[start:]
        return {"value": value, "from_blobs": bool(opened) and not any(file.source for file in opened)}
