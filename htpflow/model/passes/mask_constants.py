"""Clamps the huge constants that mask a Softmax. They would take up the whole range of the scores."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.attention import MASKED
from htpflow.model.passes.builder import Builder
from htpflow.model.passes.outcome import Outcome
from htpflow.model.passes.rule import Pattern, Replacement, Rule, any_node, constant, inputs, require

# BERT's mask, the mildest in use.
_SENTINEL = 1e4
_MOVES = {
    "Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose",
    "Trilu", "Unsqueeze",
}  # fmt: skip
# Through these, a very low value reaches the Softmax as a very low value.
_CARRIERS = {*_MOVES, "Add", "Cast", "Clip", "Max", "Min", "Sub", "Where"}


class MaskConstants(Rule):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self._seen: set[ir.Node] = set()
        self._clamped: dict[ir.Value, ir.Value] = {}

    def patterns(self) -> list[Pattern]:
        return any_node("Softmax")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        sentinels = list(self._sentinels(node))
        require(sentinels)
        for reader, index, value in sentinels:
            if value not in self._clamped:
                array = constant(value)
                clamped = np.where(np.abs(array) >= _SENTINEL, np.sign(array) * -MASKED, array)
                self._clamped[value] = op.changed(value, clamped)
            reader.replace_input_with(index, self._clamped[value])
            self.outcome.clamped.add(str(value.name))
        return []

    def _sentinels(self, softmax: ir.Node) -> Iterator[tuple[ir.Node, int, ir.Value]]:
        pending = [inputs(softmax, 1)[0].producer()]
        while pending:
            node = pending.pop()
            if node is None or node in self._seen:
                continue
            self._seen.add(node)
            scales_flags = node.op_type == "Mul" and any(map(_holds_flags, node.inputs))
            if node.op_type not in _CARRIERS and not scales_flags:
                continue
            for index, value in enumerate(node.inputs):
                if value is None or value.dtype != ir.DataType.FLOAT:
                    continue
                # Only a factor or a subtrahend can mask with a positive constant.
                either_sign = scales_flags or (node.op_type, index) == ("Sub", 1)
                if value.const_value is None:
                    pending.append(value.producer())
                elif np.any((np.abs(constant(value)) if either_sign else -constant(value)) >= _SENTINEL):
                    yield node, index, value


def _holds_flags(value: ir.Value | None) -> bool:
    """Whether it is a mask of zeros and ones, perhaps inverted, and not scores that a factor sharpens."""
    if value is None or value.const_value is not None:
        return False
    if value.dtype != ir.DataType.FLOAT:
        return True
    node = value.producer()
    if node is None:
        return "mask" in str(value.name).lower()
    if node.op_type in _MOVES or node.op_type == "Cast":
        return _holds_flags(node.inputs[0])
    return node.op_type in ("Add", "Sub", "Mul") and all(
        _holds_flags(each) or _is_unit(each) for each in node.inputs
    )


def _is_unit(value: ir.Value | None) -> bool:
    return bool(value and value.const_value is not None and np.isin(constant(value), (-1, 0, 1)).all())


run = MaskConstants.run
