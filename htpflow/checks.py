"""The Check record: one verdict of a gate."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["pass", "skip", "warn", "fail"]


@dataclass(frozen=True)
class Check:
    """The verdict of one check.

    `id` is stable across releases. `subjects` are the user's own tensor, node or SoC names.
    """

    id: str
    status: Status
    message: str
    subjects: tuple[str, ...] = ()
    data: Mapping[str, Any] = field(default_factory=dict)
    forecast: bool = False  # It warns of a wait in a later task, so it is printed before that starts.

    def to_json(self) -> dict[str, Any]:
        return {
            "id": self.id,
            "status": self.status,
            "subjects": list(self.subjects),
            "message": self.message,
            "data": dict(self.data),
        }


def passed(id: str, message: str, subjects: Iterable[str] = (), **data: Any) -> Check:
    return Check(id, "pass", message, tuple(subjects), data)


def skipped(id: str, reason: str, subjects: Iterable[str] = (), **data: Any) -> Check:
    return Check(id, "skip", reason, tuple(subjects), data)


def warned(id: str, message: str, subjects: Iterable[str] = (), **data: Any) -> Check:
    return Check(id, "warn", message, tuple(subjects), data)


def failed(id: str, message: str, subjects: Iterable[str] = (), **data: Any) -> Check:
    return Check(id, "fail", message, tuple(subjects), data)


def worst(checks: Iterable[Check]) -> Status:
    """A gate's status. A skipped check ranks with a passed one."""
    statuses = {check.status for check in checks}
    return "fail" if "fail" in statuses else "warn" if "warn" in statuses else "pass"
