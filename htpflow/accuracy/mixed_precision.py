"""Mixed precision: the override that helps a tensor, and a search for the fewest that reach an SQNR."""

import json
import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import NamedTuple

from htpflow.accuracy.evidence import Fault, Override, Search
from htpflow.accuracy.local_error import Local
from htpflow.accuracy.sensitivity import Study
from htpflow.accuracy.simulator import Encodings
from htpflow.data.samples import Input
from htpflow.operators.op import Role
from htpflow.quantization.encoding import Encoding, covering, covering_weight
from htpflow.quantization.graph import op_of
from htpflow.quantization.op_rules import channel_axis

# Values that fill less of their range than this waste four of its bits.
_LEAST_SHARE = 1 / 16


class Remedy(NamedTuple):
    """An entry of `encodings.overrides`, and what it makes of the tensors that share the encoding."""

    override: Override
    encodings: Encodings


def fault(encoding: Encoding, local: Local) -> Fault:
    if local.clipping > local.powers.noise / 2:
        return "clipping"
    if encoding.per_tensor and 0 < local.high - local.low < _LEAST_SHARE * encoding.scale * encoding.steps:
        return "wide range"
    return "rounding"


@dataclass(frozen=True)
class Remedies:
    """Finds the override that lowers a tensor's error.

    Attributes:
        wide_weights: Whether every target takes a 16-bit weight or second operand.
        pinned: The spec's overrides that set a range. A remedy replaces them, so it repeats the range.
    """

    study: Study
    wide_weights: bool
    pinned: Sequence[str]

    def best(self, name: str, local: Local) -> Remedy | None:
        """The override that helps most.

        A range is narrowed only if the spec set it: other samples may need the rest.
        """
        encoding = self.study.encodings[name]
        if (
            encoding.per_tensor
            and not self.study.graph.is_weight(name)
            and math.isfinite(local.high - local.low)
        ):
            found, (low, high) = fault(encoding, local), encoding.span
            if found == "clipping":
                span = min(low, local.low), max(high, local.high)
                return self._per_tensor(name, encoding.bits, span, stated=True)
            if found == "wide range" and self._is_pinned(name):
                return self._per_tensor(name, encoding.bits, (local.low, local.high), stated=True)
        return self.widened(name)

    def widened(self, name: str) -> Remedy | None:
        """The next bitwidth up, if the targets have one."""
        encoding, graph = self.study.encodings[name], self.study.graph
        use = graph.parameters.get(name)
        if encoding.bits == 16:
            return None
        multiplies = use and use.role is not Role.OPERAND and not op_of(use.node).wide_gain
        if multiplies and encoding.bits == 8 and not self.wide_weights:
            return None
        if use and use.role is Role.WEIGHT:
            values, bits = graph.value(name), 2 * encoding.bits
            axis = None if encoding.per_tensor else channel_axis(use.node, values.ndim)
            return Remedy({"bits": bits}, self.study.shared(name, covering_weight(values, bits, axis)))
        return self._per_tensor(name, 16, encoding.span, stated=self._is_pinned(name))

    def _per_tensor(self, name: str, bits: int, span: tuple[float, float], *, stated: bool) -> Remedy:
        override: Override = {"bits": bits}
        if stated:
            override["range"] = [float(f"{end:.4g}") for end in span]
        if self._is_second_operand(name) and bits == 16:
            symmetric = self.wide_weights  # Any other form is narrowed to 8 bits where it is read.
        else:
            symmetric = self.study.encodings[name].symmetric
        if symmetric:
            override["symmetric"] = True
        encoding = covering(*span, bits, symmetric=symmetric)
        return Remedy(override, self.study.shared(name, encoding))

    def _is_pinned(self, name: str) -> bool:
        return any(name == key or fnmatchcase(name, key) for key in self.pinned)

    def _is_second_operand(self, name: str) -> bool:
        uses = self.study.graph.uses
        return any(
            use.role is Role.WEIGHT for member in self.study.groups[name] for use in uses.get(member, ())
        )


Names = tuple[str, ...]

_MAX_PRUNINGS = 48


def search(
    inputs: list[Input],
    kv: Mapping[str, str],
    samples: list[int],
    wide_weights: bool,
    pinned: list[str],
    goal_db: float,
    streamed: bool = False,
) -> Search:
    """Action: find overrides that reach the goal, or else return all of them. It reads ranking.json."""
    study = Study(inputs, kv, samples, streamed)
    remedies = Remedies(study, wide_weights, pinned)
    ranked = json.loads(Path("ranking.json").read_bytes())
    wider = {name: remedy for name in ranked if (remedy := remedies.widened(name))}

    @cache
    def sqnr_db(names: Names) -> float:
        return study.whole(wider[name].encodings for name in names)

    chosen = smallest(list(wider), lambda names: sqnr_db(names) >= goal_db)
    return {"overrides": {name: wider[name].override for name in chosen}, "sqnr_db": sqnr_db(chosen)}


def smallest(ranked: Sequence[str], suffices: Callable[[Names], bool]) -> Names:
    """The shortest prefix of `ranked` that suffices, minus the entries that it does not need.

    All, if none does.
    """
    every = tuple(ranked)
    if not suffices(every):
        return every
    chosen = every[: bisect_left(range(len(every)), True, key=lambda size: suffices(every[:size]))]
    for name in chosen[::-1][:_MAX_PRUNINGS]:
        if suffices(fewer := tuple(other for other in chosen if other != name)):
            chosen = fewer
    return chosen
