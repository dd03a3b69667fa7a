"""A pipeline of text files, which tests the engine in milliseconds and with no model."""

import ctypes
import os
import subprocess
import time
from dataclasses import dataclass, field
from pathlib import Path

from htpflow.checks import failed, passed
from htpflow.engine.action import Action
from htpflow.engine.executor import LocalExecutor
from htpflow.engine.session import Session
from htpflow.engine.store import Store
from htpflow.engine.task import Cause, Made, Task
from htpflow.errors import InputError


def shout(suffix=""):
    print("shouting")
    Path("out.txt").write_text(Path("in.txt").read_text().strip().upper() + suffix)
    return {"length": Path("out.txt").stat().st_size}


def misbehave(how, path=None):
    print("before the end")
    Path("out.txt").write_text("half")
    if how == "segfault":
        ctypes.string_at(0)
    elif how == "hang":
        child = subprocess.Popen(["sleep", "600"])
        Path(path).write_text(f"{os.getpid()} {child.pid}")
        time.sleep(600)
    elif how == "exit":
        os._exit(0)
    elif how == "refuse":
        raise InputError("no good")
    elif how == "edit":
        before = Path(path).read_bytes()
        Path(path).write_text("meanwhile")
        Path(path).write_bytes(before)
        return {"length": 4}
    raise KeyError("surprise")


def where_am_i():
    return {"pid": os.getpid(), "files": sorted(os.listdir()), "zone": os.environ["TZ"]}  # noqa: PTH208


@dataclass(frozen=True, eq=False)
class Step(Task):
    """Shouts a user's file, or what another step made."""

    word: str
    source: "Path | Step"
    function: str = "shout"
    params: dict = field(default_factory=dict)
    max_length: int = 100

    @property
    def name(self):
        return f"toy:{self.word}"

    def needs(self):
        return [self.source] if isinstance(self.source, Step) else []

    def make(self, job):
        text = job.made(self.source).files["out.txt"] if self.needs() else job.source(self.source)
        record = job.run(Action(f"{__name__}:{self.function}", {"in.txt": text}, self.params))
        return Made(record.files, record.evidence)

    def check(self, made):
        yield (passed if made.evidence["length"] <= self.max_length else failed)("length", "Its length.")

    def causes(self, job):
        return {name: Cause(value) for name, value in self.params.items()}


def build(folder, *tasks, force=False):
    """Build the tasks and what they need, in order, as a new process would. Gives results by word."""
    store = Store(folder / "store")
    session, executor = Session(tasks, store, folder / "build"), LocalExecutor(store)
    try:
        return {
            task.word: session.probe(task)
            if session.probe(task).status == "blocked"
            else session.build(task, executor, force=force)
            for task in session.tasks.values()
        }
    finally:
        executor.close()
        store.close()


def statuses(results):
    return [result.status for result in results.values()]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
