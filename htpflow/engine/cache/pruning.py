"""Takes the least recently used records and memos out of a store, with the blobs that only they name."""

import math
import os
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from htpflow.engine.cache.store import LocalStore, read_record


class Entry(NamedTuple):
    """`used` is its modification time, which the store renews whenever it reads a record or a memo."""

    path: Path
    size: int
    used: float


def entries(folder: Path) -> Iterator[Entry]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                stat = (path := Path(parent, name)).lstat()
                yield Entry(path, stat.st_size, stat.st_mtime)


def size_of(*folders: Path) -> int:
    return sum(entry.size for folder in folders for entry in entries(folder))


@dataclass(frozen=True)
class Pruned:
    """`in_use`: whether running builds kept something that would have gone."""

    freed_bytes: int = 0
    left_bytes: int = 0
    in_use: bool = False


def prune(store: LocalStore, *, max_bytes: float = math.inf, max_age_s: float = math.inf) -> Pruned:
    if not store.tmp.parent.is_dir():
        return Pruned()
    store.sweep()
    with store.lease.pruning() as leased:
        contents = _Contents(store)
        before, oldest, in_use = contents.size, time.time() - max_age_s, False
        for entry in sorted(contents.roots, key=lambda entry: entry.used):
            if entry.used >= oldest and contents.size <= max_bytes:
                break
            if entry.path.name in leased:
                in_use = True
            else:
                contents.remove(entry, leased)
    for folder in store.memos.glob("*"):
        with suppress(OSError):
            folder.rmdir()
    return Pruned(before - contents.size, contents.size, in_use)


class _Contents:
    """`roots` are the records, the memos, and the blobs that no record names."""

    def __init__(self, store: LocalStore) -> None:
        records, memos = list(entries(store.records)), list(entries(store.memos))
        self._blobs = {entry.path.name: entry for entry in entries(store.blobs)}
        self._named = {entry: _digests(entry) & self._blobs.keys() for entry in records}
        self._namings = Counter(digest for digests in self._named.values() for digest in digests)
        loose = [entry for digest, entry in self._blobs.items() if digest not in self._namings]
        self.roots = [*records, *memos, *loose]
        self.size = sum(entry.size for entry in (*records, *memos, *self._blobs.values()))

    def remove(self, root: Entry, leased: set[str]) -> None:
        self._unlink(root)
        for digest in self._named.get(root, ()):
            self._namings[digest] -= 1
            if not self._namings[digest] and digest not in leased:
                self._unlink(self._blobs[digest])

    def _unlink(self, entry: Entry) -> None:
        try:
            entry.path.unlink(missing_ok=True)
        except PermissionError:  # Windows keeps a read-only file.
            entry.path.chmod(0o644)
            entry.path.unlink()
        self.size -= entry.size


def _digests(entry: Entry) -> set[str]:
    record = read_record(entry.path)
    return {file.digest for file in record.blobs} if record else set()
