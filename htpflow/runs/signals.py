"""Ctrl-C and SIGTERM unwind the run, so that it ends its tools and clears their folders."""

import signal
import threading
from types import FrameType
from typing import NoReturn


def exit_on_signals() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, _exit)


def _exit(number: int, _: FrameType | None) -> NoReturn:
    raise SystemExit(128 + number)
