"""What a model file refers to and is made of, for planning and for saying what changed."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from htpflow.engine.digests import digest_bytes
from htpflow.model.proto import all_tensors, external_location, pb, read_model
from htpflow.model.topology import PLACEHOLDERS, fed_inputs

_FLOATS = ("float", "float16", "bfloat16", "double")


class Outline(TypedDict):
    """Digests of everything but the weights, and of each weight that the file itself holds."""

    structure: str
    weights: dict[str, str]
    # By file, the offset and length of each weight that it holds. A length of None reaches the file's end.
    external: dict[str, dict[str, tuple[int, int | None]]]


def outline(path: Path, label: str) -> Outline:
    model = read_model(path, label)
    external: dict[str, dict[str, tuple[int, int | None]]] = {}
    for tensor in all_tensors(model.graph):
        if location := external_location(tensor):
            place = {entry.key: entry.value for entry in tensor.external_data}
            length = int(place["length"]) if "length" in place else None
            external.setdefault(location, {})[tensor.name] = (int(place.get("offset", 0)), length)
    inline = (tensor for tensor in model.graph.initializer if tensor.data_location != pb.TensorProto.EXTERNAL)
    weights = {tensor.name: digest_bytes(tensor.raw_data or tensor.SerializeToString()) for tensor in inline}
    model.graph.ClearField("initializer")
    structure = digest_bytes(model.SerializeToString(deterministic=True))
    return Outline(structure=structure, weights=weights, external=external)


class OpenInput(TypedDict):
    """A model input. Each dynamic dimension is its key in `model.dims`: its symbol, or "input[axis]"."""

    name: str
    dtype: str
    dims: list[int | str]


@dataclass(frozen=True)
class Signature:
    """What `init` needs to know of a model.

    `quantized` if the model has encodings of its own for activations, in QDQ or QOperator form.
    """

    inputs: list[OpenInput]
    quantized: bool


def read_signature(path: Path, label: str) -> Signature:
    graph = read_model(path, label).graph
    quantized = any(node.op_type.startswith(("QuantizeLinear", "QLinear", "QGemm")) for node in graph.node)
    return Signature(list(map(_open_input, fed_inputs(graph))), quantized)


def _open_input(value: pb.ValueInfoProto) -> OpenInput:
    """Describe an input. Every float type is given as float32, which the model stage converts it to."""
    tensor = value.type.tensor_type
    dtype = pb.TensorProto.DataType.Name(tensor.elem_type).lower()
    dims: list[int | str] = []
    for axis, dim in enumerate(tensor.shape.dim):
        symbol = "" if dim.dim_param in PLACEHOLDERS else dim.dim_param
        is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
        dims.append(dim.dim_value if is_fixed else symbol or f"{value.name}[{axis}]")
    return OpenInput(name=value.name, dtype="float32" if dtype in _FLOATS else dtype, dims=dims)
