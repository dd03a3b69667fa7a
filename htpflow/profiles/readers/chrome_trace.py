"""Chrome traces: the Hextimate simulator's, and the one that qnn-profile-viewer makes of an optrace."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from htpflow.errors import InputError
from htpflow.profiles.profile import Op, Profile, Total
from htpflow.profiles.readers.rows import dims_text, merged, name_of, total_traffic, traffic
from htpflow.profiles.trace import Span, elapsed_cycles, is_hextimate, process_names, spans

_WAITS = ("default_dma_sync ", "default_hvx_validate ")  # They have ids, but run no kernel.


def read(trace: Mapping[str, Any]) -> Profile:
    return _hextimate(trace) if is_hextimate(trace) else _optrace(trace)


def _hextimate(trace: Mapping[str, Any]) -> Profile:
    ops = spans(trace)
    if not ops:
        raise InputError("a Hextimate trace with no op in it. Estimate with optrace switched on.")
    settings = trace.get("Hextimate Configuration", {})
    rows, cycles = merged(_hextimate_uses(ops)), elapsed_cycles(ops)
    mhz = float(settings.get("sim_core_freq") or 0)
    total = Total(
        cycles=cycles,
        work_cycles=sum(op.cycles for op in ops),
        usec=round(cycles / mhz, 1) if 0 < mhz < math.inf else None,
        **total_traffic(rows),
    )
    return Profile("hextimate", name_of(settings.get("soc_type")), False, total, rows)


def _hextimate_uses(ops: list[Span]) -> Iterator[Op]:
    """The kernel uses in a Hextimate trace.

    Every step of one op repeats its traffic, so only the first carries it, and counts as a use.
    """
    seen = set()
    for op in ops:
        op_id = op.args.get("id")
        first = op_id is None or op_id not in seen
        seen.add(op_id)
        yield Op(
            node=op.node or (f"OpId_{int(op_id, 16) & 0xFFFFFFFF}" if op_id else None),
            kernel=op.kernel,
            count=int(first and not op.name.startswith(_WAITS)),
            cycles=op.cycles,
            dims=dims_text((op.args.get("dims") or [None])[0]),
            **traffic(op.args.get("bw_info", {}) if first else {}),
        )


def _optrace(trace: Mapping[str, Any]) -> Profile:
    """Read an optrace.

    It sums `dur`, since an op split over threads repeats one slice's duration in all its `args`.
    """
    ops = spans(trace)
    if not any("ID" in op.args or "opid" in op.args or op.name.startswith("q::") for op in ops):
        raise InputError("a Chrome trace with no HTP op in it. Profile with optrace switched on.")
    owners = _owners(trace)
    total = Total(cycles=elapsed_cycles(ops), work_cycles=sum(op.cycles for op in ops))
    return Profile("optrace", None, True, total, merged(_optrace_use(op, owners) for op in ops))


def _owners(trace: Mapping[str, Any]) -> dict[str, str]:
    """Each op's node in the old format, where only the process with the op's second copy names it."""
    names = {pid: name for pid, name in process_names(trace).items() if pid and not name.endswith("Overview")}
    return {
        event["args"]["opid"]: names[event["pid"]]
        for event in trace["traceEvents"]
        if "opid" in event.get("args", ()) and event.get("pid") in names
    }


def _optrace_use(op: Span, owners: Mapping[str, str]) -> Op:
    output = (op.args.get("outputs") or [{}])[0]
    return Op(
        node=op.node or owners.get(op.args.get("opid", "")),
        kernel=op.name,
        cycles=op.cycles,
        dims=dims_text(op.args.get("Dims") or output.get("dims")),
        dtypes=name_of(op.args.get("Data Type") or output.get("dtype")),
    )
