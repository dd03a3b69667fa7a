"""Arrays in the source model's form, to and from the form of a compiled input or output."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from htpflow.model.tensors import Array
from htpflow.quantization.encoding import Encoding, affine

IoEntry = Mapping[str, Any]


def to_native(values: Array, entry: IoEntry) -> Array:
    """Quantize and lay out an array as `entry` of io.json says. Integers are taken as already quantized."""
    if entry["layout"] == "channel_last":
        values = np.moveaxis(values, 1, -1)
    if entry["scale"] is not None and values.dtype.kind == "f":
        values = _encoding(entry).quantize(values)
    elif entry["scale"] is not None:
        values = values.astype(np.int64) - np.iinfo(values.dtype).min
    return np.ascontiguousarray(values, entry["dtype"]).reshape(entry["shape"])


def from_native(native: Array, entry: IoEntry) -> Array:
    """Dequantized, and in the ONNX layout. `native` may be flat, as it is in a raw file."""
    values = native.reshape(entry["shape"])
    if entry["scale"] is not None:
        values = _encoding(entry).dequantize(values)
    return np.moveaxis(values, -1, 1) if entry["layout"] == "channel_last" else values


def _encoding(entry: IoEntry) -> Encoding:
    return affine(np.dtype(entry["dtype"]).itemsize * 8, entry["scale"], entry["offset"])
