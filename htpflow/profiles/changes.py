"""What differs between two profiles: each total's change, and the nodes and kernels that it comes from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, TypedDict

from htpflow.profiles.figures import COSTS, TOTALS, Grouping, Unit, costs_by, total_of, written_change
from htpflow.profiles.profile import Profile
from htpflow.text import counted

# The totals that each of COSTS can account for, the most informative first.
_TOTALS_OF = {"warm_cycles": ("warm_work_cycles",), "cycles": ("cycles", "work_cycles")}


class ChangeJson(TypedDict):
    name: str
    unit: Unit
    before: float | None
    after: float | None
    delta: float
    percent: float | None


class Change(NamedTuple):
    """A figure before and after. None means that this side lacks the figure, the node or the kernel."""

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
        """The change as text, such as "+1,200 (+3.1%)". Decibels get no percentage."""
        if not self.delta:
            return "same"
        delta = written_change(self.delta, self.unit)
        if self.before is None or self.after is None:
            return f"{delta} ({'new' if self.before is None else 'gone'})"
        return delta if self.percent is None or self.unit == "dB" else f"{delta} ({self.percent:+.1f}%)"

    def to_json(self) -> ChangeJson:
        percent = None if self.percent is None or self.unit == "dB" else round(self.percent, 3)
        return {
            "name": self.name,
            "unit": self.unit,
            "before": self.before,
            "after": self.after,
            "delta": round(self.delta, 9 if self.unit == "score" else 3),
            "percent": percent,
        }


def total_changes(before: Profile, after: Profile) -> list[Change]:
    """The change in each of TOTALS that both profiles have, even if it is zero."""
    changes = (
        Change(name, f.unit, total_of(before, name), total_of(after, name)) for name, f in TOTALS.items()
    )
    return [change for change in changes if change.before is not None and change.after is not None]


class Blame(NamedTuple):
    """A total's change, split over nodes or kernels. `rows` and `remainder` add up to it.

    Attributes:
        rows: Those that moved, the largest move first.
        remainder: What no row accounts for. Ops overlap, so elapsed cycles are not the sum of theirs.
    """

    grouping: Grouping
    total: Change
    rows: list[Change]
    remainder: Change

    def notable(self) -> list[Change]:
        """The rows, without those under 1% of the largest: rounding moves many by a cycle."""
        return [row for row in self.rows if 100 * abs(row.delta) >= abs(self.rows[0].delta)]

    def rest(self, shown: Sequence[Change]) -> list[Change]:
        """The rows that make `shown` add up to the total: all other rows as one, and the remainder."""
        names = {row.name for row in shown}
        others = [row.delta for row in self.rows if row.name not in names]
        name = f"({counted(len(others), f'other {self.grouping}')})"
        folded = Change(name, self.total.unit, 0, round(sum(others), 3))
        return [change for change in (folded, self.remainder) if change.delta]


def blame(
    before: Profile, after: Profile, grouping: Grouping, cost: str, total: Change | None = None
) -> Blame | None:
    """Attribute a change in `total` to nodes or kernels.

    If `cost` is in other units, the total that goes with it is used. Returns None if nothing changed, or if
    the two profiles have no rows that can be matched.
    """
    old, new = (_costs(side, grouping, cost) for side in (before, after))
    if not (any(old.values()) and any(new.values())):
        return None
    if grouping == "node" and _names_nodes(before) != _names_nodes(after):
        return None
    unit, listed = COSTS[cost].unit, (sum(old.values()), sum(new.values()))
    if total is None or total.unit != unit:
        totals = {change.name: change for change in total_changes(before, after)}
        known = (totals[name] for name in _TOTALS_OF.get(cost, (cost,)) if name in totals)
        total = next(known, Change(cost, unit, *listed))
    changes = (Change(name, unit, old.get(name), new.get(name)) for name in old | new)
    rows = sorted((row for row in changes if row.delta), key=lambda row: (-abs(row.delta), row.name))
    name = "(remainder: overlap and idle time)" if total.name == "cycles" else "(remainder)"
    left = round((total.before or 0) - listed[0], 3), round((total.after or 0) - listed[1], 3)
    return Blame(grouping, total, rows, Change(name, unit, *left)) if rows or total.delta else None


def _names_nodes(profile: Profile) -> bool:
    return any(op.node for op in profile.ops)


def _costs(profile: Profile, grouping: Grouping, cost: str) -> dict[str, float]:
    """The cost of each row.

    Work that belongs to no node is keyed by its kernel alone, so it matches at any shape.
    """
    if grouping == "node" and _names_nodes(profile):
        ops = (op if op.node else replace(op, node=f"{op.kernel or 'work'} (no node)") for op in profile.ops)
        profile = replace(profile, ops=tuple(ops))
    return costs_by(profile, grouping, cost)


def mismatch(before: Profile, after: Profile) -> str | None:
    """Why two profiles are not comparable, if they are not. An imported file may name no SoC."""
    if before.route != after.route:
        return f"the routes differ ({before.route} and {after.route})"
    if before.soc and after.soc and before.soc.casefold() != after.soc.casefold():
        return f"the SoCs differ ({before.soc} and {after.soc})"
    if before.measured != after.measured:
        return "only one of them was measured on a device"
    return None
