"""The Actions of qairt-converter and qairt-quantizer."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from htpflow.toolchains.evidence import Quantized, Refusal
from htpflow.toolchains.sdk import logs
from htpflow.toolchains.sdk.commands import DLC, ENCODED, OVERRIDES
from htpflow.toolchains.sdk.host import Outcome
from htpflow.toolchains.sdk.working import NAMES, Call, Location, run_here


def convert(call: Call, sdk: Location, graph: str) -> dict[str, Any]:
    outcome = run_here(call, sdk)
    if refusals := _refusals(outcome):
        return {"refusals": refusals, "float_fallback": [], "ignored_encodings": []}
    encoded, conversion = outcome.output(f"{graph}.dlc"), logs.read_conversion(outcome.log)
    if not conversion.succeeded:
        raise outcome.broken("exited with status 0, but did not report success")
    encoded.rename(ENCODED)
    return {
        "refusals": [],
        "float_fallback": conversion.float_fallback,
        "ignored_encodings": conversion.ignored_encodings if conversion.processed else _all_encodings(),
    }


def quantize(call: Call, sdk: Location, graph: str, nodes: Sequence[str]) -> Quantized:
    """Also writes the user's names, for reading what the later tools say. No tool here lists a DLC's I/O."""
    outcome = run_here(call, sdk)
    if refusals := _refusals(outcome):
        return {"refusals": refusals, "graph": graph, "io": None}
    quantized = outcome.output(DLC)
    if not logs.quantized(outcome.log):
        raise outcome.broken("exited with status 0, but did not quantize the model")
    quantized.rename(DLC)
    Path(NAMES).write_text(json.dumps({"ops": {node: node for node in nodes}}), encoding="utf-8")
    return {"refusals": [], "graph": graph, "io": None}


def _refusals(outcome: Outcome) -> list[Refusal]:
    reason = logs.python_tool_refusal(outcome.log) if outcome.status > 0 else None
    return [{"node": None, "reason": f"{outcome.tool} says: {reason.rstrip('.')}"}] if reason else []


def _all_encodings() -> list[str]:
    overrides = json.loads(Path(OVERRIDES).read_bytes())
    return [entry["name"] for entry in (*overrides["activation_encodings"], *overrides["param_encodings"])]
