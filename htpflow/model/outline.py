"""What a model file refers to and is made of, for planning and for saying what changed."""

from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from htpflow.engine.digests import digest_bytes
from htpflow.model.proto import all_tensors, external_location, pb, read_model
from htpflow.model.topology import fed_inputs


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


@dataclass(frozen=True)
class Signature:
    """`free_dims` are the keys for `model.dims`: a symbol, or "input[axis]" for a dimension without one."""

    inputs: dict[str, str]
    free_dims: list[str]
    quantized: bool


def read_signature(path: Path, label: str) -> Signature:
    graph = read_model(path, label).graph
    inputs, free = {}, []
    for value in fed_inputs(graph):
        tensor = value.type.tensor_type
        dims = [
            dim.dim_value if dim.dim_value > 0 else dim.dim_param or f"{value.name}[{axis}]"
            for axis, dim in enumerate(tensor.shape.dim)
        ]
        inputs[value.name] = f"{pb.TensorProto.DataType.Name(tensor.elem_type).lower()} {dims}"
        free += [dim for dim in dims if isinstance(dim, str)]
    quantized = any(node.op_type == "QuantizeLinear" for node in graph.node)
    return Signature(inputs, list(dict.fromkeys(free)), quantized)
