"""Each pipeline's latest two builds, kept in the store for the diff and the report."""

import json
from dataclasses import dataclass

from htpflow.engine.cache.memo import Memo
from htpflow.report.snapshot import Snapshot


@dataclass(frozen=True)
class Builds:
    """`latest` carries over from `previous` what a partial run did not rebuild."""

    latest: Snapshot
    previous: Snapshot | None


class BuildLog:
    def __init__(self, notes: Memo, name: str) -> None:
        self._notes, self._name = notes, name

    def read(self, now: Snapshot) -> Builds:
        return Builds(now, self._snapshot("previous"))

    def is_latest(self, now: Snapshot) -> bool:
        latest = self._snapshot("latest")
        return latest is not None and latest.current() == now.current()

    def add(self, now: Snapshot, planned: list[str]) -> Builds:
        previous = self._snapshot("latest")
        latest = now.carried_over(previous, planned)
        self._notes.put(f"{self._name} previous", self._notes.get(f"{self._name} latest") or b"")
        self._notes.put(f"{self._name} latest", json.dumps(latest.to_json()).encode())
        return Builds(latest, previous)

    def _snapshot(self, which: str) -> Snapshot | None:
        saved = self._notes.get(f"{self._name} {which}")
        return Snapshot.from_json(json.loads(saved)) if saved else None
