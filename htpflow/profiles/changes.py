"""What differs between two profiles."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from htpflow.profiles.figures import COSTS, TOTALS, Grouping, Unit, costs_by, total_of, written_change
from htpflow.profiles.profile import Profile


class Change(NamedTuple):
    """None: that side lacks the figure, the node or the kernel."""

    name: str
    unit: Unit
    before: float | None
    after: float | None

    @property
    def delta(self) -> float:
        return (self.after or 0) - (self.before or 0)

    @property
    def percent(self) -> float | None:
        return 100 * self.delta / abs(self.before) if self.before and self.after is not None else None

    @property
    def amount(self) -> str:
        """Such as "+1,200 (+3.1%)". Decibels are a ratio already."""
        if not self.delta:
            return "same"
        delta = written_change(self.delta, self.unit)
        if self.before is None or self.after is None:
            return f"{delta} ({'new' if self.before is None else 'gone'})"
        return delta if self.percent is None or self.unit == "dB" else f"{delta} ({self.percent:+.1f}%)"

    def to_json(self) -> dict[str, Any]:
        percent = None if self.percent is None or self.unit == "dB" else round(self.percent, 3)
        return {**self._asdict(), "delta": round(self.delta, 3), "percent": percent}


def total_changes(before: Profile, after: Profile) -> list[Change]:
    """Each of TOTALS that both have, moved or not."""
    changes = (
        Change(name, f.unit, total_of(before, name), total_of(after, name)) for name, f in TOTALS.items()
    )
    return [change for change in changes if change.before is not None and change.after is not None]


def row_changes(before: Profile, after: Profile, grouping: Grouping, cost: str) -> list[Change]:
    """The nodes or kernels whose cost moved, the largest move first."""
    old, new = costs_by(before, grouping, cost), costs_by(after, grouping, cost)
    if not old or not new:
        return []
    changes = (Change(name, COSTS[cost].unit, old.get(name), new.get(name)) for name in old | new)
    return sorted((change for change in changes if change.delta), key=lambda c: (-abs(c.delta), c.name))


def notable(changes: Sequence[Change], top: int) -> list[Change]:
    """The first of `row_changes`, without those under 1% of the largest: rounding moves many by a cycle."""
    return [change for change in changes[:top] if 100 * abs(change.delta) >= abs(changes[0].delta)]


def mismatch(before: Profile, after: Profile) -> str | None:
    """Why their figures do not mean the same, if they do not. An imported file may name no SoC."""
    if before.route != after.route:
        return f"the routes differ ({before.route} and {after.route})"
    if before.soc and after.soc and before.soc.casefold() != after.soc.casefold():
        return f"the SoCs differ ({before.soc} and {after.soc})"
    if before.measured != after.measured:
        return "only one of them was measured on a device"
    return None
