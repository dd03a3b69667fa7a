"""Calls into the vendor's libraries, made in a child process so that their crash can be reported."""

import os
import pickle
import re
import shutil
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple, NoReturn, TypeVar

from htpflow.errors import HtpflowError, InputError, ToolError, explain
from htpflow.toolchains.embedded.wheel import HTP_LIBRARY, library_path
from htpflow.toolchains.evidence import Refusal

T = TypeVar("T")

# A program raises these on itself. Any other signal comes from outside, as with Ctrl-C or the OOM killer.
_FAULTS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
_SHORTAGE = re.compile(r"bad_alloc|Cannot allocate memory|No space left|Resource temporarily unavailable")


class Crash(NamedTuple):
    """A crash of the child process. `name` is the signal's, such as "Segmentation fault"."""

    name: str

    @property
    def refusals(self) -> list[Refusal]:
        return [{"node": None, "reason": self.name, "crash": self.name}]


def isolated(function: Callable[[], T], *, quiet: bool = False) -> T | Crash:
    """`function()`, or how it crashed. Raises ToolError if the machine or the user ended it."""
    library_path(HTP_LIBRARY)  # Raises where there is no compiler, which covers systems without fork.
    reader, writer = os.pipe()
    with tempfile.TemporaryFile() as result, os.fdopen(reader, errors="replace") as printed:
        if (child := os.fork()) == 0:
            _run(function, writer, result)
        os.close(writer)
        shortage = False
        for line in printed:
            shortage |= bool(_SHORTAGE.search(line))
            if not quiet:
                sys.stderr.write(line)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        result.seek(0)
        if status == -signal.SIGKILL or (status and shortage):
            raise ToolError(
                "the tool was killed. It may be out of memory or disk: try fewer jobs, or `split`."
            )
        if -status in _FAULTS:
            return Crash(str(signal.strsignal(-status)))
        if status:
            raise ToolError(f"the tool was stopped ({signal.strsignal(-status) if status < 0 else status}).")
        outcome: T | HtpflowError = pickle.load(result)
    if isinstance(outcome, HtpflowError):
        raise outcome
    return outcome


def confirmed(function: Callable[[], T]) -> T | Crash:
    """As `isolated`, for an Action.

    A crash is blamed on the model and cached, so it must happen twice to count.
    """
    given = set(Path().iterdir())

    def attempt() -> T | Crash:
        if isinstance(outcome := isolated(function), Crash):
            for path in set(Path().iterdir()) - given:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        return outcome

    if isinstance(first := attempt(), Crash) and attempt() != first:
        raise ToolError(f"the tool crashed ({first.name}), but not on a second try. Run again.")
    return first


def _run(function: Callable[[], object], log: int, result: IO[bytes]) -> NoReturn:
    import resource

    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for descriptor in (1, 2):
            os.dup2(log, descriptor)
        pickle.dump(_outcome(function), result)
        result.flush()
        os._exit(0)
    finally:
        os._exit(1)


def _outcome(function: Callable[[], T]) -> T | HtpflowError:
    try:
        return function()
    except Exception as exception:
        if not isinstance(exception, HtpflowError):
            traceback.print_exc()
        error = explain(exception)
        return (InputError if isinstance(error, InputError) else ToolError)(str(error))
