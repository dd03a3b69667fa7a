"""Small cached values on disk. Each has a checksum, so a damaged one reads as missing."""

import os
from contextlib import suppress
from pathlib import Path

from htpflow.engine.digests import digest_bytes

BLOCK_BYTES = 4096
_DIGEST_LENGTH = 32


def seal(data: bytes) -> bytes:
    return digest_bytes(data).encode() + data


def unseal(entry: bytes) -> bytes | None:
    """Verify an entry's checksum and return its value. None if it is damaged or half-written."""
    digest, data = entry[:_DIGEST_LENGTH], entry[_DIGEST_LENGTH:]
    return data if digest == digest_bytes(data).encode() else None


def read_sealed(path: Path) -> bytes | None:
    try:
        return unseal(path.read_bytes())
    except OSError:
        return None


def mark_used(path: Path) -> None:
    """Renew the modification time, which pruning sorts by. Many file systems keep no access time."""
    with suppress(OSError):
        os.utime(path)


class Memo:
    """A cache by name, such as the statistics of each calibration sample.

    Attributes:
        used: The names of the files that were asked for or written.
        written_bytes: About how much disk the writes took.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.used: set[str] = set()
        self.written_bytes = 0

    def get(self, name: str) -> bytes | None:
        mark_used(path := self._path(name))
        return read_sealed(path)

    def put(self, name: str, data: bytes) -> None:
        """Store a value.

        Does nothing on a full or read-only disk, so that work that needs no writing still succeeds.
        """
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            # ext4 sends a file that is overwritten to the disk at once, and the next write waits for that.
            (path := self._path(name)).unlink(missing_ok=True)
            self.written_bytes += path.write_bytes(seal(data)) + BLOCK_BYTES

    def _path(self, name: str) -> Path:
        self.used.add(file := digest_bytes(os.fsencode(name)))
        return self.folder / file
