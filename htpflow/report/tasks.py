"""What a run did with each task, for what a build folder cannot say: which broke, and which were blocked."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from htpflow.report.snapshot import Snapshot

# Each has `name`, `status` and `needs`, and may have `error` and its `place` in the spec.
Tasks = Sequence[Mapping[str, Any]]


class Unfinished(NamedTuple):
    task: str
    blocked: bool
    reason: str
    place: str = ""


def unfinished(snapshots: Iterable[Snapshot], tasks: Tasks | None) -> list[Unfinished]:
    """The tasks that were blocked, and those that failed with no finding to show for it."""
    judged = {gate.task for snapshot in snapshots for gate in snapshot.current() if gate.status != "pass"}
    stopped = {task["name"] for task in tasks or () if task["status"] in ("failed", "blocked")}
    found = []
    for task in tasks or ():
        if task["status"] == "blocked":
            causes = ", ".join(need for need in task.get("needs", ()) if need in stopped)
            found.append(Unfinished(task["name"], True, f"Blocked by {causes or 'an earlier failure'}."))
        elif task["status"] == "failed" and task["name"] not in judged:
            reason = task.get("error") or "It broke before its gate ran."
            found.append(Unfinished(task["name"], False, reason, task.get("place") or ""))
    return found
