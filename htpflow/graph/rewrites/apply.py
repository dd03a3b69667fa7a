"""Decides whether any rule could fire, before paying seconds to import the rewriter."""

from collections.abc import Collection

from htpflow.graph.proto import pb
from htpflow.graph.rewrites.outcome import Outcome
from htpflow.graph.spill import Spill


def rewrite(model: pb.ModelProto, names: Collection[str], spill: Spill) -> Outcome:
    return Outcome()
