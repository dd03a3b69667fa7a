"""Finds the attention masks of a Softmax, for the passes that work on masks."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.rule import constant, inputs

# The mildest constant that exporters use for minus infinity, which is BERT's.
SENTINEL = 1e4
MOVES = {
    "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose",
    "Trilu", "Unsqueeze",
}  # fmt: skip
# Through these, a very low value reaches the Softmax as a very low value.
_CARRIERS = {*MOVES, "Add", "Cast", "Clip", "Max", "Min", "Pad", "ScatterND", "Sub", "Where"}


class Operand(NamedTuple):
    """Input number `position` of `reader`.

    Attributes:
        either_sign: Whether a positive value masks too, as a factor or a subtrahend does.
        gain: The factor by which it is scaled on its way, where scores are masked first and scaled then.
    """

    reader: ir.Node
    position: int
    value: ir.Value
    either_sign: bool = False
    gain: float = 1

    @property
    def sentinel(self) -> float:
        """The magnitude of the mask constant here, such as 3.4e38, or 0 if there is none."""
        if self.value.const_value is None:
            return 0
        array = constant(self.value)
        size = float((np.abs(array) if self.either_sign else -array).max(initial=0))
        return size if size >= SENTINEL else 0


def carried_operands(value: ir.Value, seen: set[ir.Node] | None = None) -> Iterator[Operand]:
    """The float operands whose very low values would reach `value`. It skips `seen`, and adds to it."""
    seen = set() if seen is None else seen
    pending = [(value.producer(), 1.0)]
    while pending:
        node, gain = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        scales_flags = node.op_type == "Mul" and any(map(_holds_flags, node.inputs))
        if node.op_type in _CARRIERS or scales_flags:
            for position, each in enumerate(node.inputs):
                if each is not None and each.dtype == ir.DataType.FLOAT:
                    pending.append((each.producer(), gain))
                    either_sign = scales_flags or (node.op_type, position) == ("Sub", 1)
                    yield Operand(node, position, each, either_sign, gain)
        elif node.op_type in ("Div", "Mul"):
            x, factor = inputs(node, 2)
            if (
                factor.const_value is not None
                and factor.const_value.size == 1
                and constant(factor).item() > 0
            ):
                pending.append(
                    (x.producer(), gain * constant(factor).item() ** (-1 if node.op_type == "Div" else 1))
                )


def holds_scores(value: ir.Value) -> bool:
    """Whether it is a matrix product, perhaps scaled, capped, biased or masked."""
    pending = [value]
    while pending:
        if (node := pending.pop().producer()) is None:
            continue
        if node.op_type in ("Einsum", "MatMul"):
            return True
        if node.op_type in (*MOVES, "Add", "Div", "Mul", "Sub", "Tanh", "Where"):
            # A mask or a bias serves every layer, and scores serve one.
            pending += (each for each in node.inputs if each and len(each.uses()) == 1)
    return False


def is_named_mask(value: ir.Value) -> bool:
    return "mask" in str(value.name).lower()


def _holds_flags(value: ir.Value | None) -> bool:
    """Whether it is a mask of zeros and ones, perhaps inverted, rather than scores that are being scaled."""
    if value is None or value.const_value is not None:
        return False
    if value.dtype != ir.DataType.FLOAT:
        return True
    node = value.producer()
    if node is None:
        return is_named_mask(value)
    if node.op_type in MOVES or node.op_type == "Cast":
        return _holds_flags(node.inputs[0])
    return node.op_type in ("Add", "MatMul", "Mul", "Sub") and all(
        _holds_flags(each) or _is_unit(each) for each in node.inputs
    )


def _is_unit(value: ir.Value | None) -> bool:
    return bool(value and value.const_value is not None and np.isin(constant(value), (-1, 0, 1)).all())
