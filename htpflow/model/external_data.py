"""Keeps weights out of memory while the model is worked on, so that serializing it costs next to nothing."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from htpflow.model.tensors import DTYPES, MIN_EXTERNAL_BYTES, Array, append_external, raw_bytes, to_array


@dataclass(frozen=True)
class Spill:
    """A scratch file for weights.

    Like every location in the model, its path is relative to the working directory.
    """

    path: Path

    def place(self, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """Move a large tensor's bytes out to the file, and a small one's in, for shape inference to read."""
        if tensor.dtype == ir.DataType.STRING:
            return tensor
        if tensor.nbytes < MIN_EXTERNAL_BYTES:
            # A copy, since a view would keep the parsed file in memory, or open.
            return ir.Tensor(tensor.numpy().copy(), tensor.dtype, name=tensor.name)
        if isinstance(tensor, ir.ExternalTensor):
            return tensor
        proto = onnx.TensorProto(name=tensor.name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        append_external(proto, tensor.tobytes(), self.path, self.path.as_posix())
        return ir.serde.deserialize_tensor(proto)


def array_of(tensor: ir.TensorProtocol) -> Array:
    """A read-only array. `tensor.numpy()` would keep each weight mapped, and its file open, to the end."""
    if isinstance(tensor, ir.Tensor) and tensor.dtype in DTYPES:
        return np.broadcast_to(tensor.numpy(), tensor.shape.numpy())
    return to_array(ir.serde.serialize_tensor(tensor))


def is_complete(tensor: ir.TensorProtocol) -> bool:
    """Whether the tensor has as many values as its shape says."""
    if isinstance(tensor, ir.ExternalTensor):
        return len(raw_bytes(ir.serde.serialize_tensor(tensor))) == tensor.nbytes
    return tensor.dtype == ir.DataType.STRING or len(tensor.tobytes()) == tensor.nbytes
