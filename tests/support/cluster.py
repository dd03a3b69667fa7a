"""A real Dask scheduler on loopback, and real `htpflow worker`s, each in a folder of its own."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

from tests.support.project import ROOT, Project

_SCHEDULER = f"""
import asyncio, sys
sys.path.insert(0, {str(ROOT)!r})
from distributed import Scheduler

async def main():
    async with Scheduler(host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0") as it:
        print(it.address, flush=True)
        await it.finished()

asyncio.run(main())
"""


class Cluster:
    def __init__(self, folder, stack):
        self._folder, self._stack = folder, stack
        command = [sys.executable, "-c", _SCHEDULER]
        self.scheduler = self._own(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        )
        self.address = self.scheduler.stdout.readline().strip()
        assert self.address.startswith("tcp://127.0.0.1:")
        self.workers = {}

    def start(self, name, *arguments, **env):
        (self._folder / name).mkdir(parents=True)
        home = Project(self._folder / name, env={"TMPDIR": str(self._folder / name), **env})
        self.workers[name] = self._own(home.start("worker", self.address, "--name", name, *arguments))

    def wait_for(self, *names):
        for name in names:
            assert "serves" in self.workers[name].stdout.readline(), self.workers[name].stderr.read()

    def worker_running(self, function):
        """The name of one that is in the middle of an Action, or None."""
        for name in self.workers:
            with suppress(FileNotFoundError):
                if any(function in call.read_text() for call in self.store(name).glob("tmp/*/call.json")):
                    return name
        return None

    def store(self, name):
        return self._folder / name / ".htpflow/v1"

    def _own(self, process):
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process


@contextmanager
def running_cluster(folder):
    with ExitStack() as stack:
        yield Cluster(folder, stack)
