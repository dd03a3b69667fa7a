"""A profile's rows as the Markdown table of llama.cpp's own profile script."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from htpflow.errors import InputError
from htpflow.profiles.profile import Op, Profile
from htpflow.profiles.readers.llama_cpp import ROUTE
from htpflow.text import Table

HEADINGS = {
    "node": "Node",
    "op": "Op",
    "dims": "Dims",
    "dtypes": "DTypes",
    "max-pmu": "Max {pmu}",
    "avg-pmu": "Avg {pmu}",
    "tot-usec": "Tot usec",
    "tot-cycles": "Tot Cycles",
    "max-usec": "Max usec",
    "avg-usec": "Avg usec",
    "max-cycles": "Max Cycles",
    "avg-cycles": "Avg Cycles",
    "count": "Count",
}
_TEXT = ("node", "op", "dims", "dtypes")
_DEFAULT_WIDTHS = {"dims": 40}


@dataclass(frozen=True)
class Layout:
    """The table's order and column widths.

    `sort` and the keys of `widths` are among HEADINGS. A width of 0 hides its column.
    """

    top: int = 100
    sort: str | None = None
    pmu_index: int | None = None
    pmu_name: str | None = None
    widths: Mapping[str, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.sort in ("max-pmu", "avg-pmu") and self.pmu_index is None:
            raise InputError(f"Cannot sort by {self.sort} without --pmu-index.")


def column_table(profile: Profile, layout: Layout) -> str:
    """The rows as a table.

    Text sorts ascending and figures descending. Sorting by a total adds its column.
    """
    sort = layout.sort or _default_order(profile)
    rows = _sorted([_cells(op, layout.pmu_index) for op in profile.ops], sort)[: layout.top]
    if layout.pmu_index is not None and all(row["max-pmu"] is None for row in rows):
        raise InputError(
            f"This profile has no PMU counter {layout.pmu_index}. "
            "Run llama.cpp with GGML_HEXAGON_PROFILE=2, which logs counters 0 to 7."
        )
    widths = {**_DEFAULT_WIDTHS, **layout.widths}
    columns = [name for name in HEADINGS if widths.get(name) != 0 and _shown(name, rows, sort, profile)]
    pmu = layout.pmu_name or f"#{layout.pmu_index}"
    table = Table(
        [HEADINGS[name].format(pmu=pmu).ljust(widths.get(name, 0)) for name in columns],
        [[_fitted(row[name], widths.get(name)) for name in columns] for row in rows],
    )
    return f"# Profile Report (Top {layout.top} Ops sorted by {sort})\n\n{table.markdown()}"


def _default_order(profile: Profile) -> str:
    if profile.route == ROUTE:
        return "max-usec"
    return "tot-cycles" if any(op.cycles for op in profile.ops) else "count"


def _shown(column: str, rows: list[dict[str, Any]], sort: str, profile: Profile) -> bool:
    if column.startswith("tot-"):
        return column == sort
    return any(row[column] is not None for row in rows) or (column == "dtypes" and profile.route == ROUTE)


def _cells(op: Op, pmu_index: int | None) -> dict[str, Any]:
    def average(total: float | None) -> float | None:
        return None if total is None else total / max(op.count, 1)

    def counter(counters: tuple[int, ...] | None) -> int | None:
        return (
            counters[pmu_index] if counters and pmu_index is not None and pmu_index < len(counters) else None
        )

    return {
        "node": op.node,
        "op": op.kernel,
        "dims": op.dims,
        "dtypes": op.dtypes,
        "max-pmu": counter(op.max_pmu),
        "avg-pmu": average(counter(op.pmu)),
        "tot-usec": None if op.usec is None else float(op.usec),
        "tot-cycles": op.cycles,
        "max-usec": op.max_usec,
        "avg-usec": average(op.usec),
        "max-cycles": op.max_cycles,
        "avg-cycles": average(op.cycles),
        "count": op.count,
    }


def _sorted(rows: list[dict[str, Any]], column: str) -> list[dict[str, Any]]:
    if column in _TEXT:
        return sorted(rows, key=lambda row: row[column] or "")
    return sorted(rows, key=lambda row: -(row[column] or 0))


def _fitted(value: str | float | None, width: int | None) -> str:
    text = "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)
    return text if width is None or len(text) <= width else (text[: max(width - 3, 0)] + "...")[:width]
