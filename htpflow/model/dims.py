"""Binds a model's dynamic dimensions to the sizes in the spec."""

from collections.abc import Iterator, Mapping

from htpflow.errors import InputError, did_you_mean
from htpflow.model.proto import pb
from htpflow.text import listing

Dimension = pb.TensorShapeProto.Dimension


def bind_dims(graph: pb.GraphProto, dims: Mapping[str, int], label: str, key: str) -> None:
    """A key of `dims` is a symbol, or one axis of an input, as in "image[0]". `key` is the spec's key."""
    _require_known(graph, dims, label, key)
    unbound: dict[str, list[str]] = {}
    for value in graph.input:
        if not value.type.tensor_type.HasField("shape"):
            raise InputError(
                f"Input {value.name} of {label} is not a tensor of known rank. Export it with a shape."
            )
        for place, dim in _dynamic(value):
            size = dims.get(place, _size(dim.dim_param, dims))
            if size is None:
                unbound.setdefault(_symbol(dim) or place, []).append(value.name)
            else:
                dim.dim_value = size
    if unbound:
        found = ", ".join(f"{name} (in {listing(dict.fromkeys(at), 2)})" for name, at in unbound.items())
        example = ", ".join(f"{name if name.isidentifier() else repr(name)}: 1" for name in unbound)
        raise InputError(
            f"HTP needs static shapes, but {label} leaves these dimensions open: {found}. "
            f"Give each its size under {key}, as in {{{example}}}."
        )
    for value in (*graph.value_info, *graph.output):
        for _, dim in _dynamic(value):
            if (size := _size(dim.dim_param, dims)) is not None:
                dim.dim_value = size


def _require_known(graph: pb.GraphProto, dims: Mapping[str, int], label: str, key: str) -> None:
    places = {place: _symbol(dim) for value in graph.input for place, dim in _dynamic(value)}
    symbols = {_symbol(dim) for value in (*graph.input, *graph.output) for _, dim in _dynamic(value)} - {""}
    known = sorted({*places, *symbols, *(term for symbol in symbols for term in _terms(symbol))})
    for name in dims:
        if name not in known:
            offered = listing(dict.fromkeys(symbol or place for place, symbol in places.items()), 8)
            advice = f"It has {offered}." if offered else "Its inputs are static, so remove the entry."
            raise InputError(
                f"{key} names {name!r}, but {label} has no such dynamic dimension. "
                f"{advice}{did_you_mean(name, known)}"
            )


def _dynamic(value: pb.ValueInfoProto) -> Iterator[tuple[str, Dimension]]:
    for axis, dim in enumerate(value.type.tensor_type.shape.dim):
        if not dim.HasField("dim_value") or dim.dim_value < 0:
            yield f"{value.name}[{axis}]", dim


def _symbol(dim: Dimension) -> str:
    """Some exporters write one placeholder for dimensions that have nothing in common."""
    return "" if dim.dim_param in ("?", "-1", "None") else dim.dim_param


def _terms(symbol: str) -> list[str]:
    return [term.strip() for term in symbol.split("+")]


def _size(symbol: str, dims: Mapping[str, int]) -> int | None:
    """Exporters also write sums, such as "past_length + 1"."""
    if symbol in dims:
        return dims[symbol]
    sizes = [int(term) if term.isdecimal() else dims.get(term) for term in _terms(symbol)]
    return None if None in sizes else sum(filter(None, sizes))
