"""Holds an Action back until the machine has the memory, and the device, that it asks for."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from htpflow.engine.action import Action
from htpflow.engine.settings import number_from_environment

WORKER_BYTES = 200_000_000
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory_bytes() -> float:
    """What is free now, within any container's limit. HTPFLOW_MEMORY_GB overrides it."""
    if stated := number_from_environment("HTPFLOW_MEMORY_GB"):
        return stated * 1e9
    limits = [float("inf")]
    with suppress(OSError, IndexError):
        limits.append(1024 * int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]))
    for name in _LIMIT_FILES:
        with suppress(OSError, ValueError):
            limits.append(int(Path(name).read_text()))
    return min(limits)


class Admission:
    """Admits Actions while memory lasts.

    One that asks for more than the machine has still runs, alone, since its figure is only an estimate.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._running: list[Action] = []

    @cached_property
    def _memory_bytes(self) -> float:
        return usable_memory_bytes()

    @contextmanager
    def admit(self, action: Action) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._running or self._fits(action))
            self._running.append(action)
        try:
            yield
        finally:
            with self._changed:
                self._running.remove(action)
                self._changed.notify_all()

    def _fits(self, action: Action) -> bool:
        busy = {need for other in self._running for need in other.devices}
        wanted = sum(WORKER_BYTES + each.memory_bytes for each in (*self._running, action))
        return wanted <= self._memory_bytes and busy.isdisjoint(action.needs)
