"""Keeps weights out of the model while it is worked on, so that copying or checking it costs nothing."""

import math
from dataclasses import dataclass
from pathlib import Path

from htpflow.model.proto import external_location, pb
from htpflow.model.tensors import DTYPES, MIN_EXTERNAL_BYTES, append_external, raw_bytes, to_array


@dataclass(frozen=True)
class Spill:
    """A scratch file. Like every location in the model, its path is relative to the working directory."""

    path: Path

    def place(self, tensor: pb.TensorProto) -> pb.TensorProto:
        """Move a large tensor's bytes out to the file, and a small one's in, for shape inference to read."""
        if not (external_location(tensor) or tensor.HasField("raw_data")):
            _make_raw(tensor)
        data = raw_bytes(tensor)
        if len(data) >= MIN_EXTERNAL_BYTES and not external_location(tensor):
            append_external(tensor, data, self.path, self.path.as_posix())
        elif len(data) < MIN_EXTERNAL_BYTES and external_location(tensor):
            tensor.raw_data = bytes(data)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
        return tensor


def is_whole(tensor: pb.TensorProto) -> bool:
    """Whether it has as many values as its shape says."""
    if tensor.data_type not in DTYPES:
        return True
    if external_location(tensor) or tensor.HasField("raw_data"):
        return len(raw_bytes(tensor)) == math.prod(tensor.dims) * DTYPES[tensor.data_type].itemsize
    return sum(len(getattr(tensor, field)) for field in _TYPED_FIELDS) == math.prod(tensor.dims)


_TYPED_FIELDS = ("float_data", "double_data", "int32_data", "int64_data", "uint64_data")


def _make_raw(tensor: pb.TensorProto) -> None:
    if tensor.data_type in DTYPES:
        tensor.raw_data = to_array(tensor).tobytes()
        for field in _TYPED_FIELDS:
            tensor.ClearField(field)
