"""Writes a model whose large weights are still arrays. Protobuf's serializer would copy each four times."""

from collections.abc import Mapping
from pathlib import Path

from htpflow.model.proto import pb
from htpflow.model.tensors import MAX_INLINE_BYTES, Array, append_external

Pieces = list[bytes | memoryview]

_LENGTH_DELIMITED = 2


def stream_model(model: pb.ModelProto, weights: Mapping[str, Array], path: Path) -> None:
    """As `write_model`, where `weights` has the raw data of some initializers. It empties `model`."""
    data = {name: array.reshape(-1).view("u1").data for name, array in weights.items()}
    if sum(map(len, data.values())) > MAX_INLINE_BYTES:
        beside = path.with_name(f"{path.name}.data")
        for tensor in (each for each in model.graph.initializer if each.name in data):
            append_external(tensor, data.pop(tensor.name), beside, beside.name)
    initializers: Pieces = []
    for tensor in model.graph.initializer:
        raw = _field(tensor.RAW_DATA_FIELD_NUMBER, [data[tensor.name]]) if tensor.name in data else []
        initializers += _field(model.graph.INITIALIZER_FIELD_NUMBER, [tensor.SerializeToString(), *raw])
    model.graph.ClearField("initializer")
    graph = _field(model.GRAPH_FIELD_NUMBER, [model.graph.SerializeToString(), *initializers])
    model.ClearField("graph")
    with path.open("wb") as stream:
        stream.writelines([model.SerializeToString(), *graph])


def _field(number: int, content: Pieces) -> Pieces:
    """A message's fields may come in any order, so one can be added to its bytes."""
    return [_varint(number << 3 | _LENGTH_DELIMITED) + _varint(sum(map(len, content))), *content]


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
