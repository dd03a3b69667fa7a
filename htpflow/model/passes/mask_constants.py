"""Clamps the huge constants that mask a Softmax. They would take up the whole range of the scores."""

import numpy as np
import onnx_ir as ir

from htpflow.model.masks import MASKED
from htpflow.model.passes.builder import Builder
from htpflow.model.passes.mask_analysis import SENTINEL, carried_operands
from htpflow.model.passes.outcome import Outcome
from htpflow.model.passes.rule import Pattern, Replacement, Rule, any_node, constant, inputs, require


class MaskConstants(Rule):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__(outcome)
        self._seen: set[ir.Node] = set()
        self._clamped: dict[tuple[ir.Value, float], ir.Value] = {}

    def patterns(self) -> list[Pattern]:
        return any_node("Softmax")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        operands = carried_operands(inputs(node, 1)[0], self._seen)
        masks = [each for each in operands if each.sentinel and -MASKED / each.gain < SENTINEL]
        require(masks)
        for reader, position, value, _, gain in masks:
            if (value, gain) not in self._clamped:
                array = constant(value)
                clamped = np.where(np.abs(array) >= SENTINEL, np.sign(array) * -MASKED / gain, array)
                self._clamped[value, gain] = op.changed(value, clamped)
            reader.replace_input_with(position, self._clamped[value, gain])
            self.outcome.clamped.add(str(value.name))
        return []


run = MaskConstants.run
