"""ONNX's protobuf messages, without `import onnx`.

That import is slow, and onnx_ir adds sympy. The stages that run after a changed override need only the
messages, so their module is loaded alone. It is registered under its own name, and a later `import onnx`
shares it.
"""

import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from google.protobuf.message import DecodeError

from htpflow.errors import InputError


def _messages() -> ModuleType:
    name = "onnx.onnx_ml_pb2"
    if name not in sys.modules:
        package = importlib.util.find_spec("onnx")
        assert package and package.origin
        spec = importlib.util.spec_from_file_location(name, Path(package.origin).with_name("onnx_ml_pb2.py"))
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[name] = module
    return sys.modules[name]


if TYPE_CHECKING:
    from onnx import onnx_ml_pb2 as pb
else:
    pb = _messages()

__all__ = ["all_tensors", "external_location", "pb", "read_model"]

_LFS_POINTER = b"version https://git-lfs"


def read_model(path: Path, label: str | None = None) -> pb.ModelProto:
    """The model without its external weights. `label` is the user's name for the file."""
    label = label or path.name
    data = path.read_bytes()
    if not data:
        raise InputError(f"{label} is empty. Export or download the model again.")
    if data.startswith(_LFS_POINTER):
        raise InputError(f"{label} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    try:
        model = pb.ModelProto.FromString(data)
    except DecodeError:
        model = pb.ModelProto()
    if not (model.ir_version and model.graph.output and model.opset_import):
        # Every ONNX writer starts with field 1, the IR version.
        if data[0] == 0x08:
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
