"""What a model takes, for a starter spec."""

from dataclasses import dataclass
from pathlib import Path

from htpflow.graph.proto import pb, read_model
from htpflow.graph.topology import fed_inputs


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
