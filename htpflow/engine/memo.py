"""A lasting cache of partial results inside one kind of Action, such as one entry per calibration sample."""

import os
from dataclasses import dataclass
from pathlib import Path

from htpflow.engine.digests import digest_bytes

_DIGEST_LENGTH = 32


@dataclass(frozen=True)
class Memo:
    """Entries carry their own digest, so a damaged or half-written one reads as absent."""

    folder: Path

    def get(self, name: str) -> bytes | None:
        try:
            entry = self._path(name).read_bytes()
        except OSError:
            return None
        digest, data = entry[:_DIGEST_LENGTH], entry[_DIGEST_LENGTH:]
        return data if digest == digest_bytes(data).encode() else None

    def put(self, name: str, data: bytes) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._path(name).write_bytes(digest_bytes(data).encode() + data)

    def _path(self, name: str) -> Path:
        return self.folder / digest_bytes(os.fsencode(name))
