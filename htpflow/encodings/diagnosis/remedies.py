"""What is wrong with a tensor's encoding, and the override that would mend it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple

from htpflow.encodings.diagnosis.screening import Local
from htpflow.encodings.diagnosis.simulator import Encodings
from htpflow.encodings.diagnosis.study import Study
from htpflow.encodings.encoding import Encoding, covering, covering_weight
from htpflow.encodings.ops import RMS_NORMS, Role, channel_axis

Fault = Literal["clipping", "wide range", "rounding"]

# Values that fill less of their range than this waste four of its bits.
_LEAST_SHARE = 1 / 16


class Remedy(NamedTuple):
    """An entry of `encodings.overrides`, and what it makes of the tensors that share the encoding."""

    rule: dict[str, Any]
    encodings: Encodings


def fault(encoding: Encoding, local: Local) -> Fault:
    if local.clipping > local.powers.noise / 2:
        return "clipping"
    if encoding.per_tensor and 0 < local.high - local.low < _LEAST_SHARE * encoding.scale * encoding.steps:
        return "wide range"
    return "rounding"


@dataclass(frozen=True)
class Remedies:
    """
    Attributes:
        wide_weights: Whether every target takes a 16-bit weight or second operand.
        pinned: The spec's overrides that set a range. A remedy replaces them, so it repeats the range.
    """

    study: Study
    wide_weights: bool
    pinned: Sequence[str]

    def best(self, name: str, local: Local) -> Remedy | None:
        """Other samples may need a range that calibration found, so only the spec's own is narrowed."""
        encoding = self.study.encodings[name]
        if (
            encoding.per_tensor
            and not self.study.network.is_weight(name)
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
        """The next width up, if the targets have one."""
        encoding, network = self.study.encodings[name], self.study.network
        use = network.parameters.get(name)
        if encoding.bits == 16:
            return None
        multiplies = use and use.role is not Role.OPERAND and use.node.op_type not in RMS_NORMS
        if multiplies and encoding.bits == 8 and not self.wide_weights:
            return None
        if use and use.role is Role.WEIGHT:
            values, bits = network.value(name), 2 * encoding.bits
            axis = None if encoding.per_tensor else channel_axis(use.node, values.ndim)
            return Remedy({"bits": bits}, self.study.shared(name, covering_weight(values, bits, axis)))
        return self._per_tensor(name, 16, encoding.span, stated=self._is_pinned(name))

    def _per_tensor(self, name: str, bits: int, span: tuple[float, float], *, stated: bool) -> Remedy:
        rule: dict[str, Any] = {"bits": bits}
        if stated:
            rule["range"] = [float(f"{end:.4g}") for end in span]
        if self._is_second_operand(name) and bits == 16:
            symmetric = self.wide_weights  # Any other form is narrowed to 8 bits where it is read.
        else:
            symmetric = self.study.encodings[name].symmetric
        if symmetric:
            rule["symmetric"] = True
        encoding = covering(*span, bits, symmetric=symmetric)
        return Remedy(rule, self.study.shared(name, encoding))

    def _is_pinned(self, name: str) -> bool:
        return any(name == key or fnmatchcase(name, key) for key in self.pinned)

    def _is_second_operand(self, name: str) -> bool:
        uses = self.study.network.uses
        return any(
            use.role is Role.WEIGHT for member in self.study.groups[name] for use in uses.get(member, ())
        )
