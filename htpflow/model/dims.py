"""Binds a model's dynamic dimensions to the sizes in the spec."""

from collections.abc import Mapping

import onnx_ir as ir

from htpflow.errors import InputError, did_you_mean
from htpflow.model.graph import own_values
from htpflow.model.topology import PLACEHOLDERS
from htpflow.text import listing


def bind_dims(graph: ir.Graph, dims: Mapping[str, int], label: str, key: str) -> None:
    """Set the inputs' dynamic dimensions.

    A key of `dims` is a symbol, or one axis of an input, as in "image[0]". `key` is the spec's key.
    """
    _require_known(graph, dims, label, key)
    unbound: dict[str, list[str]] = {}
    for value in graph.inputs:
        if value.shape is None or not isinstance(value.type, ir.TensorType):
            raise InputError(
                f"Input {value.name} of {label} is not a tensor of known rank. Export it with a shape."
            )
        _bind(value, dims)
        for place, symbol in _dynamic(value).values():
            unbound.setdefault(symbol or place, []).append(str(value.name))
    if unbound:
        found = ", ".join(f"{name} (in {listing(dict.fromkeys(at), 2)})" for name, at in unbound.items())
        example = ", ".join(f"{name if name.isidentifier() else repr(name)}: 1" for name in unbound)
        raise InputError(
            f"HTP needs static shapes, but {label} leaves these dimensions open: {found}. "
            f"Give each its size under {key}, as in {{{example}}}."
        )
    for value in own_values(graph):
        _bind(value, dims)


def _bind(value: ir.Value, dims: Mapping[str, int]) -> None:
    sizes: list[int | str | ir.SymbolicDim | None] = list(value.shape or ())
    for axis, (place, symbol) in _dynamic(value).items():
        size = dims.get(place, _size(symbol, dims))
        sizes[axis] = (symbol or None) if size is None else size
        value.shape = ir.Shape(sizes)


def _require_known(graph: ir.Graph, dims: Mapping[str, int], label: str, key: str) -> None:
    places = dict(each for value in graph.inputs for each in _dynamic(value).values())
    symbols = {symbol for v in (*graph.inputs, *graph.outputs) for _, symbol in _dynamic(v).values()} - {""}
    known = sorted({*places, *symbols, *(term for symbol in symbols for term in _terms(symbol))})
    for name in dims:
        if name not in known:
            offered = listing(dict.fromkeys(symbol or place for place, symbol in places.items()), 8)
            advice = f"It has {offered}." if offered else "Its inputs are static, so remove the entry."
            raise InputError(
                f"{key} names {name!r}, but {label} has no such dynamic dimension. "
                f"{advice}{did_you_mean(name, known)}"
            )


def _dynamic(value: ir.Value) -> dict[int, tuple[str, str]]:
    """For each dynamic axis, its key in `dims` and its symbol."""
    return {
        axis: (f"{value.name}[{axis}]", "" if str(dim) in PLACEHOLDERS or isinstance(dim, int) else str(dim))
        for axis, dim in enumerate(value.shape or ())
        if not isinstance(dim, int) or dim < 0
    }


def _terms(symbol: str) -> list[str]:
    return [term.strip() for term in symbol.split("+")]


def _size(symbol: str, dims: Mapping[str, int]) -> int | None:
    """The size of a symbolic dimension. Exporters also write sums, such as "past_length + 1"."""
    if symbol in dims:
        return dims[symbol]
    sizes = [int(term) if term.isdecimal() else dims.get(term) for term in _terms(symbol)]
    return None if None in sizes else sum(filter(None, sizes))
