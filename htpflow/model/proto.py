"""Reads ONNX files, and the parts of their messages that ONNX's own helpers leave awkward."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx as pb
from google.protobuf.message import DecodeError
from onnx.helper import get_attribute_value

from htpflow.errors import InputError

__all__ = ["all_tensors", "attributes", "external_location", "pb", "read_model"]

_LFS_POINTER = b"version https://git-lfs"


def read_model(path: Path, label: str | None = None, *, mapped: bool = False) -> pb.ModelProto:
    """The model without its external weights. `label` is the user's name for the file.

    `mapped` saves a copy of the file, and is for workers: a process dies if a file is cut short while mapped.
    """
    label = label or path.name
    if not path.stat().st_size:
        raise InputError(f"{label} is empty. Export or download the model again.")
    data = np.memmap(str(path), mode="r").data if mapped else path.read_bytes()
    if data[: len(_LFS_POINTER)] == _LFS_POINTER:
        raise InputError(f"{label} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    try:
        model = pb.ModelProto.FromString(data)  # type: ignore[arg-type]
    except DecodeError:
        model = pb.ModelProto()
    if not (model.ir_version and model.graph.output and model.opset_import):
        # Every ONNX writer starts with field 1, the IR version.
        if data[:1] == b"\x08":
            raise InputError(f"{label} is a truncated or damaged ONNX model. Export or download it again.")
        raise InputError(f"{label} is not an ONNX model. Export the model to ONNX, and name that file.")
    return model


def all_tensors(graph: pb.GraphProto) -> Iterator[pb.TensorProto]:
    """Initializers and tensor attributes, in subgraphs too."""
    yield from graph.initializer
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from all_tensors(attribute.g)


def external_location(tensor: pb.TensorProto) -> str | None:
    """The file that holds the tensor's bytes, relative to the model."""
    if tensor.data_location != pb.TensorProto.EXTERNAL:
        return None
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), None)


def attributes(node: pb.NodeProto) -> dict[str, Any]:
    """A node's attributes by name, with strings decoded."""
    return {each.name: each.s.decode() if each.s else get_attribute_value(each) for each in node.attribute}
