"""The status and the result of one task."""

from dataclasses import dataclass, field
from typing import Literal

from htpflow.checks import Check, worst
from htpflow.engine.action import Action, Json
from htpflow.engine.outputs import GATE, Contents
from htpflow.engine.task import Made, Task
from htpflow.errors import HtpflowError

# "stale" is only seen before a task has been built.
Status = Literal["ran", "restored", "fresh", "failed", "blocked", "stale"]


@dataclass(frozen=True)
class Result:
    """The status of one task, and what it made.

    Attributes:
        made: None unless every Action of the task has a record.
        contents: What its folder should hold, by name within the pipeline's folder.
        outdated: Those of `contents` that were not in place.
        actions: Those that it asked for, up to the first without a record.
        waits_for: The task that it needs and that failed or is stale.
        shared: Whether a record came from a shared cache in this run.
    """

    task: Task
    status: Status
    made: Made | None = None
    checks: tuple[Check, ...] = ()
    contents: Contents = field(default_factory=dict)
    outdated: tuple[str, ...] = ()
    actions: tuple[Action, ...] = ()
    error: HtpflowError | None = None
    waits_for: str | None = None
    seconds: float = 0
    why: str = ""
    shared: bool = False

    @property
    def usable(self) -> bool:
        """Whether the tasks that need this one can go on."""
        return self.made is not None and self.status != "failed"

    @property
    def artifacts_in_place(self) -> bool:
        """Whether its folder is right, apart from the gate report."""
        return set(self.outdated) <= {f"{self.task.folder}/{GATE}"}

    @property
    def tools(self) -> dict[str, str]:
        return {name: version for action in self.actions for name, version in action.tools.items()}

    @property
    def exit_code(self) -> int:
        return self.error.exit_code if self.error else int(self.status == "failed")

    def to_json(self) -> Json:
        error = {"error": str(self.error)} if self.error else {}
        gate = {"gate": worst(self.checks)} if self.made else {}
        summary = {"name": self.task.name, "status": self.status, "seconds": round(self.seconds, 3)}
        return {**summary, "why": self.why, **gate, **error}


def gate_report(task: Task, made: Made, checks: tuple[Check, ...]) -> Json:
    return {
        "schema": 1,
        **task.labels,
        "status": worst(checks),
        "task": task.name,
        "needs": [need.name for need in task.needs()],
        "figure": task.figure(made),
        "checks": [check.to_json() for check in checks],
    }
