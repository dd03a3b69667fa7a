"""The store as a run sees it: the local one, backed by any shared caches."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from htpflow.engine.action import File
from htpflow.engine.cache.store import LocalStore

if TYPE_CHECKING:
    from htpflow.engine.remote.cache import SharedCache


def default_root() -> Path:
    return Path(os.environ.get("HTPFLOW_CACHE") or ".htpflow").expanduser().absolute()


class Store(LocalStore):
    """`shared` has the shared cache of each group of tasks that uses one."""

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.shared: dict[str, SharedCache] = {}

    def path(self, file: File) -> Path:
        """Where to read a file, after downloading it if need be. Raises MissingBlob."""
        if not (file.source or self.holds(file)):
            any(cache.fetch(file) for cache in dict.fromkeys(self.shared.values()))
        return super().path(file)

    def finish_sharing(self) -> None:
        """Wait for the uploads, unless an exception such as Ctrl-C's is on its way up."""
        for cache in dict.fromkeys(self.shared.values()):
            if sys.exception():
                cache.stop()
            else:
                cache.finish()
                self.close()
