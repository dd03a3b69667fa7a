"""Waiting for a save. It polls, which also works on network drives and in containers."""

import time
from collections.abc import Iterable
from pathlib import Path

from htpflow.engine.cache.digest_cache import signature_now

_POLL_S = 0.02
# With a great many files, polling may take this share of a core at most.
_LOAD = 0.1

Marks = dict[Path, str | None]


def marks(files: Iterable[Path]) -> Marks:
    """Of the files and their folders, where a new file shows."""
    return {path: signature_now(path) for file in files for path in (file, file.parent)}


def wait_for_change(since: Marks) -> None:
    """Returns once something has changed and is no longer being written."""
    last = since
    while True:
        started = time.perf_counter()
        now = {path: signature_now(path) for path in since}
        if now == last != since:
            return
        last = now
        time.sleep(max(_POLL_S, (time.perf_counter() - started) / _LOAD))
