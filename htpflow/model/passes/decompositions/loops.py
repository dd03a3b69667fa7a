"""Unrolls Scan and a Loop with a fixed number of iterations, and turns an If of constants into a Where."""

from collections.abc import Sequence
from itertools import count
from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from htpflow.model.graph import reads, static_shape, subgraphs
from htpflow.model.passes.decompositions.base import Decomposition, Emitter, evaluate, setting
from htpflow.model.passes.decompositions.recurrent import require_steps
from htpflow.model.passes.rule import Replacement, attribute, constant, inputs, require, shape
from htpflow.model.tensors import Array

_DYNAMIC = "its number of iterations depends on the data"


def _scan(op: Emitter, node: ir.Node, max_steps: int) -> Replacement:
    body, scanned = _Body(op, node), attribute(node, "num_scan_inputs")
    operands = inputs(node, len(node.inputs))
    states, sequences = operands[:-scanned], operands[-scanned:]

    def each(name: str, length: int) -> list[int]:
        return list(attribute(node, f"scan_{name}", [0] * length))

    axes, backwards = each("input_axes", scanned), each("input_directions", scanned)
    steps = shape(sequences[0])[axes[0]]
    require_steps(steps, max_steps, "loops")
    emitted = []
    for step in range(steps):
        op.scope = f"step{step}/"
        items = [
            op.Gather(sequence, steps - 1 - step if back else step, axis=axis)
            for sequence, axis, back in zip(sequences, axes, backwards, strict=True)
        ]
        results = body.run([*states, *items])
        states = results[: len(states)]
        emitted.append(results[len(states) :])
    op.scope, width = "", len(emitted[0])
    columns = zip(
        zip(*emitted, strict=True), each("output_axes", width), each("output_directions", width), strict=True
    )
    return [*states, *(stack(op, column[::-1] if back else column, axis) for column, axis, back in columns)]


def _loop(op: Emitter, node: ir.Node, max_steps: int) -> Replacement:
    limit, condition, *states = inputs(node, max(len(node.inputs), 2))
    body, emitted = _Body(op, node), []
    require(limit is not None or condition is not None, "it never ends")
    require(limit is None or limit.const_value is not None, _DYNAMIC)
    last = None if limit is None else np.asarray(setting(limit, "M")).item()
    known: dict[ir.Value, Array] = {}
    going = condition or op.constant(True, "going")
    for step in count():
        if step == last or (condition is not None and not _value(going, known)):
            break
        if step == max_steps:
            require(
                last, f"it has more than {max_steps:,} steps, the `max_steps` of `loops` under model.rewrites"
            )
            require_steps(last or 0, max_steps, "loops")
        op.scope = f"step{step}/"
        going, *results = body.run([op.constant(step, f"{op.scope}index"), going, *states])
        states = results[: len(states)]
        emitted.append(results[len(states) :])
    op.scope = ""
    return [*states, *(stack(op, column, 0) for column in zip(*emitted, strict=True))]


def _if(op: Emitter, node: ir.Node, **_: int) -> Replacement:
    """Choose between two constant branches. Others would both have to run, which is the user's decision."""
    condition, *outer = reads(node)
    branches = [attribute(node, name) for name in ("then_branch", "else_branch")]
    require(all(value.const_value is not None for value in outer))
    require(all(condition not in reads(inner) for branch in branches for inner in branch))
    require(all(static_shape(value) is not None for value in node.outputs))
    flag = op.reshape(condition, ())
    results = [op.inline(branch, {}) for branch in branches]
    return [op.Where(flag, *pair) for pair in zip(*results, strict=True)]


class _Body:
    """A node's body, of which each run adds a copy. The copies share its constants."""

    def __init__(self, op: Emitter, node: ir.Node) -> None:
        self._op, self._graph = op, attribute(node, "body")
        self._values: dict[ir.Value, ir.Value | None] = {}

    def run(self, operands: Sequence[ir.Value]) -> list[Any]:
        self._values.update(zip(self._graph.inputs, operands, strict=True))
        return self._op.inline(self._graph, self._values)


def stack(op: Emitter, values: Sequence[ir.Value], axis: int) -> ir.Value:
    """Join along a new axis. The shapes of a body's values are not known yet."""
    return op.Concat(*(op.Unsqueeze(value, [axis]) for value in values), axis=axis)


def _value(value: ir.Value, known: dict[ir.Value, Array]) -> Array:
    """Compute a value that depends only on constants and shapes, such as a loop's counter."""
    if value.const_value is not None:
        return constant(value)
    if value not in known:
        node = value.producer()
        require(node and not node.domain and len(node.outputs) == 1 and not subgraphs(node), _DYNAMIC)
        assert node is not None
        require("Random" not in node.op_type, _DYNAMIC)
        if node.op_type in ("Shape", "Size") and (dims := static_shape(node.inputs[0])) is not None:
            operands: list[Array | None] = [np.empty(dims, bool)]
        else:
            operands = [None if each is None else _value(each, known) for each in node.inputs]
        known[value] = evaluate(node.op_type, operands, dict(node.attributes))
    return known[value]


class Loops(Decomposition):
    functions: ClassVar = {"If": _if, "Loop": _loop, "Scan": _scan}
