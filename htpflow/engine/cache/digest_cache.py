"""The digests of files on disk, so that an unchanged file is read only once."""

import json
import os
import time
from pathlib import Path

from htpflow.engine.digests import digest_file

_SPARE_ENTRIES = 20_000
_SECOND_NS = 1_000_000_000


def signature(stat: os.stat_result) -> str:
    """A file's stat fields that change on any write.

    Unlike mtime, ctime cannot be set back by `cp -p` or rsync.
    """
    return f"{stat.st_dev}:{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def signature_now(path: Path) -> str | None:
    """The file's current signature, or None if it is gone."""
    try:
        return signature(path.stat())
    except OSError:
        return None


class DigestCache:
    """Digests by file signature. Losing an entry costs one more read and nothing else."""

    def __init__(self, saved: bytes | None) -> None:
        self._saved: dict[str, str] = json.loads(saved or b"{}")
        self._used: dict[str, str] = {}

    def digest(self, path: Path, stat: os.stat_result | None = None) -> str:
        stat = stat or path.stat()
        known = signature(stat)
        digest = self._used.get(known) or self._saved.get(known)
        if digest is None:
            settled = _settled(stat)
            digest = digest_file(path)
            if not settled or signature(path.stat()) != known:
                return digest
        self._used[known] = digest
        return digest

    def holds(self, path: Path, digest: str) -> bool:
        try:
            return self.digest(path) == digest
        except OSError:
            return False

    def note(self, path: Path, digest: str) -> None:
        """Record the digest of a file that we have just written, without reading it."""
        self._used[signature(path.stat())] = digest

    def updated(self) -> bytes | None:
        """The cache's contents for saving, or None if nothing changed."""
        used = dict(self._used)
        if used.keys() <= self._saved.keys():
            return None
        spare = [entry for entry in self._saved.items() if entry[0] not in used]
        self._saved = dict(spare[-_SPARE_ENTRIES:]) | used
        return json.dumps(self._saved).encode()


def _settled(stat: os.stat_result) -> bool:
    """Whether the file system's clock has ticked since the last write, so that another would change ctime."""
    tick_ns = 2 * _SECOND_NS if stat.st_ctime_ns % _SECOND_NS == 0 else _SECOND_NS // 50
    return time.time_ns() - stat.st_ctime_ns > tick_ns
