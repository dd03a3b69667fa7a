"""QHAS, the QNN HTP Analysis Summary."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from htpflow.errors import InputError
from htpflow.profiles.profile import Op, Profile, Total, sum_of
from htpflow.profiles.readers.rows import dims_text, merged, name_of, total_traffic, traffic, whole
from htpflow.text import parse_json

Row = dict[str, Any]
TRUNCATED = (
    "This QHAS is truncated at `inf_per_s`, as the SDK leaves every Hextimate summary. "
    "Only the totals survive: read the Chrome trace beside it for the ops."
)


def read(summary: Mapping[str, Any]) -> Profile:
    """Read a QHAS.

    `usec` is QHAS's `time_us`, and `execute_usec` its `graph_execute_us`. An estimate has no time.
    """
    cores = _table(summary["data"], "htp_overall_summary")
    if not cores:
        raise InputError("a QHAS with no `htp_overall_summary`. Run qnn-profile-viewer again.")
    total = _total(cores)
    op_types = _sums(summary, "qnn_op_types", "num_htp_ops", kernel="op")
    nodes = _sums(summary, "qnn_op_instances_nodes", "num_htp_ops", node="qnn_op")
    uses = merged(map(_use, _table(summary["data"], "htp_op_instances")))
    complete = bool(uses) and (not nodes or sum_of(op.cycles for op in uses) == total.work_cycles)
    return Profile(
        route="optrace" if total.usec else "hextimate",
        soc=None,
        measured=bool(total.usec),
        total=total,
        ops=uses if complete else nodes or op_types,
        kernels=() if complete else _sums(summary, "htp_op_types", "instances", kernel="op"),
        op_types=op_types,
    )


def is_cut_by_sdk(text: str) -> bool:
    return bool(re.search(r'"inf_per_s"\s*:?\s*$', text[-200:]))


def read_truncated(text: str) -> Profile:
    """The totals of a summary that the SDK cut short."""
    summary = parse_json(text[: text.rindex('"inf_per_s"')] + '"inf_per_s": null}]}}}')
    return replace(read(summary), route="hextimate", measured=False, notes=(TRUNCATED,))


def _table(tables: Mapping[str, Any], name: str) -> list[Row]:
    return list(tables.get(name, {}).get("data") or ())


def _total(cores: list[Row]) -> Total:
    def longest(key: str) -> float | None:
        return max(float(core.get(key) or 0) for core in cores) or None

    lanes = [lane for core in cores for lane in _table(core, "htp_resources")]
    cycles = whole(longest("timeline_cycles"))
    if cycles is None and lanes:
        cycles = whole(max(lane["end_cycle"] for lane in lanes) - min(lane["start_cycle"] for lane in lanes))
    busy_percent = longest("percent_utilization")
    stated = [Op(**traffic(core, "total_")) for core in cores if "total_dram_read" in core]
    return Total(
        cycles=cycles,
        work_cycles=sum_of(whole(lane.get("cycles_used")) for lane in lanes),
        critical_path_cycles=round(cycles * busy_percent / 100) if cycles and busy_percent else None,
        usec=whole(longest("time_us")),
        execute_usec=whole(longest("graph_execute_us")),
        node_count=sum_of(whole(core.get("qnn_nodes")) for core in cores),
        kernel_count=sum_of(whole(core.get("htp_nodes")) for core in cores),
        **total_traffic(stated or [Op(**traffic(lane)) for lane in lanes]),
    )


def _sums(
    summary: Mapping[str, Any], table: str, count: str, node: str = "", kernel: str = ""
) -> tuple[Op, ...]:
    return tuple(
        Op(
            node=name_of(row.get(node)),
            kernel=name_of(row.get(kernel)),
            count=whole(row.get(count)) or 0,
            cycles=whole(row["cycles"]),
            **traffic(row),
        )
        for row in _table(summary["data"], table)
    )


def _use(row: Row) -> Op:
    return Op(
        node=name_of(row.get("qnn_op")),
        kernel=name_of(row.get("htp_op")),
        cycles=whole(row["cycles"]),
        dims=dims_text(row.get("dims")),
        dtypes=name_of(row.get("dtype")),
        **traffic(row),
    )
