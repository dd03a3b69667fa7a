"""Whether each target can run the precisions that the encodings ask for."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from htpflow.checks import Check, failed, passed
from htpflow.spec.pipeline import Pipeline
from htpflow.spec.socs import Soc
from htpflow.text import listing


class Limit(NamedTuple):
    allows: Callable[[Soc], bool]
    cause: str
    remedy: str


# By the features that `encodings.findings` reports.
_LIMITS = {
    "fp16": Limit(
        lambda soc: soc.fp16,
        "it has no fp16",
        "Quantize those tensors, to 16 bits if need be, or drop the target.",
    ),
    "16-bit weights": Limit(
        lambda soc: soc.wide_weights,
        "a 16-bit weight or second operand needs arch v73 or later",
        "Give those tensors bits: 8 under encodings.overrides, or drop the target.",
    ),
    "other blocks": Limit(
        lambda soc: False,
        "block scales run only with symmetric 4-bit weights and 16-bit activations",
        "Use w4a16, or encode those weights per channel.",
    ),
    "odd block size": Limit(
        lambda soc: False,
        "blocks compute correctly only with 16 input channels, or a multiple of 32",
        "Use a block size such as 32.",
    ),
    "asymmetric channels": Limit(
        lambda soc: False,
        "a weight with a scale for each channel must be symmetric",
        "Give those weights symmetric: true under encodings.overrides.",
    ),
    "fine logarithm": Limit(
        lambda soc: False,
        "a 16-bit Log writes one value throughout if its output, or the Concat of it, spans 4 or less",
        "Give those tensors a range that spans 4.1 or more under encodings.overrides, or float: true.",
    ),
}


def support_checks(features: Mapping[str, Mapping[str, str]], pipeline: Pipeline) -> Iterator[Check]:
    """`features` gives, for each one, the nodes that need it and the tensor that makes them."""
    socs = dict.fromkeys(target.soc for target in pipeline.targets)
    refusals = []
    for feature, limit in _LIMITS.items():
        unable = [soc for soc in socs if not limit.allows(soc)]
        if unable and (nodes := features.get(feature)):
            where = ", ".join(f"{soc.name} (v{soc.arch})" for soc in unable)
            what = listing(f"{node} ({tensor})" for node, tensor in nodes.items())
            message = f"{where} cannot run {what}: {limit.cause}. {limit.remedy}"
            refusals.append(
                failed("target-support", message, [*nodes, *(soc.name for soc in unable)], feature=feature)
            )
    yield from refusals or [
        passed("target-support", f"Every precision runs on {listing(s.name for s in socs)}.")
    ]
