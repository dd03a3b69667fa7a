"""The Chrome trace that qnn-profile-viewer makes of an optrace, in both generations of its `args`."""

from collections.abc import Mapping
from typing import Any

from htpflow.errors import InputError
from htpflow.profiles.profile import Op, Profile, Total
from htpflow.profiles.readers.rows import dims_text, merged, name_of
from htpflow.profiles.trace import Span, elapsed_cycles, process_names, spans


def read(trace: Mapping[str, Any]) -> Profile:
    """Sums `dur`: an op that is split over threads repeats one slice's duration in the `args` of all."""
    ops = spans(trace)
    if not any("ID" in op.args or "opid" in op.args or op.name.startswith("q::") for op in ops):
        raise InputError("a Chrome trace with no HTP op in it. Profile with optrace switched on.")
    owners = _owners(trace)
    total = Total(cycles=elapsed_cycles(ops), work_cycles=sum(op.cycles for op in ops))
    return Profile("optrace", None, True, total, merged(_use(op, owners) for op in ops))


def _owners(trace: Mapping[str, Any]) -> dict[str, str]:
    """The old generation names an op's node only through the process that holds its second copy."""
    names = {pid: name for pid, name in process_names(trace).items() if pid and not name.endswith("Overview")}
    return {
        event["args"]["opid"]: names[event["pid"]]
        for event in trace["traceEvents"]
        if "opid" in event.get("args", ()) and event.get("pid") in names
    }


def _use(op: Span, owners: Mapping[str, str]) -> Op:
    output = (op.args.get("outputs") or [{}])[0]
    return Op(
        node=op.node or owners.get(op.args.get("opid", "")),
        kernel=op.name,
        cycles=op.cycles,
        dims=dims_text(op.args.get("Dims") or output.get("dims")),
        dtypes=name_of(op.args.get("Data Type") or output.get("dtype")),
    )
