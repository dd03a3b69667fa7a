"""What the engine schedules: a Task makes files through Actions, and then judges them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol

from typing_extensions import TypeVar

from htpflow.checks import Check
from htpflow.engine.action import Action, File, Files, Json, Record

# A task's evidence: a TypedDict, which the Action that writes it and the gate that reads it share.
E = TypeVar("E", covariant=True, default=Any)


@dataclass(frozen=True)
class Made(Generic[E]):
    """What a task made.

    Attributes:
        files: Shown in the task's folder. Names that end in ".log" are not deliverables.
        evidence: The facts that its gate and later tasks read.
        kept: For later tasks only.
    """

    files: Files = field(default_factory=dict)
    evidence: E = field(default_factory=dict)  # type: ignore[assignment]
    kept: Files = field(default_factory=dict)


class Cause(NamedTuple):
    """One thing that a task depends on, for saying why it runs.

    A change reads "<label> 8 -> 4". Without `shown` it reads "<label>" alone, which suits digests.
    A cause that comes or goes reads "<label> added" or "<label> removed", unless it has a `default`.
    """

    value: Json
    shown: bool = True
    default: Json = None


Causes = Mapping[str, Cause]


class Job(Protocol):
    """A task's only access to files, Actions and other tasks."""

    def made(self, task: "Task[E]") -> Made[E]:
        """The result of a task that this one needs, directly or indirectly."""

    def source(self, path: Path) -> File:
        """A user's file, hashed unless it is known to be unchanged."""

    def run(self, action: Action) -> Record:
        """The Action's record, from the store if it is there."""

    def path(self, file: File) -> Path:
        """Where to read a file. Reading costs time in every run, unless it is done inside `remember`."""

    def put(self, data: bytes) -> File:
        """Store a small file that was made without an Action."""

    def remember(self, key: Json, compute: Callable[[], Json], preload: tuple[str, ...] = ()) -> Json:
        """`compute()`, kept under `key` and all of htpflow's source: for pure work that is slow.

        `preload` has the slow modules of an Action that a new value likely needs. The fork server imports
        them meanwhile.
        """


class Task(ABC, Generic[E]):
    """A unit of scheduling, which makes files through Actions and then checks them.

    `make` and `check` are called in every run, and by `status`, so both must be cheap. All real work is in
    Actions. If nothing may run, `Job.run` raises out of `make` at the first Action that is not cached.
    """

    @property
    @abstractmethod
    def name(self) -> str:
        """Words joined by colons. The task's folder in the build folder mirrors them."""

    @property
    def group(self) -> str:
        """The first word of its name. Each group, such as a pipeline, has a folder in the build folder."""
        return self.name.partition(":")[0]

    @property
    def folder(self) -> str:
        """Its own folder, within its group's."""
        return self.name.partition(":")[2].replace(":", "/")

    @property
    def subject(self) -> str:
        """What the user added to the spec, if this task is new."""
        return self.name

    @property
    def artifact(self) -> str:
        """The prefix of its main files' names. The summary table gives their size."""
        return ""

    @property
    def labels(self) -> Mapping[str, str | None]:
        """The fields that head its gate report."""
        return {}

    def needs(self) -> Iterable["Task"]:
        """The tasks whose gates must not fail before this one starts."""
        return ()

    def awaits(self) -> Iterable["Task"]:
        """Those of its needs that only have to pass their gates.

        Its Actions may run at the same time as theirs.
        """
        return ()

    @abstractmethod
    def make(self, job: Job) -> Made[E]: ...

    @abstractmethod
    def check(self, made: Made[E]) -> Iterable[Check]:
        """The gate: a pure function of the evidence and the spec."""

    def causes(self, job: Job) -> Causes:
        """What this task takes from the spec and from users' files, by label. It may not call `made`."""
        return {}

    def figure(self, made: Made[E]) -> str:
        """Its key figure for the summary table, such as "27.2 dB"."""
        return ""


def with_needs(tasks: Iterable[Task]) -> dict[str, Task]:
    """The tasks and all that they need, by name, each after its needs."""
    found: dict[str, Task] = {}

    def visit(task: Task) -> None:
        if task.name not in found:
            for need in task.needs():
                visit(need)
            found[task.name] = task

    for task in tasks:
        visit(task)
    return found
