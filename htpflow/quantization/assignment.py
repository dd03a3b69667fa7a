"""Choosing each tensor's encoding. An override wins over a file, and a file over calibration."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from htpflow.quantization.binding import fitted
from htpflow.quantization.calibration.ranges import Range, union
from htpflow.quantization.encoding import FLOAT, Encoding, Span, covering, covering_weight
from htpflow.quantization.graph import Network
from htpflow.quantization.lpbq import raised_to_grid
from htpflow.quantization.op_rules import (
    BIAS_ROOM,
    FIXED_OUTPUTS,
    bias_steps,
    fit_for_log,
    plan_step,
    width,
    written_by_logs,
)
from htpflow.quantization.ops import RMS_NORMS, Role, channel_axis, takes_blocks
from htpflow.quantization.overrides import Rule, RuleError, stated_encoding
from htpflow.quantization.ties import find_leaders, with_implied


@dataclass(frozen=True)
class Policy:
    """What holds for tensors that no file and no override speaks of.

    Attributes:
        activation_bits: None for float.
        derives_weights: Whether a weight that a file lacks is encoded from its values, or is a gap.
        left_float: Constants that a QDQ model's author left in float. They get no encoding unasked.
        stale: Weights that were rewritten after a file encoded them. Only their bits and blocks are kept.
    """

    weight_bits: int = 8
    activation_bits: int | None = 8
    granularity: str = "per_channel"
    block_size: int | None = None
    derives_weights: bool = True
    left_float: frozenset[str] = frozenset()
    stale: frozenset[str] = frozenset()
    ranges: Mapping[str, Range] = field(default_factory=dict)
    kv: Mapping[str, str] = field(default_factory=dict)


def assign(
    network: Network, given: Mapping[str, Encoding], rules: Mapping[str, Rule], policy: Policy
) -> dict[str, Encoding]:
    """An encoding for every tensor that can have one. Those left out are gaps."""
    return _Assigner(network, given, rules, policy).run()


class _Assigner:
    def __init__(
        self, network: Network, given: Mapping[str, Encoding], rules: Mapping[str, Rule], policy: Policy
    ) -> None:
        self.network, self.policy = network, policy
        self.known = with_implied(network, given, policy.kv)
        self.leaders = find_leaders(network, policy.kv)
        self.logarithms = written_by_logs(network, self.leaders)
        self.rules = self._shared(rules)
        self.ranges = dict(policy.ranges)
        for past in policy.kv:
            if past in self.ranges and (leader := self.leaders.get(past)) in self.ranges:
                self.ranges[leader] = union(self.ranges[leader], self.ranges[past])
        self.result: dict[str, Encoding] = {}

    def run(self) -> dict[str, Encoding]:
        for name in self.network.activations:
            self._set(name, self._operand(name, self.policy.activation_bits))
        for name in self.network.parameters:
            self._set(name, self._parameter(name))
        for name in self.network.parameters:
            self._make_room_for_bias(name)
        return self.result

    def _set(self, name: str, encoding: Encoding | None) -> None:
        if encoding:
            self.result[name] = encoding

    def _shared(self, rules: Mapping[str, Rule]) -> dict[str, Rule]:
        """A leader's rule holds for its followers. A follower's 16 bits need its leader's."""
        shared = dict(rules)
        followers = {
            name: leader
            for name, leader in self.leaders.items()
            if self.known.get(name) == self.known.get(leader) and not self.network.is_weight(leader)
        }
        for name, leader in followers.items():
            rule = rules.get(name, {})
            if name in self.policy.kv and rule:
                shared.setdefault(leader, rule)
            elif rule.get("bits") == 16:
                shared.setdefault(leader, {"bits": 16, "key": rule["key"]})
        return {name: shared[leader] for name, leader in followers.items() if leader in shared} | shared

    def _operand(self, name: str, default_bits: int | None) -> Encoding | None:
        """Per tensor and unsigned: an activation, or a constant that is used like one."""
        rule, known = self.rules.get(name, {}), self.known.get(name)
        if _stays_float(rule, known, default_bits):
            return FLOAT
        known = None if known is FLOAT else known
        bits = rule.get("bits") or (known.bits if known else default_bits or 8)
        if bits == 4 and "bits" in rule:
            raise RuleError(
                rule["key"],
                f"the override {rule['key']!r} gives {name!r} 4 bits, which only the weight of a Conv, Gemm "
                "or MatMul can have. Use 8 or 16, or name only weights.",
            )
        symmetric = rule.get("symmetric", bool(known and known.symmetric))
        if "scale" in rule:
            return self._stated(name, bits, False)
        if "range" in rule:
            return covering(rule["range"][0], rule["range"][1], bits, symmetric=symmetric)
        if known and name not in self.policy.stale:
            if symmetric == known.symmetric and bits == known.bits:
                return known
            if name not in self.network.constants:
                return covering(*known.span, bits, symmetric=symmetric)
        source = self.leaders.get(name, name)
        producer = self.network.producers.get(source)
        if producer and producer.op_type in FIXED_OUTPUTS and bits == 16 and not symmetric:
            return FIXED_OUTPUTS[producer.op_type]
        if not (span := self._span(source, bits)):
            return None
        encoding = covering(*span, bits, symmetric=symmetric)
        return fit_for_log(encoding) if source in self.logarithms else encoding

    def _span(self, name: str, bits: int) -> Span | None:
        if name in self.ranges:
            return self.ranges[name].span(bits)
        return self.network.value_span(name) if name in self.network.constants else None

    def _parameter(self, name: str) -> Encoding | None:
        use, rule, known = self.network.parameters[name], self.rules.get(name, {}), self.known.get(name)
        widths = [width(node, self.result) for node, _ in self.network.uses[name]]
        bits = max(filter(None, widths), default=None)
        derives = (
            name not in self.policy.left_float if use.role is Role.OPERAND else self.policy.derives_weights
        )
        if bits and not (rule or known or derives):
            return None
        if use.role is Role.WEIGHT:
            return FLOAT if _stays_float(rule, known, bits) else self._weight(name)
        if use.role is Role.GAIN and bits and use.node.op_type not in RMS_NORMS:
            bits = 8  # These norms take a 16-bit weight only from v73.
        return self._operand(name, bits)

    def _weight(self, name: str) -> Encoding:
        rule, known, policy = self.rules.get(name, {}), self.known.get(name), self.policy
        known = None if known is FLOAT else known
        bits = rule.get("bits") or (known.bits if known else policy.weight_bits)
        symmetric = rule.get("symmetric", known.symmetric if known else True)
        if "scale" in rule:
            return self._stated(name, bits, True)
        if "range" in rule:
            return covering(rule["range"][0], rule["range"][1], bits, symmetric=symmetric)
        if known and (bits, symmetric) == (known.bits, known.symmetric) and name not in policy.stale:
            return known
        node, values = self.network.parameters[name].node, self.network.value(name)
        # The HTP has zero points only for weights with a single scale.
        per_channel = symmetric and policy.granularity != "per_tensor"
        block_size = known.block_size if known else policy.block_size
        if not (block_size and per_channel and bits == 4 and takes_blocks(node, values.shape, block_size)):
            block_size = None
        axis = channel_axis(node, values.ndim) if per_channel else None
        encoding = covering_weight(values, bits, axis, block_size, symmetric=symmetric)
        return raised_to_grid(encoding) if block_size and policy.granularity != "per_block" else encoding

    def _stated(self, name: str, bits: int, symmetric: bool) -> Encoding:
        stated = stated_encoding(name, self.rules[name], bits, symmetric)
        return fitted(self.network, {name: stated}, "encodings.overrides")[name]

    def _make_room_for_bias(self, name: str) -> None:
        """A nearly dead channel's scale is so fine that its bias overflows. Coarsen it, if we chose it."""
        rule = self.rules.get(name, {})
        if name not in self.result or "scale" in rule or "range" in rule:
            return
        if self.result[name] is self.known.get(name):
            return
        for node, position in self.network.uses[name]:
            if position == 1 and (step := plan_step(self.network, self.result, node)).bias_scale is not None:
                encoding = self.result[name]
                excess = np.abs(bias_steps(self.network, step)) / BIAS_ROOM
                if excess.max(initial=0) > 1 and step.inputs[1] in (encoding, replace(encoding, signed=True)):
                    channels = 1 if encoding.per_tensor else len(encoding.scale)
                    factor = np.maximum(excess.reshape(-1, channels).max(axis=0), 1)
                    scale = (encoding.scale.T * factor).T.reshape(encoding.scale.shape).astype(np.float32)
                    self.result[name] = replace(encoding, scale=scale)


def _stays_float(rule: Rule, known: Encoding | None, default_bits: int | None) -> bool:
    if rule:
        return bool(rule.get("float"))
    return known is FLOAT if known else default_bits is None
