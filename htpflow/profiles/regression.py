"""The regression gate, and the costliest nodes for a budget's message."""

from typing import Any, NotRequired, TypedDict

from htpflow.checks import Check, failed, passed, warned
from htpflow.profiles.changes import Change, ChangeJson, blame, mismatch, total_changes
from htpflow.profiles.figures import COSTS, LABELS, best_cost, costs_by, whole_of, written, written_change
from htpflow.profiles.profile import Profile

NAMED = 5
ACCEPT = "take this profile as the baseline with `htpflow accept SPEC`"

# Only the first group that both profiles have figures in is judged: warm runs before the cold one, and
# traffic only where there is no time.
_JUDGED = (
    ("warm_usec", "warm_work_cycles"),
    ("cycles", "usec"),
    ("work_cycles",),
    ("dram_bytes", "vtcm_bytes", "spill_bytes"),
)
_EXPLAINED_BY = {
    "usec": ("usec",),
    "dram_bytes": ("dram_bytes",),
    "vtcm_bytes": ("vtcm_bytes",),
    "spill_bytes": ("dram_write_bytes", "dram_bytes"),
}


class Share(TypedDict):
    """One node's or kernel's share of a change."""

    name: str
    delta: float


class JudgedFigure(TypedDict):
    """A figure's change. `blame` adds up to `total`, and `nodes` are those in it that grew."""

    change: ChangeJson
    spread_percent: float
    nodes: list[str]
    blame: list[Share]
    total: NotRequired[ChangeJson]


class Compared(TypedDict):
    """A profile against its baseline. There are no `figures` only if `mismatch` says why."""

    mismatch: str | None
    basis: str
    soc_unknown: bool
    figures: list[JudgedFigure]


def compare_to_baseline(profile: Profile, baseline: Profile) -> Compared:
    """Compact evidence for `regression_check`, whatever the limit."""
    reason = mismatch(baseline, profile)
    shared = [] if reason else total_changes(baseline, profile)
    groups = ([change for change in shared if change.name in group] for group in _JUDGED)
    judged = next(filter(None, groups), [])
    return {
        "mismatch": None if judged else reason or "they have no figure in common",
        "basis": profile.basis,
        "soc_unknown": bool(profile.soc) and not baseline.soc,
        "figures": [_figure_evidence(change, profile, baseline) for change in judged],
    }


def regression_check(evidence: Compared, max_percent: float | None) -> Check:
    """Judges the figure that grew most beyond its spread. With no limit, growth is a warning."""
    if evidence["mismatch"]:
        return failed(
            "baseline-mismatch",
            f"The baseline cannot be compared with this profile: {evidence['mismatch']}. "
            f"Name a baseline of the same route and SoC, or {ACCEPT}.",
        )
    figure = max(evidence["figures"], key=_excess_percent)
    change = figure["change"]
    data: dict[str, Any] = {
        "figure": change["name"],
        "max_percent": max_percent,
        "before": change["before"],
        "after": change["after"],
        "percent": change["percent"],
        "spread_percent": figure["spread_percent"],
    }
    moved = _sentence(figure, evidence["basis"])
    if _excess_percent(figure) > (max_percent or 0):
        nodes, causes, data["blame"] = figure["nodes"], _causes(figure), figure["blame"]
        if max_percent is None:
            advice = "Set gates.max_regression_percent to enforce a limit."
            return warned("regression", f"{moved}.{causes} {advice}", nodes, **data)
        limit = f"gates.max_regression_percent is {max_percent:g}"
        return failed("regression", f"{moved}; {limit}.{causes} Undo the change, or {ACCEPT}.", nodes, **data)
    if evidence["soc_unknown"]:
        doubt = f"The baseline names no SoC, so it may be another's. To be sure, {ACCEPT}."
        return warned("regression", f"{moved}. {doubt}", **data)
    return passed("regression", f"{moved}.", **data)


def costliest_nodes(profile: Profile, figure: str = "usec", limit: int = NAMED) -> dict[str, str]:
    """The nodes that add most to a total such as "usec" or "spill_bytes", as JSON evidence.

    Keys are a Check's subjects. Values are for its message: "conv1 (5,862 cycles, 41%)".
    """
    cost = best_cost(profile, prefer=_EXPLAINED_BY.get(figure, ()))
    costs = costs_by(profile, "node", cost)
    label, unit = COSTS[cost]
    whole = whole_of(profile, cost)
    suffix = {"usec": "", "bytes": f" of {label}"}.get(unit, f" {label}")
    return {
        node: f"{node} ({written(value, unit)}{suffix}, {value / whole:.0%})"
        for node, value in list(costs.items())[:limit]
        if value
    }


def _figure_evidence(change: Change, profile: Profile, baseline: Profile) -> JudgedFigure:
    timed = "work_cycles" if change.name.endswith("work_cycles") else "usec"
    spreads = [side.runs.spread_percent(timed) or 0 for side in (profile, baseline) if side.runs]
    evidence = JudgedFigure(
        change=change.to_json(), spread_percent=max(spreads, default=0), nodes=[], blame=[]
    )
    cost = best_cost(baseline, profile, prefer=_EXPLAINED_BY.get(change.name, ()))
    split = blame(baseline, profile, "node", cost, change) or blame(baseline, profile, "kernel", cost, change)
    if split is None:
        return evidence
    grown = [row for row in split.notable() if row.delta > 0][:NAMED]
    shown = grown + [row for row in split.notable() if row.delta < 0][:NAMED]
    owners = {op.owner for op in profile.ops}
    return {
        **evidence,
        "total": split.total.to_json(),
        "nodes": [row.name for row in grown if row.name in owners],
        "blame": [{"name": row.name, "delta": round(row.delta, 3)} for row in (*shown, *split.rest(shown))],
    }


def _change(data: ChangeJson) -> Change:
    return Change(data["name"], data["unit"], data["before"], data["after"])


def _excess_percent(figure: JudgedFigure) -> float:
    """The growth beyond measurement noise.

    The tools give whole microseconds, so a change of one may be rounding.
    """
    change = _change(figure["change"])
    growth = change.delta - (1 if change.unit == "usec" else 0)
    if not change.before:
        return float("inf") if growth > 0 else float("-inf")
    return 100 * growth / change.before - figure["spread_percent"]


def _sentence(figure: JudgedFigure, basis: str) -> str:
    change = _change(figure["change"])
    before, after = written(change.before, change.unit), written(change.after, change.unit)
    moved = f"{before} -> {after}, {change.amount}" if change.delta else f"{after}, unchanged"
    percent = figure["spread_percent"]
    spread = f", allowing {percent:g}% for the device's spread" if percent else ""
    return f"Against the baseline, {LABELS[change.name]} ({basis}): {moved}{spread}"


def _causes(figure: JudgedFigure) -> str:
    """The sentence that splits a change into the nodes that grew, those that shrank, and the rest."""
    if not figure["blame"]:
        return ""
    total = _change(figure["total"])
    rows = ", ".join(f"{row['name']} {written_change(row['delta'], total.unit)}" for row in figure["blame"])
    return f" The change of {written_change(total.delta, total.unit)} in {LABELS[total.name]} is: {rows}."
