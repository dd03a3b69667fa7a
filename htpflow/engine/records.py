"""How one run comes by records: from the store, from a shared cache, or by running the Action."""

import threading
from dataclasses import dataclass, field
from typing import Literal

from htpflow.engine.action import Action, Failure, File, Record
from htpflow.engine.cache.store import MissingBlob
from htpflow.engine.execution.executor import Executor
from htpflow.engine.sources import Sources
from htpflow.engine.store import Store
from htpflow.errors import ToolError

# "other run": one that shares the store, or a worker, had just made it.
Origin = Literal["shared", "other run", "ran"]


@dataclass(frozen=True)
class Turn:
    """One task's turn to build.

    Attributes:
        origins: By key, what was not in the store.
        failures: By key, what failed in its head start, and so is not tried again.
    """

    executor: Executor
    force: bool
    origins: dict[str, Origin] = field(default_factory=dict)
    remade: set[str] = field(default_factory=set)
    failures: dict[str, Failure] = field(default_factory=dict)


class Records:
    """
    Attributes:
        revision: Counts the records that came out differently when they were made again.
        ask_shared: Whether `look_up` asks the shared cache too.
    """

    def __init__(self, store: Store, sources: Sources) -> None:
        self.revision = 0
        self.ask_shared = False
        self._store, self._sources = store, sources
        self._known: dict[str, Record] = {}
        self._groups: dict[str, str] = {}
        self._makers: dict[str, Action] = {}
        self._redone: set[str] = set()
        self._locks: dict[str, threading.Lock] = {}

    def look_up(self, action: Action, group: str) -> Record | None:
        cache = self._store.shared.get(group)
        record = self._known.get(action.key) or self._store.find(action.key)
        if record and cache:
            cache.offer(action, record)
        elif cache and self.ask_shared:
            record = cache.record(action)
        if record and action.key not in self._known:
            self._note(action, record, group)
        return record

    def obtain(self, action: Action, group: str, turn: Turn) -> Record | Failure:
        if failure := turn.failures.get(action.key):
            return failure
        with self._lock(action):
            # Tasks that share an Action force it once between them.
            if turn.force and action.key not in self._redone:
                return self._execute(action, group, turn, force=True)
            found = self.look_up(action, group) or self._borrow(action, group, turn)
            return found or self._execute(action, group, turn, force=False)

    def is_borrowed(self, action: Action) -> bool:
        """A worker's record is borrowed too, but one that this run asked for is as good as its own."""
        record = self._known.get(action.key)
        return record is not None and record.borrowed and action.key not in self._redone

    def recover(self, file: File, turn: Turn) -> None:
        """Make a lost blob again. Its inputs may be lost too."""
        if (action := self._makers.get(file.digest)) is None:
            raise ToolError(str(MissingBlob(file)))
        self.remake(action, turn, "lacks a file that one of its records names")

    def remake(self, action: Action, turn: Turn, trouble: str) -> None:
        """Run an Action whose record is of no use after all. `trouble` is the shared cache's."""
        if action.key in turn.remade:
            raise ToolError("a result was lost twice. Check the disk and the shared cache, and run again.")
        turn.remade.add(action.key)
        group, revision = self._groups[action.key], self.revision
        if self.is_borrowed(action) and (cache := self._store.shared.get(group)):
            cache.complain(trouble)
        with self._lock(action):
            while action.key not in self._redone and revision == self.revision:
                try:
                    outcome = self._execute(action, group, turn, force=True)
                except MissingBlob as lost:
                    self.recover(lost.file, turn)
                else:
                    if isinstance(outcome, Failure):
                        raise outcome.error
            if (
                action.key not in self._redone
            ):  # An input changed, and other Actions now take this one's place.
                turn.remade.remove(action.key)

    def _lock(self, action: Action) -> threading.Lock:
        return self._locks.setdefault(action.key, threading.Lock())

    def _borrow(self, action: Action, group: str, turn: Turn) -> Record | None:
        cache = self._store.shared.get(group)
        if record := cache.record(action) if cache else None:
            with self._store.private_folder(action.key) as folder:
                self._store.commit(action.key, record, folder)
            self._note(action, record, group)
            turn.origins[action.key] = "shared"
        return record

    def _execute(self, action: Action, group: str, turn: Turn, *, force: bool) -> Record | Failure:
        outcome, ran = turn.executor.execute(
            action, force=force, confirm_inputs=lambda: self._sources.confirm(action.inputs.values())
        )
        turn.origins[action.key] = "ran" if ran else "other run"
        if isinstance(outcome, Record):
            before = self._known.get(action.key, outcome)
            self._note(action, outcome, group)
            if force:
                self._redone.add(action.key)
            if not turn.force and (before.files, before.evidence) != (outcome.files, outcome.evidence):
                self.revision += 1
            if cache := self._store.shared.get(group):
                if outcome.borrowed:  # A worker has published it.
                    cache.mark_present(action.key)
                elif ran:
                    cache.publish(action, outcome, again=force)
        return outcome

    def _note(self, action: Action, record: Record, group: str) -> None:
        self._known[action.key], self._groups[action.key] = record, group
        for file in record.blobs:
            first = self._makers.get(file.digest)
            # The first maker is the one that does not need the blob itself.
            if first is None or file not in self._known[first.key].blobs:
                self._makers[file.digest] = action
