"""Einsum of any equation, as Transposes, Reshapes, sums and matrix products."""

import math
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.decompositions.base import Decomposition, Emitter, is_float, is_static
from htpflow.model.passes.rule import attribute, inputs, shape


class _Term(NamedTuple):
    """An operand, and a label for each of its axes."""

    value: ir.Value
    labels: list[str]

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, shape(self.value), strict=True))


def _einsum(op: Emitter, node: ir.Node) -> ir.Value:
    operands = inputs(node, len(node.inputs))
    terms, result = _parse(attribute(node, "equation"), operands)
    terms = [_without_repeats(op, _without_units(op, term)) for term in terms]
    while len(terms) > 1:
        # The pair with the smallest product goes first.
        pairs = [(a, b) for index, a in enumerate(terms) for b in terms[index + 1 :]]
        a, b = min(pairs, key=lambda pair: _product_size(pair, _needed(result, terms, pair)))
        needed = _needed(result, terms, (a, b))
        terms = [_contract(op, a, b, needed), *(each for each in terms if each is not a and each is not b)]
    last = _summed(op, terms[0], result)
    order = [last.labels.index(label) for label in result if label in last.labels]
    return op.reshape(op.transpose(last.value, order), shape(node.outputs[0]))


def _parse(equation: str, operands: Sequence[ir.Value]) -> tuple[list[_Term], list[str]]:
    """The terms, and the result's labels. An ellipsis's axes are numbered from its end."""

    def labels(text: str, hidden: int) -> list[str]:
        before, dots, after = text.partition("...")
        return [*before, *(str(-axis) for axis in range(hidden, 0, -1) if dots), *after]

    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    hidden = [len(shape(x)) - len(text.replace("...", "")) for text, x in zip(texts, operands, strict=True)]
    if not arrow:
        right = "..." + "".join(sorted(each for each in left if each.isalpha() and left.count(each) == 1))
    terms = [_Term(x, labels(text, count)) for x, text, count in zip(operands, texts, hidden, strict=True)]
    return terms, labels(right, max(hidden))


def _needed(result: list[str], terms: list[_Term], pair: tuple[_Term, _Term]) -> set[str]:
    others = (term for term in terms if term is not pair[0] and term is not pair[1])
    return {*result, *(label for term in others for label in term.labels)}


def _product_size(pair: tuple[_Term, _Term], needed: set[str]) -> int:
    a, b = pair
    return math.prod(size for label, size in (a.sizes | b.sizes).items() if label in needed)


def _without_units(op: Emitter, term: _Term) -> _Term:
    """Drop a term's axes of size 1, which broadcast just as missing ones do."""
    kept = [(label, size) for label, size in zip(term.labels, shape(term.value), strict=True) if size != 1]
    return _Term(op.reshape(term.value, [size for _, size in kept]), [label for label, _ in kept])


def _without_repeats(op: Emitter, term: _Term) -> _Term:
    """Takes the diagonal of the axes that share a label."""
    sizes = term.sizes
    if len(sizes) == len(term.labels):
        return term
    dims, labels = shape(term.value), list(sizes)
    grid = np.indices(list(sizes.values()))
    places = np.ravel_multi_index([grid[labels.index(label)] for label in term.labels], dims)
    return _Term(op.Gather(op.reshape(term.value, [math.prod(dims)]), places), labels)


def _summed(op: Emitter, term: _Term, needed: Iterable[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    labels = [label for label in term.labels if label in needed]
    return _Term(op.ReduceSum(term.value, axes, keepdims=0), labels) if axes else term


def _contract(op: Emitter, a: _Term, b: _Term, needed: set[str]) -> _Term:
    if is_static(a.value):
        a, b = b, a  # Only a second operand is a weight.
    a, b = _summed(op, a, {*needed, *b.labels}), _summed(op, b, {*needed, *a.labels})
    sizes = a.sizes | b.sizes
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]

    def grouped(term: _Term, *groups: list[str]) -> ir.Value:
        order = [term.labels.index(label) for group in groups for label in group]
        dims = [math.prod(sizes[label] for label in group) for group in groups]
        return op.reshape(op.transpose(term.value, order), dims if batch else dims[1:])

    if inner and is_float(a.value):
        multiply = op.linear if is_static(b.value) and not batch else op.MatMul
        product = multiply(grouped(a, batch, rows, inner), grouped(b, batch, inner, columns))
    else:
        product = op.Mul(grouped(a, batch, rows, [], inner), grouped(b, batch, [], columns, inner))
        product = op.ReduceSum(product, [-1]) if inner else product
    labels = batch + rows + columns
    return _Term(op.reshape(product, [sizes[label] for label in labels]), labels)


class Einsum(Decomposition):
    functions: ClassVar = {"Einsum": _einsum}
