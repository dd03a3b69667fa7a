"""Weights as numpy arrays, and models as files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from htpflow.errors import InputError
from htpflow.model.proto import all_tensors, pb

Array = NDArray[Any]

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
    """Empty for a tensor that keeps its values in a typed field."""
    if tensor.data_location != _T.EXTERNAL:
        return tensor.raw_data
    place = {entry.key: entry.value for entry in tensor.external_data}
    path, offset = folder / place["location"], int(place.get("offset", 0))
    available = path.stat().st_size - offset
    length = int(place.get("length", available))
    if not 0 <= length <= available:
        raise InputError(f"{place['location']} ends before the weights of {tensor.name}. Export it again.")
    # Given a Path, memmap resolves it, which takes longer than mapping.
    return np.memmap(str(path), np.uint8, "r", offset, (length,)).data if length else b""


def write_model(
    model: pb.ModelProto, path: Path, folder: Path = Path(), weights: Mapping[str, Array] | None = None
) -> None:
    """Write `path`, and `<path>.data` for a large model. `folder` holds its present external weights.

    `weights` has the raw data of tensors that hold none yet. The bytes depend on the weights alone, not on
    where they were kept. `model` then refers to the new files.
    """

    def data(tensor: pb.TensorProto) -> bytes | memoryview:
        if weights and tensor.name in weights:
            return np.ascontiguousarray(weights[tensor.name]).reshape(-1).view(np.uint8).data
        return raw_bytes(tensor, folder)

    tensors = [(tensor, len(data(tensor))) for tensor in all_tensors(model.graph)]
    large = sum(size for _, size in tensors) > MAX_INLINE_BYTES
    data_path = path.with_name(f"{path.name}.data")
    for tensor, size in tensors:
        if large and size >= MIN_EXTERNAL_BYTES:
            append_external(tensor, data(tensor), data_path, data_path.name)
        else:
            if size and not tensor.HasField("raw_data"):
                tensor.raw_data = bytes(data(tensor))
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    path.write_bytes(model.SerializeToString(deterministic=True))


def append_external(tensor: pb.TensorProto, data: bytes | memoryview, path: Path, location: str) -> None:
    """Add `data` to the file at `path`, which `tensor` then refers to as `location`."""
    with path.open("ab") as stream:
        stream.write(bytes(-stream.tell() % _ALIGNMENT))
        place = {"location": location, "offset": stream.tell(), "length": len(data)}
        stream.write(data)
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = _T.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))
