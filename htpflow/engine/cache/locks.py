"""Locks and leases between threads and processes. The system releases them when their holder is killed."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a lock file, which exists only while it is held.

    Without `wait`, a held lock raises TimeoutError.
    """
    from filelock import FileLock  # Not at the top, where it would delay the start of the fork server.

    with FileLock(path, blocking=wait, poll_interval=0.02, thread_local=False):
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


class Lease:
    """The records and blobs that a running build relies on, written down so that a prune spares them.

    A build writes a name, waits for any prune that is under way, and then looks for the file. A prune takes
    its lock and then reads the names. So either the prune sees the name, or the build sees the file gone.
    """

    def __init__(self, tmp: Path, private_folder: Callable[[str], AbstractContextManager[Path]]) -> None:
        self._tmp, self._private_folder = tmp, private_folder
        self._prune_lock = tmp / "prune.lock"
        self._mutex = threading.Lock()
        self._names: set[str] = set()
        self._held = ExitStack()
        self._descriptor: int | None = None

    def keep(self, name: str) -> None:
        """Protect a name from pruning until `end`.

        Does nothing on a full or read-only disk, where cached results still work.
        """
        if name in self._names:
            return
        with self._mutex, suppress(OSError):
            os.write(self._open(), f"{name}\n".encode())
            if self._prune_lock.exists():
                with locked(self._prune_lock):
                    pass
            self._names.add(name)

    def end(self) -> None:
        with self._mutex:
            self._held.close()
            self._descriptor, self._names = None, set()

    @contextmanager
    def pruning(self) -> Iterator[set[str]]:
        """Yield the names that running builds have leased. No build can lease more until the block ends."""
        with locked(self._prune_lock):
            names: set[str] = set()
            for folder in self._tmp.iterdir():
                with suppress(FileNotFoundError, NotADirectoryError):
                    names.update((folder / "lease").read_text().split())
            yield names

    def _open(self) -> int:
        if self._descriptor is None:
            with ExitStack() as stack:
                folder = stack.enter_context(self._private_folder(f"run-{os.urandom(8).hex()}"))
                self._descriptor = os.open(folder / "lease", os.O_WRONLY | os.O_CREAT, 0o666)
                stack.callback(os.close, self._descriptor)
                self._held = stack.pop_all()
        return self._descriptor
