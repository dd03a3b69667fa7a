"""The regression gate, and the costliest nodes for a budget's message."""

from collections.abc import Mapping
from typing import Any

from htpflow.checks import Check, failed, passed, warned
from htpflow.profiles.changes import Change, mismatch, notable, row_changes, total_changes
from htpflow.profiles.figures import COSTS, TOTALS, best_cost, costs_by, whole_of, written, written_change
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


def compare_to_baseline(profile: Profile, baseline: Profile) -> dict[str, Any]:
    """Compact evidence for `regression_check`, whatever the limit."""
    if reason := mismatch(baseline, profile):
        return {"mismatch": reason}
    shared = total_changes(baseline, profile)
    groups = ([change for change in shared if change.name in group] for group in _JUDGED)
    judged = next(filter(None, groups), None)
    if judged is None:
        return {"mismatch": "they have no figure in common"}
    return {
        "mismatch": None,
        "basis": profile.basis,
        "soc_unknown": bool(profile.soc) and not baseline.soc,
        "figures": [_figure_evidence(change, profile, baseline) for change in judged],
    }


def regression_check(evidence: Mapping[str, Any], max_percent: float | None) -> Check:
    """Judges the figure that grew most beyond its spread. With no limit, growth is a warning."""
    if evidence["mismatch"]:
        return failed(
            "baseline-mismatch",
            f"The baseline cannot be compared with this profile: {evidence['mismatch']}. "
            f"Name a baseline of the same route and SoC, or {ACCEPT}.",
        )
    figure = max(evidence["figures"], key=_excess_percent)
    data = {"figure": figure["name"], "max_percent": max_percent} | {
        key: figure[key] for key in ("before", "after", "percent", "spread_percent")
    }
    moved = _sentence(figure, evidence["basis"])
    if _excess_percent(figure) > (max_percent or 0):
        nodes = [node["name"] for node in figure["nodes"]]
        blame = f" Grew most in {figure['cost']}: {_growth(figure['nodes'])}." if nodes else ""
        if max_percent is None:
            advice = "Set gates.max_regression_percent to enforce a limit."
            return warned("regression", f"{moved}.{blame} {advice}", nodes, **data)
        limit = f"gates.max_regression_percent is {max_percent:g}"
        return failed("regression", f"{moved}; {limit}.{blame} Undo the change, or {ACCEPT}.", nodes, **data)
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


def _figure_evidence(change: Change, profile: Profile, baseline: Profile) -> dict[str, Any]:
    cost = best_cost(baseline, profile, prefer=_EXPLAINED_BY.get(change.name, ()))
    grown = [node for node in row_changes(baseline, profile, "node", cost) if node.delta > 0]
    timed = "work_cycles" if change.name.endswith("work_cycles") else "usec"
    spreads = [side.runs.spread_percent(timed) or 0 for side in (profile, baseline) if side.runs]
    return {
        **change.to_json(),
        "spread_percent": max(spreads, default=0),
        "cost": COSTS[cost].label,
        "nodes": [node.to_json() for node in notable(grown, NAMED)],
    }


def _change(data: Mapping[str, Any]) -> Change:
    return Change(data["name"], data["unit"], data["before"], data["after"])


def _excess_percent(figure: Mapping[str, Any]) -> float:
    """Growth beyond noise. The tools give whole microseconds, so a step of one may be rounding."""
    change = _change(figure)
    growth = change.delta - (1 if change.unit == "usec" else 0)
    if not change.before:
        return float("inf") if growth > 0 else float("-inf")
    return 100 * growth / change.before - float(figure["spread_percent"])


def _sentence(figure: Mapping[str, Any], basis: str) -> str:
    change = _change(figure)
    before, after = written(change.before, change.unit), written(change.after, change.unit)
    moved = f"{before} -> {after}, {change.amount}" if change.delta else f"{after}, unchanged"
    percent = figure["spread_percent"]
    spread = f", allowing {percent:g}% for the device's spread" if percent else ""
    return f"Against the baseline, {TOTALS[change.name].label} ({basis}): {moved}{spread}"


def _growth(nodes: list[dict[str, Any]]) -> str:
    return ", ".join(f"{node['name']} {written_change(node['delta'], node['unit'])}" for node in nodes)
