"""The store as a run sees it: the local one, backed by any shared caches and held to a size limit."""

import json
import math
import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from htpflow.engine.action import Action, File
from htpflow.engine.cache import pruning
from htpflow.engine.cache.store import LocalStore
from htpflow.engine.settings import size_from_environment

if TYPE_CHECKING:
    from htpflow.engine.remote.cache import SharedCache

SIZE_VARIABLE = "HTPFLOW_CACHE_SIZE"


def default_root() -> Path:
    return Path(os.environ.get("HTPFLOW_CACHE") or ".htpflow").expanduser().absolute()


class Store(LocalStore):
    """The local store, with its shared caches and its size limit.

    Attributes:
        shared: The shared cache of each group of tasks that uses one.
        stated_limit: The size limit in bytes, if the user has set one.
    """

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.shared: dict[str, SharedCache] = {}
        self.stated_limit = size_from_environment(SIZE_VARIABLE)
        self._built = False
        self._callers_exception = sys.exception()

    def path(self, file: File) -> Path:
        """Where to read a file, after downloading it if need be. Raises MissingBlob."""
        if not (file.source or self.holds(file)):
            any(cache.fetch(file) for cache in dict.fromkeys(self.shared.values()))
        return super().path(file)

    def pin(self, folder: Path, actions: Iterable[Action], *, complete: bool) -> None:
        """Keep the results of `actions`, as the present build of the pipeline that is built in `folder`."""
        names = []
        for action in actions:
            names += [action.key, memo.name] if (memo := self.memo_folder(action)) else [action.key]
        pruning.pin(self, folder, names, complete=complete)
        self._built = True

    def close(self) -> None:
        if (self._built or self.added_bytes) and self.stated_limit != math.inf and not self._unwinding:
            with suppress(OSError):
                self._keep_within_limit()
        super().close()

    def _keep_within_limit(self) -> None:
        """Prune if needed.

        Measuring a store is slow, so that waits until runs have filled the room last measured.
        """
        added = self.added_bytes + self.notes.written_bytes
        stated, room = json.loads(self.notes.get("room") or b'["unknown", 0]')
        if stated != self.stated_limit or (self.added_bytes and added > room):
            room = pruning.enforce_limit(self, self.stated_limit)
        elif added:
            room -= added
        else:
            return
        self.notes.put("room", json.dumps([self.stated_limit, room]).encode())
        self.added_bytes = self.notes.written_bytes = 0

    def finish_sharing(self) -> None:
        """Wait for the uploads, unless an exception such as KeyboardInterrupt is propagating."""
        for cache in dict.fromkeys(self.shared.values()):
            if self._unwinding:
                cache.stop()
            else:
                cache.finish()
                self.close()

    @property
    def _unwinding(self) -> bool:
        """Whether an exception is ending the run. One that the caller was already handling does not count."""
        return sys.exception() not in (None, self._callers_exception)
