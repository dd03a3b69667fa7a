"""Users' files, as one run sees them."""

import stat
from collections.abc import Iterable
from pathlib import Path

from htpflow.engine.action import File
from htpflow.engine.cache.digest_cache import DigestCache, signature, signature_now
from htpflow.errors import InputError, missing


class Sources:
    """Hashes each of the user's files once, so that all tasks of a run agree on its content."""

    def __init__(self, digests: DigestCache) -> None:
        self._digests = digests
        self._seen: dict[Path, tuple[File, str]] = {}
        self.asked: set[Path] = set()

    def file(self, path: Path) -> File:
        self.asked.add(path)
        if path not in self._seen:
            try:
                found = path.stat()
                if not stat.S_ISREG(found.st_mode):
                    raise InputError(f"{path} is not a regular file. Name a file, not a folder or a pipe.")
                file = File(self._digests.digest(path, found), found.st_size, source=path)
            except (FileNotFoundError, NotADirectoryError):
                raise missing(path) from None
            except OSError as error:
                raise InputError(f"{path} cannot be read: {error.strerror}.") from None
            self._seen.setdefault(path, (file, signature(found)))
        return self._seen[path][0]

    @property
    def signatures(self) -> dict[Path, str]:
        """The signature that each file had when it was hashed."""
        return {path: known for path, (_, known) in self._seen.items()}

    def confirm(self, files: Iterable[File]) -> None:
        """Raise if one of the user's files was written since it was hashed, even with the same bytes."""
        for file in files:
            if file.source and signature_now(file.source) != self._seen[file.source][1]:
                raise InputError(
                    f"{file.source} changed during the run, so nothing was kept of it. Run again."
                )
