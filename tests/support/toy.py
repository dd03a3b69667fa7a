"""A pipeline of text files, which tests the engine in milliseconds and with no model."""

import sys
import time
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from htpflow.checks import failed, passed
from htpflow.engine.action import Action
from htpflow.engine.cluster.executor import ClusterExecutor
from htpflow.engine.execution.executor import LocalExecutor
from htpflow.engine.remote.address import Address
from htpflow.engine.remote.cache import SharedCache
from htpflow.engine.session import Session
from htpflow.engine.store import Store
from htpflow.engine.task import Cause, Made, Task

TOOLS = "tests.support.toy_tools"


@dataclass(frozen=True, eq=False)
class Step(Task):
    """Shouts a user's file, or what another step made."""

    word: str
    source: "Path | Step"
    function: str = "shout"
    params: dict = field(default_factory=dict)
    max_length: int = 100
    options: dict = field(default_factory=dict)

    @property
    def name(self):
        return f"toy:{self.word}"

    def needs(self):
        return [self.source] if isinstance(self.source, Step) else []

    def make(self, job):
        text = job.made(self.source).files["out.txt"] if self.needs() else job.source(self.source)
        record = job.run(Action(f"{TOOLS}:{self.function}", {"in.txt": text}, self.params, **self.options))
        return Made(record.files, record.evidence)

    def check(self, made):
        yield (passed if made.evidence["length"] <= self.max_length else failed)("length", "Its length.")

    def causes(self, job):
        return {name: Cause(value) for name, value in self.params.items()}


@dataclass(frozen=True, eq=False)
class Chain(Step):
    """Shouts what its function made, and shows only that, so the first output is an intermediate."""

    def make(self, job):
        first = super().make(job).files["out.txt"]
        words = job.remember(["words", first.digest], lambda: job.path(first).read_text().split())
        record = job.run(Action(f"{TOOLS}:shout", {"in.txt": first}, {"suffix": self.params["suffix"] * 2}))
        return Made(record.files, {**record.evidence, "first_word": words[0]}, {"first": first})


@dataclass(frozen=True, eq=False)
class Reader(Step):
    """Shouts what a Chain kept."""

    def make(self, job):
        record = job.run(
            Action(f"{TOOLS}:shout", {"in.txt": job.made(self.source).kept["first"]}, self.params)
        )
        return Made(record.files, record.evidence)


def build(folder, *tasks, force=False, remote=None, scheduler=None, pin=False):
    """Build the tasks and what they need, in order, as a new process would. Gives results by word.

    `remote` is a shared cache's URL or Address. Its warnings, and a cluster's, go to stderr.
    """
    store, warn = Store(folder / "store"), partial(print, file=sys.stderr)
    if remote:
        remote = remote if isinstance(remote, Address) else Address(str(remote))
        store.shared = {"toy": SharedCache(remote, store, warn)}
    session = Session(tasks, store, folder / "build")
    executor = ClusterExecutor(store, scheduler, remote, warn) if scheduler else LocalExecutor(store)
    try:
        for task in session.tasks.values():
            if session.probe(task).status != "blocked":
                session.build(task, executor, force=force)
        if pin:
            session.pin("toy")
        return {task.word: session.probe(task) for task in session.tasks.values()}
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
