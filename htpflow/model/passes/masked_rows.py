"""Gives a wholly masked row of a Softmax the weights that it has in the source.

In the source such a row has equal weights, since -3.4e38 swamps the scores, or zeros, where a guard replaces
the NaN that minus infinity gives. With a clamped mask it has the softmax of its scores. If the mask depends
on an input, the row is a padding token's and seldom worth the extra Where, so that case is an option.
"""

from collections.abc import Iterator
from functools import reduce

import numpy as np
import onnx_ir as ir

from htpflow.model.masks import MASKED
from htpflow.model.passes.builder import Builder
from htpflow.model.passes.mask_analysis import SENTINEL, Operand, carried_operands, holds_scores
from htpflow.model.passes.outcome import Outcome
from htpflow.model.passes.rule import (
    Pattern,
    Replacement,
    Rule,
    any_node,
    attribute,
    constant,
    inputs,
    require,
    shape,
)
from htpflow.model.tensors import Array

# Adding a constant of this magnitude erases a score in float32. A smaller one acts like the clamped one.
_SWAMPING = 1e8
# Ends the name of each Softmax that this pass writes, so that it does not match them again.
_UNCORRECTED = "uncorrected_weights"


class MaskedRows(Rule):
    def __init__(self, outcome: Outcome, padding: bool) -> None:
        super().__init__(outcome)
        self._padding = padding

    def patterns(self) -> list[Pattern]:
        return any_node("Softmax")

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        [scores] = inputs(node, 1)
        require(attribute(node, "axis", -1) in (-1, len(shape(scores)) - 1))
        require(not str(node.outputs[0].name).endswith(_UNCORRECTED))
        masks = list(_masks(scores))
        require(masks and (size := max(map(_sentinel, masks))) >= _SWAMPING)
        # A Where already gives every masked score the same value.
        require(size == np.inf or any(each.reader.op_type == "Add" for each in masks))
        hidden = [_hidden(each) for each in masks]
        fixed = reduce(np.logical_or, [each for each in hidden if each is not None], np.array([False]))
        require(fixed.all(axis=-1).any() or (self._padding and any(each is None for each in hidden)))

        bias = reduce(op.Add, [_bias(op, mask, known) for mask, known in zip(masks, hidden, strict=True)])
        if (masked := shape(masks[0].reader.outputs[0])) != shape(scores):
            bias = op.reshape(op.Expand(bias, masked), shape(scores))
        has_key = op.Greater(op.ReduceMax(bias, [-1]), MASKED / 2, label="has_key")
        weights = op.Softmax(scores, axis=-1, name=node.name, label=_UNCORRECTED)
        source_weights = 0.0 if size == np.inf else op.Softmax(bias, axis=-1, label=f"mask_{_UNCORRECTED}")
        return [op.Where(has_key, weights, source_weights)]


def _masks(scores: ir.Value) -> Iterator[Operand]:
    """The masks that are added to the scores, and the constants that a Where puts in their place."""
    dims = None
    while (node := scores.producer()) is not None and dims in (None, shape(scores)):
        if node.op_type in ("Cast", "Identity", "Reshape"):
            scores = inputs(node, 1)[0]
        elif node.op_type in ("Add", "Where"):
            operands = [Operand(node, n, each) for n, each in enumerate(inputs(node, 3)) if each][-2:]
            kept, mask = sorted(operands, key=lambda each: (not holds_scores(each.value), _sentinel(each)))
            if _sentinel(mask):
                dims = shape(scores)
                yield mask
            scores = kept.value
        else:
            return


def _sentinel(mask: Operand) -> float:
    """The magnitude of the mask's constant. An input that `mask_inputs` clamped counts as finite."""
    operands = [mask, *carried_operands(mask.value)]
    fed = any(each.reader.op_type == "Clip" and each.value.is_graph_input() for each in operands)
    return max(_SWAMPING if fed else 0, *(each.sentinel for each in operands))


def _hidden(mask: Operand) -> Array | None:
    """Which positions it hides, or None if that depends on an input."""
    flags = inputs(mask.reader, 1)[0] if mask.reader.op_type == "Where" else mask.value
    if flags.const_value is None:
        return None
    hidden: Array = (
        constant(flags) <= -SENTINEL if flags is mask.value else constant(flags) == (mask.position == 1)
    )
    return hidden


def _bias(op: Builder, mask: Operand, hidden: Array | None) -> ir.Value:
    """The mask in additive form."""
    if hidden is not None:
        return op.constant(np.where(hidden, MASKED, 0.0), "mask")
    if mask.reader.op_type == "Add":
        return mask.value
    return op.Where(mask.reader.inputs[0], *((MASKED, 0.0) if mask.position == 1 else (0.0, MASKED)))


run = MaskedRows.run
