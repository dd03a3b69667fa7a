"""A lock between threads and processes, which the system releases when its holder is killed."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold `path`, which exists only meanwhile. Without `wait`, a held lock raises TimeoutError."""
    with FileLock(path, blocking=wait, poll_interval=0.02, thread_local=False):
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
