"""Weights as numpy arrays, and models as files."""

from collections.abc import Iterable, Mapping
from copy import copy
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from htpflow.errors import InputError
from htpflow.model.proto import all_tensors, pb

Array = NDArray[Any]
Chunks = list[bytes | memoryview]

_T = pb.TensorProto
_NUMPY_TYPES = ("bool", "f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8")
DTYPES = {int(helper.np_dtype_to_tensor_dtype(np.dtype(name))): np.dtype(name) for name in _NUMPY_TYPES}
CODES = {dtype: code for code, dtype in DTYPES.items()}

# Above this, weights go in a file of their own, which later stages map instead of parsing.
MAX_INLINE_BYTES = 64_000_000
# Shape inference reads small constants, and it cannot see external ones.
MIN_EXTERNAL_BYTES = 1024
_ALIGNMENT = 64


def dtype_name(code: int) -> str:
    """numpy's name for an element type."""
    return helper.tensor_dtype_to_np_dtype(code).name if code else ""


def to_array(tensor: pb.TensorProto, folder: Path = Path()) -> Array:
    """A read-only array. External bytes are mapped from `folder`. 4-bit values come as 8-bit ones."""
    shape = tuple(tensor.dims)
    data = raw_bytes(tensor, folder)
    if len(data) and tensor.data_type in DTYPES:
        return np.frombuffer(data, DTYPES[tensor.data_type]).reshape(shape)
    inline = _T(data_type=tensor.data_type, dims=shape, raw_data=bytes(data)) if len(data) else tensor
    array = numpy_helper.to_array(inline)
    widened = {_T.INT4: "int8", _T.UINT4: "uint8"}.get(tensor.data_type)  # type: ignore[call-overload]
    return array.astype(widened) if widened else array


def from_array(name: str, array: Array) -> pb.TensorProto:
    return _T(name=name, data_type=CODES[array.dtype], dims=array.shape, raw_data=array.tobytes())


def raw_bytes(tensor: pb.TensorProto, folder: Path = Path()) -> bytes | memoryview:
    """A tensor's raw data. Empty if it keeps its values in a typed field."""
    if tensor.data_location != _T.EXTERNAL:
        return tensor.raw_data
    place = _place(tensor)
    path, offset = folder / place["location"], int(place.get("offset", 0))
    available = path.stat().st_size - offset
    length = int(place.get("length", available))
    if not 0 <= length <= available:
        raise InputError(f"{place['location']} ends before the weights of {tensor.name}. Export it again.")
    # Given a Path, memmap resolves it, which takes longer than mapping.
    return np.memmap(str(path), np.uint8, "r", offset, (length,)).data if length else b""


def write_model(
    model: pb.ModelProto,
    path: Path,
    folder: Path = Path(),
    weights: Mapping[str, Array] | None = None,
    scratch: Path | None = None,
) -> None:
    """Write `path`, and `<path>.data` for a large model. `folder` holds its present external weights.

    `weights` has the raw data of initializers that hold none, and stay so. The bytes do not depend on
    whether the other weights were inline or external. `model` then refers to the new files. `scratch` is a
    file of its weights that is no longer needed, and is renamed if it is already the file to write.
    """

    def data(tensor: pb.TensorProto) -> bytes | memoryview:
        if weights and tensor.name in weights:
            return np.ascontiguousarray(weights[tensor.name]).reshape(-1).view(np.uint8).data
        return raw_bytes(tensor, folder)

    tensors = [(tensor, len(data(tensor))) for tensor in all_tensors(model.graph)]
    large = sum(size for _, size in tensors) > MAX_INLINE_BYTES
    data_path = path.with_name(f"{path.name}.data")
    external = [tensor for tensor, size in tensors if large and size >= MIN_EXTERNAL_BYTES]
    reusable = scratch if scratch and _holds_exactly(scratch, external) else None
    inline: dict[str, bytes | memoryview] = {}
    for tensor, size in tensors:
        if large and size >= MIN_EXTERNAL_BYTES:
            if reusable:
                _refer(tensor, {**_place(tensor), "location": data_path.name})
            else:
                append_external(tensor, data(tensor), data_path, data_path.name)
        elif weights and tensor.name in weights:
            inline[tensor.name] = data(tensor)
        else:
            if size and not tensor.HasField("raw_data"):
                tensor.raw_data = bytes(data(tensor))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    if reusable:
        reusable.rename(data_path)
    with path.open("wb") as stream:
        stream.writelines(_serialized(model, inline) if inline else [_bytes_of(model)])


def _holds_exactly(path: Path, tensors: Iterable[pb.TensorProto]) -> bool:
    """Whether the file has these tensors and no others, where `append_external` would put them."""
    end = 0
    for place in map(_place, tensors):
        offset = end + -end % _ALIGNMENT
        if (place.get("location"), place.get("offset")) != (path.as_posix(), str(offset)):
            return False
        end = offset + int(place["length"])
    return end > 0 and end == path.stat().st_size


def _serialized(model: pb.ModelProto, raw_data: Mapping[str, bytes | memoryview]) -> Chunks:
    """The model with this raw data in its initializers. protobuf would copy each weight four times."""
    header, graph = copy(model), copy(model.graph)
    header.ClearField("graph")
    graph.ClearField("initializer")
    chunks: Chunks = [_bytes_of(graph)]
    for tensor in model.graph.initializer:
        data = _field(_T.RAW_DATA_FIELD_NUMBER, [raw_data[tensor.name]]) if tensor.name in raw_data else []
        chunks += _field(graph.INITIALIZER_FIELD_NUMBER, [_bytes_of(tensor), *data])
    return [_bytes_of(header), *_field(model.GRAPH_FIELD_NUMBER, chunks)]


def _field(number: int, chunks: Chunks) -> Chunks:
    """A length-delimited field of protobuf's wire format: its tag, its length as a varint, and its bytes."""
    prefix, length = bytearray([number << 3 | 2]), sum(map(len, chunks))
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return [bytes([*prefix, length]), *chunks]


def _bytes_of(message: Message) -> bytes:
    return message.SerializeToString(deterministic=True)


def append_external(tensor: pb.TensorProto, data: bytes | memoryview, path: Path, location: str) -> None:
    """Add `data` to the file at `path`, which `tensor` then refers to as `location`."""
    with path.open("ab") as stream:
        stream.write(bytes(-stream.tell() % _ALIGNMENT))
        place = {"location": location, "offset": stream.tell(), "length": len(data)}
        stream.write(data)
    _refer(tensor, place)


def _place(tensor: pb.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _refer(tensor: pb.TensorProto, place: Mapping[str, object]) -> None:
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = _T.EXTERNAL
    for key in ("location", "offset", "length"):
        tensor.external_data.add(key=key, value=str(place[key]))
