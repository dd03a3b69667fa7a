"""The figures of a profile by name: how each is totalled, split over nodes, labelled and written."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from htpflow.profiles.profile import Op, Profile, Total, sum_of
from htpflow.text import byte_size, score_text

Unit = Literal["cycles", "usec", "bytes", "dB", "count", "score"]
Grouping = Literal["node", "kernel", "op type"]


class Figure(NamedTuple):
    label: str
    unit: Unit


TOTALS = {
    "cycles": Figure("cycles", "cycles"),
    "work_cycles": Figure("work cycles", "cycles"),
    "usec": Figure("time", "usec"),
    "warm_usec": Figure("warm time", "usec"),
    "warm_work_cycles": Figure("warm work cycles", "cycles"),
    "dram_bytes": Figure("DRAM traffic", "bytes"),
    "vtcm_bytes": Figure("VTCM traffic", "bytes"),
    "spill_bytes": Figure("spill", "bytes"),
}

# What a row can cost, the most informative first.
COSTS = {
    "warm_cycles": Figure("warm cycles", "cycles"),
    "cycles": Figure("cycles", "cycles"),
    "usec": Figure("time", "usec"),
    "dram_bytes": Figure("DRAM traffic", "bytes"),
    "vtcm_bytes": Figure("VTCM traffic", "bytes"),
    "dram_write_bytes": Figure("DRAM writes", "bytes"),
    "count": Figure("kernels", "count"),
}

LABELS = {name: figure.label for name, figure in (COSTS | TOTALS).items()}

_WRITERS: dict[Unit, Callable[[float], str]] = {
    "cycles": lambda value: f"{value:,.0f}",
    "usec": lambda value: f"{value:,.1f}".removesuffix(".0") + " us",
    "bytes": byte_size,
    "dB": lambda value: f"{value:.{2 if abs(value) < 1 else 1}f} dB",
    "count": lambda value: f"{value:,.0f}",
    "score": score_text,
}


def written(value: float | None, unit: Unit) -> str:
    return "-" if value is None else _WRITERS[unit](value)


def written_change(change: float, unit: Unit) -> str:
    return ("+" if change > 0 else "") + written(change, unit)


def total_of(profile: Profile, figure: str) -> float | None:
    """The value of one of TOTALS."""
    if figure.startswith("warm_"):
        return profile.runs.median(figure.removeprefix("warm_")) if profile.runs else None
    return value_of(profile.total, figure)


def value_of(record: Op | Total, figure: str) -> float | None:
    """A field, or reads and writes together."""
    if figure == "dram_bytes":
        return sum_of((record.dram_read_bytes, record.dram_write_bytes))
    if figure == "vtcm_bytes":
        return sum_of((record.vtcm_read_bytes, record.vtcm_write_bytes))
    value: float | None = getattr(record, figure)
    return value


def best_cost(*profiles: Profile, prefer: Iterable[str] = ()) -> str:
    """The first of `prefer`, then of COSTS, that the rows of every profile have."""
    for cost in (*prefer, *COSTS):
        if all(any(value_of(op, cost) for op in profile.ops) for profile in profiles):
            return cost
    return "count"


def whole_of(profile: Profile, cost: str) -> float:
    """The total that percentages refer to. A source may list only its costliest rows."""
    listed = sum(value_of(op, cost) or 0 for op in profile.ops)
    return max(listed, (cost == "cycles" and profile.total.work_cycles) or 0) or 1


def costs_by(profile: Profile, grouping: Grouping, cost: str) -> dict[str, float]:
    """One of COSTS for each node, kernel or op type, the costliest first."""
    sums: dict[str, float] = {}
    rows = {"node": profile.ops, "kernel": profile.kernels or profile.ops, "op type": profile.op_types}
    for op in rows[grouping]:
        if name := op.owner if grouping == "node" else op.kernel:
            sums[name] = sums.get(name, 0) + (value_of(op, cost) or 0)
    return dict(sorted(sums.items(), key=lambda item: (-item[1], item[0])))
