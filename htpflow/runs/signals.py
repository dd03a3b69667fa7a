"""Ctrl-C and SIGTERM unwind the run, so that it ends its tools and clears their folders."""

import os
import signal
import threading
from contextlib import suppress
from types import FrameType
from typing import NoReturn

_NAMES: dict[int, str] = {signal.SIGINT: "Ctrl-C", signal.SIGTERM: "SIGTERM"}


def exit_on_signals() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in _NAMES:
            signal.signal(number, _exit)


def _exit(number: int, _: FrameType | None) -> NoReturn:
    # A second signal ends the process at once. Its tools end with it, and the next run clears up.
    for each in _NAMES:
        signal.signal(each, signal.SIG_DFL)
    with suppress(OSError):  # Not print, which this may have interrupted
        os.write(2, f"\nStopped by {_NAMES[number]}. Finished stages are kept for the next run.\n".encode())
    raise SystemExit(128 + number)
