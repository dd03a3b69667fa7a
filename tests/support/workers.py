"""One fork server for many tests, since a new one spends over a second on imports.

Each Action still runs in a fresh process of its own. Only the server that forks it outlives the run.
`python -m tests.support.workers DESCRIPTOR MODULE ARGS...` runs a command on that server.
"""

import atexit
import os
import runpy
import socket
import sys
from contextlib import chdir
from functools import cache
from pathlib import Path

from htpflow.engine.execution import executor
from htpflow.engine.execution.processes import Processes


class SharedProcesses(Processes):
    """Sends its calls to a server that it neither starts nor stops."""

    def __init__(self, requests=None):
        super().__init__()
        self._shared = requests or shared_server()

    def _requests(self):
        return super()._requests() if self._closed else self._shared


@cache
def shared_server():
    """The socket that takes calls. The server has already imported what Actions import as they run."""
    # Not at the top, which every command imports.
    from unittest import mock

    from htpflow.passes import PASSES, select
    from htpflow.runs.workspace import PRELOAD

    on = {each.name: True for each in PASSES}
    passes = [row["module"] for phase in {each.phase for each in PASSES} for row in select(phase, on, "")]
    processes = Processes([*PRELOAD, "jsonschema", *sorted({name.partition(":")[0] for name in passes})])
    atexit.register(processes.close)
    with chdir(Path(__file__).parents[2]), mock.patch.dict(os.environ, _FIRST_ENVIRONMENT, clear=True):
        return processes._requests()


def can_share(env):
    """False if workers must inherit something from the run: a tool's variable, a private network or disk."""
    return all(name.startswith("HTPFLOW_") for name in env) and _namespaces() == _FIRST_NAMESPACES


def _namespaces():
    return {link.readlink() for link in Path("/proc/thread-self/ns").glob("*")}


# Whichever test needs the server first must not leave its own settings in it.
_FIRST_ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
_FIRST_NAMESPACES = _namespaces()

if __name__ == "__main__":
    with socket.socket(fileno=int(sys.argv.pop(1))) as inherited:
        executor.Processes = lambda _: SharedProcesses(inherited)
        runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
