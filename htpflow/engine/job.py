"""The Job that a task is given: one that only looks in the store, or one that may run Actions."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from htpflow.engine.action import Action, Failure, File, Json, Record
from htpflow.engine.code import package_digest
from htpflow.engine.digests import digest_json
from htpflow.engine.sources import Sources
from htpflow.engine.store import Store
from htpflow.engine.task import Made, Task


class Stale(Exception):
    """Raised out of `Task.make` at the first Action that would have to run."""


@dataclass
class TaskJob:
    """The Job of one task. `obtain` gives an Action's outcome, or None if it is not cached and may not run.

    Attributes:
        group: The task's, which decides its shared cache.
        remote_hits: The keys of the records that other machines made. Without any, every blob is here.
        distrust_remote: Compute again any remembered value that may have come from another machine.
    """

    store: Store
    sources: Sources
    upstream: Callable[[Task], Made | None]
    obtain: Callable[[Action], Record | Failure | None]
    group: str = ""
    remote_hits: Collection[str] = ()
    distrust_remote: bool = False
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

    def remember(self, key: Json, compute: Callable[[], Json], preload: tuple[str, ...] = ()) -> Json:
        """Cache a computed value.

        One that depends only on blobs is shared, so that others need not download them.
        """
        name, cache = digest_json([package_digest(), key]), self.store.shared.get(self.group)

        def learn() -> Json:
            if cache and self.remote_hits and not self.distrust_remote:
                with suppress(KeyError):
                    return {"value": cache.note(name), "from_blobs": True}
            start = len(self._opened)
            value = compute()
            self.sources.confirm(self._opened)
            opened = self._opened[start:]
            return {"value": value, "from_blobs": bool(opened) and not any(file.source for file in opened)}

        again = bool(cache) and self.distrust_remote
        note = self.store.remember(["job", key], learn, again=again, preload=preload)
        if cache and note["from_blobs"]:
            cache.offer_note(name, note["value"])
        return note["value"]
