"""What a store holds on disk."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple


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
