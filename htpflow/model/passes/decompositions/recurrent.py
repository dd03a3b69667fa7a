"""Unrolls RNN, GRU and LSTM over their time steps.

The inputs of all steps are projected at once. Each step then has one product, with a weight that all share,
and tensors of its own, so each is calibrated apart.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.decompositions.base import Decomposition, Emitter
from htpflow.model.passes.rule import Replacement, attribute, constant, inputs, is_used, require, shape

# None stands for zeros, which need no arithmetic.
State = ir.Value | None
Activation = Callable[[ir.Value], ir.Value]

_DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# The parameters that each activation takes from the node's lists, with their defaults.
_PARAMETERS = {
    "Affine": {"alpha": 1.0, "beta": 0.0},
    "Elu": {"alpha": 1.0},
    "HardSigmoid": {"alpha": 0.2, "beta": 0.5},
    "LeakyRelu": {"alpha": 0.01},
    "Relu": {},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "Sigmoid": {},
    "Softplus": {},
    "Softsign": {},
    "Tanh": {},
    "ThresholdedRelu": {"alpha": 1.0},
}


@dataclass
class _Cell:
    """One direction. A step maps its projected input and the states to the next states."""

    op: Emitter
    node: ir.Node
    direction: int
    activations: list[Activation]

    def __post_init__(self) -> None:
        self.size = shape(self.node.inputs[2])[-1]
        self.weight, self.recurrence = (
            self.op.Transpose(self._own(i), label=n) for i, n in ((1, "W"), (2, "R"))
        )
        self.biases = [] if inputs(self.node, 4)[3] is None else self._parts(self._own(3), 2)

    def project(self, rows: ir.Value) -> ir.Value:
        bias = self._input_bias() if self.biases else None
        return self.op.Gemm(rows, self.weight, bias, label="projection")

    def step(self, projected: ir.Value, states: list[State]) -> list[ir.Value]:
        return [self.activations[0](self._clipped(self._recur(projected, states[0], self.recurrence)))]

    def _input_bias(self) -> ir.Value:
        return self.op.Add(*self.biases, label="B")

    def _own(self, position: int) -> ir.Value:
        """This direction's part of an input. Constants are folded afterwards."""
        return self.op.Gather(self.node.inputs[position], self.direction)

    def _parts(self, x: ir.Value, *counts: int) -> list[ir.Value]:
        """Split the last axis into so many equal parts, or into parts of so many gates each."""
        sizes = (
            [shape(x)[-1] // counts[0]] * counts[0] if len(counts) == 1 else [n * self.size for n in counts]
        )
        return self.op.split(x, -1, sizes)

    def _recur(self, x: ir.Value, state: State, weight: ir.Value) -> ir.Value:
        return x if state is None else self.op.Add(x, self.op.MatMul(state, weight, label="recurrence"))

    def _clipped(self, x: ir.Value) -> ir.Value:
        limit = attribute(self.node, "clip")
        return x if limit is None else self.op.Clip(x, -limit, limit)


class _Gru(_Cell):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.late_reset = attribute(self.node, "linear_before_reset", 0)
        self.gate_weight, self.candidate_weight = self._parts(self.recurrence, 2, 1)
        self.candidate_bias = self._parts(self.biases[1], 2, 1)[1] if self.biases else None

    def _input_bias(self) -> ir.Value:
        """The bias to add to the input projection.

        With linear_before_reset, the reset gate scales the candidate's recurrent bias, so that one is left
        out.
        """
        if not self.late_reset:
            return super()._input_bias()
        gates_only = self.op.Mul(self.biases[1], np.repeat([1, 1, 0], self.size))
        return self.op.Add(self.biases[0], gates_only, label="B")

    def step(self, projected: ir.Value, states: list[State]) -> list[ir.Value]:
        op, [hidden], (gate, squash) = self.op, states, self.activations
        gates, candidate = self._parts(projected, 2, 1)
        update, reset = self._parts(gate(self._clipped(self._recur(gates, hidden, self.gate_weight))), 2)
        if not self.late_reset:
            candidate = self._recur(candidate, hidden and op.Mul(reset, hidden), self.candidate_weight)
        else:
            recurrent = self.candidate_bias
            if hidden is not None:
                recurrent = op.Gemm(hidden, self.candidate_weight, self.candidate_bias, label="recurrence")
            candidate = candidate if recurrent is None else op.Add(candidate, op.Mul(reset, recurrent))
        candidate = squash(self._clipped(candidate))
        change = op.Neg(candidate) if hidden is None else op.Sub(hidden, candidate)
        return [op.Add(candidate, op.Mul(update, change), label="hidden")]


class _Lstm(_Cell):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.peepholes = [] if inputs(self.node, 8)[7] is None else self._parts(self._own(7), 3)

    def step(self, projected: ir.Value, states: list[State]) -> list[ir.Value]:
        op, (hidden, cell), (gate, squash, squash_cell) = self.op, states, self.activations
        gates, candidate = self._parts(self._recur(projected, hidden, self.recurrence), 3, 1)
        # Without peepholes, one activation serves all three gates.
        sums = self._parts(gates if self.peepholes else gate(self._clipped(gates)), 3)

        def opened(index: int, seen: State) -> ir.Value:
            if not self.peepholes:
                return sums[index]
            peeped = sums[index] if seen is None else op.Add(sums[index], op.Mul(seen, self.peepholes[index]))
            return gate(self._clipped(peeped))

        admit = opened(0, cell)
        new = op.Mul(admit, squash(self._clipped(candidate)))
        if cell is not None:
            keep = op.Sub(1.0, admit) if attribute(self.node, "input_forget") else opened(2, cell)
            new = op.Add(op.Mul(keep, cell), new, label="cell")
        return [op.Mul(opened(1, new), squash_cell(new), label="hidden"), new]


_CELLS = {"RNN": _Cell, "GRU": _Gru, "LSTM": _Lstm}


def _unroll(op: Emitter, node: ir.Node, max_steps: int) -> Replacement:
    x, _, _, _, lengths, *initial = inputs(node, 7 if node.op_type == "LSTM" else 6)
    swap = [1, 0, 2] if attribute(node, "layout") else [0, 1, 2]
    steps, batch, width = (shape(x)[axis] for axis in swap)
    require_steps(steps, max_steps, "recurrent")
    rows = op.reshape(op.transpose(x, swap), (steps * batch, width))
    direction, activations = attribute(node, "direction", "forward"), _activations(op, node)
    sequences, finals = [], []
    for index, name in enumerate(["forward", "reverse"] if direction == "bidirectional" else [direction]):
        op.scope = f"{name}/"
        own = [next(activations) for _ in _DEFAULT_ACTIVATIONS[node.op_type]]
        cell = _CELLS[node.op_type](op, node, index, own)
        projected = op.split(cell.project(rows), 0, [batch] * steps, "projected")
        states: list[Any] = [
            None if _is_zero(each) else op.Gather(each, index, axis=swap[0]) for each in initial
        ]
        hidden = {}
        for step in range(steps) if name == "forward" else reversed(range(steps)):
            op.scope = f"{name}/step{step}/"
            new = cell.step(projected[step], states)
            hidden[step] = new[0]
            if (running := _running(op, lengths, step)) is not None:
                hidden[step] = op.Where(running, new[0], 0.0)
                new = [
                    op.Where(running, now, 0.0 if old is None else old)
                    for now, old in zip(new, states, strict=True)
                ]
            states = new
        op.scope = f"{name}/"
        joined = op.concat([hidden[step] for step in range(steps)], 0)
        sequences.append(op.reshape(joined, (steps, 1, batch, cell.size)))
        finals.append([op.reshape(state, (1, batch, cell.size)) for state in states])
    op.scope = ""
    sequence = op.transpose(op.concat(sequences, 1), [2, 0, 1, 3] if swap[0] else [0, 1, 2, 3])
    results = [sequence, *(op.transpose(op.concat(each, 0), swap) for each in zip(*finals, strict=True))]
    return [new if is_used(old) else None for old, new in zip(node.outputs, results, strict=False)]


def require_steps(steps: int, max_steps: int, name: str) -> None:
    require(steps > 0, "it has no steps")
    reason = f"it has {steps:,} steps, and at most {max_steps:,} are unrolled"
    require(steps <= max_steps, f"{reason} unless model.rewrites has `{name}: {{max_steps: {steps}}}`")


def _is_zero(value: State) -> bool:
    return value is None or (value.const_value is not None and not constant(value).any())


def _running(op: Emitter, lengths: ir.Value | None, step: int) -> ir.Value | None:
    """Which sequences of the batch reach this step, or None if all do."""
    if lengths is None or (lengths.const_value is not None and (constant(lengths) > step).all()):
        return None
    return op.Greater(op.reshape(lengths, (*shape(lengths), 1)), step)


def _activations(op: Emitter, node: ir.Node) -> Iterator[Activation]:
    """The activation functions of the first direction, then those of the second."""
    given = {key: iter(attribute(node, f"activation_{key}", ())) for key in ("alpha", "beta")}
    spellings = {name.lower(): name for name in _PARAMETERS}
    for written in attribute(node, "activations", _DEFAULT_ACTIVATIONS[node.op_type] * 2):
        require(written.lower() in spellings, f"its activation {written} is unknown")
        name = spellings[written.lower()]
        yield _activation(
            op, name, {key: next(given[key], usual) for key, usual in _PARAMETERS[name].items()}
        )


def _activation(op: Emitter, name: str, parameters: dict[str, Any]) -> Activation:
    if name == "Affine":
        return lambda x: op.Add(op.Mul(x, parameters["alpha"]), parameters["beta"])
    if name == "ScaledTanh":
        return lambda x: op.Mul(op.Tanh(op.Mul(x, parameters["beta"])), parameters["alpha"])
    return lambda x: op.node(name, x, **parameters)


class Recurrent(Decomposition):
    functions = dict.fromkeys(_CELLS, _unroll)
