"""The worker's side: a server that imports once, and forks a fresh process for each Action.

The compiler needs that. It can crash, writes into the working directory, and gives other bytes on a second
compile in one process. The server has one thread and never calls an Action's function, so it is safe to fork.

A call is a private folder: `call.json` goes in, `work/` is the working directory, and `log` and `result.json`
come out.
"""

import gc
import importlib
import json
import os
import select
import shutil
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from htpflow.engine.cache.memo import Memo
from htpflow.errors import HtpflowError, InputError, explain


def serve(descriptor: int, preload: list[str]) -> NoReturn:
    """Run the fork server. Each request is a socket, which brings a call's folder and returns its status.

    A list in the folder's place names the modules to import next.
    """
    requests = socket.socket(fileno=descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    gc.set_threshold(100_000)  # A collection in a worker copies every page that it shares with the server.
    due, later = preload[:1], preload[1:]
    while True:
        while due and not select.select([requests], [], [], 0)[0]:
            _import_quietly(due.pop(0))
        _, descriptors, _, _ = socket.recv_fds(requests, 1, 1)
        if not descriptors:
            os._exit(0)
        with socket.socket(fileno=descriptors[0]) as caller, suppress(OSError, ValueError):
            caller.set_inheritable(False)
            with caller.makefile("rb") as stream:
                request = json.loads(stream.readline())
            if isinstance(request, list):
                due[:0] = request
                continue
            call = _read_call(folder := Path(request))
            due, later = [*call.get("preload", ()), *due, *later], []
            _import_quietly(call["function"].partition(":")[0])
            if os.fork() == 0:
                requests.close()
                _supervise(caller, folder)


def _import_quietly(module: str) -> None:
    with suppress(Exception):  # The child imports it again, and reports what is wrong.
        importlib.import_module(module)


def _supervise(caller: socket.socket, folder: Path) -> NoReturn:
    """Run the call in a process group, which ends when the call does or when the caller hangs up or dies."""

    def end_group() -> None:
        with suppress(OSError):
            os.killpg(child, signal.SIGKILL)

    def end_on_hang_up() -> None:
        with suppress(OSError):
            caller.recv(1)
        end_group()

    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if (child := os.fork()) == 0:
            os.setpgid(0, 0)
            caller.close()
            perform(folder)
        with suppress(OSError):
            os.setpgid(child, child)
        threading.Thread(target=end_on_hang_up, daemon=True).start()
        _, status = os.waitpid(child, 0)
        end_group()
        caller.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
    finally:
        os._exit(0)


def perform(folder: Path) -> NoReturn:
    """Make the call in this process, and leave without running the libraries' destructors."""
    status = 1
    try:
        log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.chdir(folder / "work")
        os.environ["TMPDIR"] = str(folder / "work" / "scratch")
        if tempfile := sys.modules.get("tempfile"):
            tempfile.tempdir = None  # type: ignore[attr-defined]
        (folder / "result.json").write_text(_result(_read_call(folder), folder / "work"))
        status = 0
    finally:
        os._exit(status)


def _read_call(folder: Path) -> Any:
    return json.loads((folder / "call.json").read_bytes())


def _result(call: dict[str, Any], work: Path) -> str:
    module, _, name = call["function"].partition(":")
    memo = {"memo": Memo(Path(call["memo"]))} if call["memo"] else {}
    try:
        evidence = getattr(importlib.import_module(module), name)(**call["arguments"], **memo)
        return json.dumps({"evidence": evidence or {}})
    except Exception as exception:
        if not isinstance(exception, HtpflowError):
            traceback.print_exc()
        shutil.rmtree(work, ignore_errors=True)  # On a full disk, this makes room to say so.
        error = explain(exception)
        return json.dumps(
            {"error": str(error), "place": error.place, "bad_input": isinstance(error, InputError)}
        )
