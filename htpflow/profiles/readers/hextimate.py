"""The Chrome trace that the Hextimate simulator writes during a compile."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from htpflow.errors import InputError
from htpflow.profiles.profile import Op, Profile, Total
from htpflow.profiles.readers.rows import dims_text, merged, name_of, total_traffic, traffic
from htpflow.profiles.trace import Span, elapsed_cycles, spans

# "default_dma_start (q::*InputSlice)" is a step on behalf of the kernel in brackets.
_STEP = re.compile(r"(\w+) \((.+)\)")
_WAITS = ("_sync", "_validate")


def read(trace: Mapping[str, Any]) -> Profile:
    ops = spans(trace)
    if not ops:
        raise InputError("a Hextimate trace with no op in it. Estimate with optrace switched on.")
    settings = trace.get("Hextimate Configuration", {})
    rows, cycles, mhz = merged(_uses(ops)), elapsed_cycles(ops), settings.get("sim_core_freq")
    total = Total(
        cycles=cycles,
        work_cycles=sum(op.cycles for op in ops),
        usec=round(cycles / mhz, 1) if mhz else None,
        **total_traffic(rows),
    )
    return Profile("hextimate", name_of(settings.get("soc_type")), False, total, rows)


def _uses(ops: list[Span]) -> Iterator[Op]:
    """Every step of one op repeats its traffic, so only the first carries it, and counts as a use."""
    seen = set()
    for op in ops:
        step = _STEP.fullmatch(op.name)
        op_id = op.args.get("id")
        first = op_id is None or op_id not in seen
        seen.add(op_id)
        yield Op(
            node=op.node or (f"OpId_{int(op_id, 16) & 0xFFFFFFFF}" if op_id else None),
            kernel=step[2] if step else op.name,
            count=int(first and not (step and step[1].endswith(_WAITS))),
            cycles=op.cycles,
            dims=dims_text((op.args.get("dims") or [None])[0]),
            **traffic(op.args.get("bw_info", {}) if first else {}),
        )
