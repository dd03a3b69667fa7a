"""What the passes on the QuantGraph did, and whether they kept its function."""

from collections.abc import Mapping

from htpflow.checks import Check, failed, passed, skipped
from htpflow.quantization.evidence import PassCheck
from htpflow.text import counted

# Weights are compared as rounded, and a pass may give a new one a finer or coarser scale.
_MIN_SQNR_DB = 40


def passes_applied(counts: Mapping[str, int]) -> Check:
    done = ", ".join(f"{name} x{count}" for name, count in counts.items())
    return passed(
        "rewrites", f"Applied: {done}." if done else "No pass changed anything.", counts=dict(counts)
    )


def passes_keep_function(checks: Mapping[str, PassCheck]) -> Check:
    if not checks:
        return skipped("equal-to-source", "No node was replaced.")
    name, worst = min(checks.items(), key=lambda item: item[1]["sqnr_db"])
    if (lowest := worst["sqnr_db"]) < _MIN_SQNR_DB:
        message = (
            f"The pass {name} changed what {worst['node']} computes: {lowest} dB, where {_MIN_SQNR_DB} is "
            f"needed. Set `{name}: false` under model.rewrites."
        )
        return failed("equal-to-source", message, [worst["node"]], sqnr_db=lowest)
    nodes = counted(sum(each["checked"] for each in checks.values()), "replaced node")
    return passed("equal-to-source", f"In float, {nodes} matched to {lowest} dB or better.", sqnr_db=lowest)
