"""Keeps the store within a size limit, by removing the least recently used records, memos and blobs.

Each pipeline pins the results of its present and its previous build. Automatic pruning never removes those.
"""

import json
import math
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from htpflow.engine.cache.memo import Memo, read_sealed
from htpflow.engine.cache.store import LocalStore, read_record

# By default, older results get as much room as the pinned ones take, within these bounds.
MIN_SPARE_BYTES = 100_000_000
MAX_SPARE_BYTES = 20_000_000_000
# A full store frees this share of the room for unpinned results, so that the next few runs need not prune.
_SLACK = 0.25
# How long a pipeline's results stay pinned after its build folder is gone.
_PIN_GRACE_S = 7 * 86_400


class Entry(NamedTuple):
    """A file. `size` counts its disk blocks. `used` is its modification time, which every read renews."""

    path: Path
    size: int
    used: float


class Pruned(NamedTuple):
    """What a prune removed. `in_use` is true if it spared something because a running build needs it."""

    freed_bytes: int = 0
    left_bytes: int = 0
    in_use: bool = False


def entries(folder: Path) -> Iterator[Entry]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                stat = (path := Path(parent, name)).lstat()
                size = 512 * stat.st_blocks if hasattr(stat, "st_blocks") else stat.st_size
                yield Entry(path, size, stat.st_mtime)


def size_of(*folders: Path) -> int:
    return sum(entry.size for folder in folders for entry in entries(folder))


def relative_to_store(folder: Path, root: Path) -> str:
    """A folder's path relative to the store.

    That tells apart the projects that share a store, and stays the same when a project moves with its store.
    """
    try:
        return os.path.relpath(folder, root)
    except ValueError:  # On Windows, another drive
        return str(folder.absolute())


def pin(store: LocalStore, folder: Path, names: Iterable[str], *, complete: bool) -> None:
    """Pin these records and memo folders as the present build of the pipeline that is built in `folder`.

    A build that stopped early leaves the previous one pinned. The remembered values that this run used are
    pinned too.
    """
    pins, place = Memo(store.pins), relative_to_store(folder.resolve(), store.root.resolve())
    before = json.loads(pins.get(place) or b"{}")
    moved = (present := sorted(set(names))) != before.get("present")
    if moved or (complete and not before["complete"]):
        previous = before["present"] if before.get("complete") else before.get("previous", [])
        builds = {"present": present, "complete": complete, "previous": previous}
        pins.put(place, json.dumps({"folder": place, **builds, "notes": sorted(store.notes.used)}).encode())


def prune(store: LocalStore, *, max_bytes: float = math.inf, max_age_s: float = math.inf) -> Pruned:
    """Prune on request. Pinned results go too if they must, but last."""
    if not store.tmp.parent.is_dir():
        return Pruned()
    store.sweep()
    with store.lease.pruning() as leased:
        contents = Contents(store)
        before, oldest, in_use = contents.size, time.time() - max_age_s, False
        for entry in (*contents.unpinned, *contents.pinned):
            if entry.used < oldest or contents.size > max_bytes:
                in_use |= not contents.remove(entry, leased)
    return Pruned(before - contents.size, contents.size, in_use)


def enforce_limit(store: LocalStore, stated: float | None) -> float:
    """Prune a store that is over its limit. Returns how many bytes it may grow by."""
    with store.lease.pruning() as leased:
        contents = Contents(store)
        if contents.size > (limit := contents.limit(stated)):
            target = limit - _SLACK * max(limit - contents.pinned_bytes, 0)
            for entry in contents.unpinned:
                if contents.size > target:
                    contents.remove(entry, leased)
    return limit - contents.size


class Contents:
    """What a store holds.

    Attributes:
        pinned, unpinned: The records, the memos, and the blobs that no record names, oldest first.
    """

    def __init__(self, store: LocalStore) -> None:
        records, memos = list(entries(store.records)), list(entries(store.memos))
        self._store = store
        self._blobs = {entry.path.name: entry for entry in entries(store.blobs)}
        self._named = {entry: _digests(entry) & self._blobs.keys() for entry in records}
        self._namings = Counter(digest for digests in self._named.values() for digest in digests)
        loose = [entry for digest, entry in self._blobs.items() if digest not in self._namings]
        self.size = sum(entry.size for entry in (*records, *memos, *self._blobs.values()))
        self.pinned: list[Entry] = []
        self.unpinned: list[Entry] = []
        names = set(_pinned_names(store))
        for entry in sorted((*records, *memos, *loose), key=lambda entry: entry.used):
            (self.pinned if names & {*entry.path.parts[-2:]} else self.unpinned).append(entry)
        blobs = {self._blobs[digest] for entry in self.pinned for digest in self._named.get(entry, ())}
        self.pinned_bytes = sum(entry.size for entry in (*self.pinned, *blobs))

    def limit(self, stated: float | None) -> float:
        """The size limit. A store with no pins, such as a cluster worker's, gets the largest default."""
        spare = min(max(self.pinned_bytes, MIN_SPARE_BYTES), MAX_SPARE_BYTES)
        default = self.pinned_bytes + spare if self.pinned else MAX_SPARE_BYTES
        return default if stated is None else stated

    def remove(self, root: Entry, leased: set[str]) -> bool:
        """Remove an entry. Returns False if a running build has leased it."""
        if leased & {*root.path.parts[-2:]}:
            return False
        self._unlink(root)
        for digest in self._named.get(root, ()):
            self._namings[digest] -= 1
            if not self._namings[digest] and digest not in leased:
                self._unlink(self._blobs[digest])
        if root.path.parent.parent == self._store.memos:
            with suppress(OSError):
                root.path.parent.rmdir()
        return True

    def _unlink(self, entry: Entry) -> None:
        try:
            entry.path.unlink(missing_ok=True)
        except PermissionError:  # Windows keeps a read-only file.
            entry.path.chmod(0o644)
            entry.path.unlink()
        self.size -= entry.size


def _pinned_names(store: LocalStore) -> Iterator[str]:
    for entry in entries(store.pins):
        if data := read_sealed(entry.path):
            pins = json.loads(data)
            if (store.root / pins["folder"]).exists() or entry.used > time.time() - _PIN_GRACE_S:
                yield from (*pins["present"], *pins["previous"], *pins["notes"])
            else:
                with suppress(OSError):
                    entry.path.unlink()


def _digests(entry: Entry) -> set[str]:
    record = read_record(entry.path)
    return {file.digest for file in record.blobs} if record else set()
