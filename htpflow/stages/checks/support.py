"""Whether each target can run the nodes as they are encoded."""

from collections.abc import Iterator, Sequence

from htpflow.checks import Check, failed, passed
from htpflow.quantization.evidence import Unsupported
from htpflow.spec.pipeline import Pipeline
from htpflow.text import listing


def support_checks(limits: Sequence[Unsupported], pipeline: Pipeline) -> Iterator[Check]:
    socs = dict.fromkeys(target.soc for target in pipeline.targets)
    refusals = []
    for limit in limits:
        if unable := [soc for soc in socs if not (limit["needs"] and getattr(soc, limit["needs"]))]:
            where = ", ".join(f"{soc.name} (v{soc.arch})" for soc in unable)
            what = listing(f"{node} ({tensor})" for node, tensor in limit["nodes"].items())
            message = f"{where} cannot run {what}: {limit['cause']}. {limit['remedy']}"
            subjects = [*limit["nodes"], *(soc.name for soc in unable)]
            refusals.append(failed("target-support", message, subjects, feature=limit["feature"]))
    yield from refusals or [
        passed("target-support", f"Every precision runs on {listing(s.name for s in socs)}.")
    ]
