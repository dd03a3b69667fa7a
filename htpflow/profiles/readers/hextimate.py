"""The Chrome trace that the Hextimate simulator writes during a compile."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from htpflow.errors import InputError
from htpflow.profiles.profile import Op, Profile, Total
from htpflow.profiles.readers.rows import dims_text, merged, name_of, total_traffic, traffic
from htpflow.profiles.trace import Span, elapsed_cycles, spans

_WAITS = ("default_dma_sync ", "default_hvx_validate ")  # steps with ids of their own, which are no uses


def read(trace: Mapping[str, Any]) -> Profile:
    ops = spans(trace)
    if not ops:
        raise InputError("a Hextimate trace with no op in it. Estimate with optrace switched on.")
    settings = trace.get("Hextimate Configuration", {})
    rows, cycles, mhz = merged(_uses(ops)), elapsed_cycles(ops), float(settings.get("sim_core_freq") or 0)
    total = Total(
        cycles=cycles,
        work_cycles=sum(op.cycles for op in ops),
        usec=round(cycles / mhz, 1) if 0 < mhz < math.inf else None,
        **total_traffic(rows),
    )
    return Profile("hextimate", name_of(settings.get("soc_type")), False, total, rows)


def _uses(ops: list[Span]) -> Iterator[Op]:
    """Every step of one op repeats its traffic, so only the first carries it, and counts as a use."""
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
