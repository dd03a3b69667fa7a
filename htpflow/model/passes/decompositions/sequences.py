"""Removes sequences and optionals whose contents are known when the graph is compiled.

Whatever makes a sequence becomes a SequenceConstruct. Whatever reads one then takes that node's inputs.
"""

from typing import Any, ClassVar

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.decompositions.base import Decomposition, Emitter, setting
from htpflow.model.passes.decompositions.loops import stack
from htpflow.model.passes.rule import Replacement, attribute, inputs, require, shape


def _elements(sequence: ir.Value) -> list[Any]:
    while (node := sequence.producer()) and node.op_type == "Identity":
        [sequence] = inputs(node, 1)
    require(
        node and node.op_type in ("SequenceConstruct", "SequenceEmpty"), "its sequence depends on the data"
    )
    assert node is not None
    return list(node.inputs)


def _position(value: ir.Value | None, default: int, length: int, *, may_append: bool = False) -> int:
    position = int(np.asarray(setting(value, "position", default)).item())
    require(-length <= position < length + may_append, f"position {position} is outside its sequence")
    return position


def _construct(op: Emitter, elements: list[ir.Value]) -> ir.Value:
    require(elements, "its sequence is empty")
    return op.SequenceConstruct(*elements)


def _split(op: Emitter, node: ir.Node) -> ir.Value:
    x, given = inputs(node, 2)
    axis, sizes = attribute(node, "axis", 0), setting(given, "split", 1)
    if isinstance(sizes, int):
        sizes = [min(sizes, shape(x)[axis] - start) for start in range(0, shape(x)[axis], sizes)]
    parts = op.split(x, axis, sizes)
    if given is None and not attribute(node, "keepdims", 1):
        parts = [op.Squeeze(part, [axis]) for part in parts]
    return _construct(op, parts)


def _insert(op: Emitter, node: ir.Node) -> ir.Value:
    sequence, x, position = inputs(node, 3)
    elements = _elements(sequence)
    elements.insert(_position(position, len(elements), len(elements), may_append=True), x)
    return _construct(op, elements)


def _erase(op: Emitter, node: ir.Node) -> ir.Value:
    sequence, position = inputs(node, 2)
    elements = _elements(sequence)
    del elements[_position(position, -1, len(elements))]
    return _construct(op, elements)


def _at(op: Emitter, node: ir.Node) -> Replacement:
    sequence, position = inputs(node, 2)
    elements = _elements(sequence)
    return [elements[_position(position, 0, len(elements))]]


def _length(op: Emitter, node: ir.Node) -> ir.Value:
    return op.constant(len(_elements(inputs(node, 1)[0])), "length")


def _concat(op: Emitter, node: ir.Node) -> ir.Value:
    elements, axis = _elements(inputs(node, 1)[0]), attribute(node, "axis")
    require(elements, "its sequence is empty")
    return stack(op, elements, axis) if attribute(node, "new_axis") else op.concat(elements, axis)


def _optional(op: Emitter, node: ir.Node) -> Replacement:
    [x] = inputs(node, 1)
    if x is not None and (maker := x.producer()) and maker.op_type == "Optional":
        [x] = inputs(maker, 1)
    require(x is None or isinstance(x.type, ir.TensorType | ir.SequenceType), "its input may be absent")
    if node.op_type == "OptionalHasElement":
        return [op.constant(x is not None, "present")]
    require(x is not None, "its input is absent")
    return [x]


class Sequences(Decomposition):
    functions: ClassVar = {
        **dict.fromkeys(("OptionalGetElement", "OptionalHasElement"), _optional),
        "ConcatFromSequence": _concat,
        "SequenceAt": _at,
        "SequenceErase": _erase,
        "SequenceInsert": _insert,
        "SequenceLength": _length,
        "SplitToSequence": _split,
    }
