"""Uploads in the background. Unlike a ThreadPoolExecutor's, these threads never hold up Ctrl-C."""

import threading
from collections import deque
from collections.abc import Callable

_THREADS = 3


class Outbox:
    def __init__(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()
        self._threads = 0
        self._changed = threading.Condition()

    def add(self, job: Callable[[], None]) -> None:
        with self._changed:
            self._waiting.append(job)
            if self._threads < _THREADS:
                self._threads += 1
                threading.Thread(target=self._work, daemon=True).start()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._threads)

    def _work(self) -> None:
        try:
            while job := self._next():
                job()
        except BaseException:
            self._leave()
            raise

    def _next(self) -> Callable[[], None] | None:
        with self._changed:
            if self._waiting:
                return self._waiting.popleft()
            self._leave()
            return None

    def _leave(self) -> None:
        with self._changed:
            self._threads -= 1
            self._changed.notify_all()
