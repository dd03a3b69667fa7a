"""Gets each Action's record for one run: from the store, from a shared cache, or by running the Action."""

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from htpflow.engine.action import Action, Failure, File, Record
from htpflow.engine.execution.executor import Executor
from htpflow.engine.sources import Sources
from htpflow.engine.store import Store

# "other run" means that a run which shares the store, or a cluster worker, had just made it.
Origin = Literal["shared", "other run", "ran"]


@dataclass(frozen=True)
class Attempt:
    """The state of building one task.

    Attributes:
        origins: Where each record came from that was not in the store, by key.
        failures: The Actions that failed when they were started early, by key. They are not tried again.
    """

    executor: Executor
    force: bool = False
    origins: dict[str, Origin] = field(default_factory=dict)
    failures: dict[str, Failure] = field(default_factory=dict)


class Records:
    """Finds or makes the records of one run.

    Attributes:
        ask_shared: Whether `look_up` asks the shared cache too.
        dropped: The keys whose records proved unusable. Their Actions run again, once.
    """

    def __init__(self, store: Store, sources: Sources) -> None:
        self.ask_shared = False
        self.remote_hits: set[str] = set()
        self.dropped: set[str] = set()
        self._store, self._sources = store, sources
        self._known: dict[str, Record] = {}
        self._groups: dict[str, str] = {}
        self._rerun: set[str] = set()
        self._locks: dict[str, threading.Lock] = {}

    def look_up(self, action: Action, group: str) -> Record | None:
        if self._must_rerun(action.key):
            return None
        cache = self._store.shared.get(group)
        record = self._known.get(action.key) or self._store.find(action.key)
        if record and cache:
            cache.offer(action, record)
        elif cache and self.ask_shared:
            record = cache.record(action)
        if record and action.key not in self._known:
            self._keep(action, record, group)
        return record

    def obtain(self, action: Action, group: str, attempt: Attempt) -> Record | Failure:
        if failure := attempt.failures.get(action.key):
            return failure
        with self._locks.setdefault(action.key, threading.Lock()):
            # With --force, an Action that several tasks share runs only once.
            if (attempt.force and action.key not in self._rerun) or self._must_rerun(action.key):
                return self._execute(action, group, attempt, force=True)
            found = self.look_up(action, group) or self._download(action, group, attempt)
            return found or self._execute(action, group, attempt, force=False)

    def drop_naming(self, file: File) -> None:
        """Drop the records that name a missing blob."""
        keys = [key for key, record in self._known.copy().items() if file in record.blobs]
        self._drop(keys, "lacks a file that one of its records names")

    def drop_remote_hits(self, actions: Iterable[Action]) -> bool:
        """Drop the records of `actions` that another machine made. Returns whether there were any."""
        keys = self.remote_hits & {action.key for action in actions}
        return self._drop(keys, "holds an invalid record")

    def _drop(self, keys: Iterable[str], trouble: str) -> bool:
        unusable = set(keys) - self._rerun
        for key in unusable:
            if key in self.remote_hits and (cache := self._store.shared.get(self._groups[key])):
                cache.complain(trouble)
        self.dropped |= unusable
        return bool(unusable)

    def _must_rerun(self, key: str) -> bool:
        return key in self.dropped and key not in self._rerun

    def _download(self, action: Action, group: str, attempt: Attempt) -> Record | None:
        cache = self._store.shared.get(group)
        if record := cache.record(action) if cache else None:
            with self._store.private_folder(action.key) as folder:
                self._store.commit(action.key, record, folder)
            self._keep(action, record, group)
            attempt.origins[action.key] = "shared"
        return record

    def _execute(self, action: Action, group: str, attempt: Attempt, *, force: bool) -> Record | Failure:
        outcome, ran = attempt.executor.execute(
            action, force=force, confirm_inputs=lambda: self._sources.confirm(action.inputs.values())
        )
        attempt.origins[action.key] = "ran" if ran else "other run"
        if isinstance(outcome, Record):
            self._keep(action, outcome, group)
            if force:
                self._rerun.add(action.key)
            if cache := self._store.shared.get(group):
                if outcome.remote:  # A worker has published it.
                    cache.mark_present(action.key)
                elif ran:
                    cache.publish(action, outcome, again=force)
        return outcome

    def _keep(self, action: Action, record: Record, group: str) -> None:
        self._groups[action.key], self._known[action.key] = group, record
        if record.remote:
            self.remote_hits.add(action.key)
