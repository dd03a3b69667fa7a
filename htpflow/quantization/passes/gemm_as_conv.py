"""A Gemm with block weights crashes the provider. As a 1x1 Conv it compiles, and keeps its int32 bias."""

from dataclasses import replace
from functools import partial

import numpy as np

from htpflow.model.proto import pb
from htpflow.quantization.encoding import Encoding
from htpflow.quantization.graph import Network, TensorType, add_constant
from htpflow.quantization.ops import attribute, make_node


def with_block_gemms_as_convs(
    network: Network, encodings: dict[str, Encoding], added: dict[str, str]
) -> Network:
    """The Conv keeps the Gemm's name. The compiler cancels the Transposes around it against its own."""
    nodes, types, constants = [], dict(network.types), dict(network.constants)
    constant = partial(add_constant, constants, types)

    def activation(name: str, like: str, *shape: int) -> str:
        types[name], encodings[name] = TensorType(pb.TensorProto.FLOAT, shape), encodings[like]
        return name

    for node in network.nodes:
        if not _is_plain_block_gemm(network, encodings, node):
            nodes.append(node)
            continue
        (x, weight, *bias), y, stem = filter(None, node.input), node.output[0], node.name
        (rows, depth), columns = types[x].shape, types[y].shape[1]
        matrix = np.moveaxis(network.value(weight), encodings[weight].axis or 0, 0)
        operands = [constant(f"{weight}/1x1", np.ascontiguousarray(matrix)[..., None, None])]
        encodings[operands[0]] = replace(encodings[weight], axis=0)
        for name in bias:
            values = network.value(name).reshape(-1)
            operands.append(constant(f"{stem}/bias", np.broadcast_to(values, columns)))
        x_last = activation(f"{stem}/x_nhwc", x, 1, 1, rows, depth)
        x_first = activation(f"{stem}/x_nchw", x, 1, depth, 1, rows)
        y_first = activation(f"{stem}/y_nchw", y, 1, columns, 1, rows)
        y_last = activation(f"{stem}/y_nhwc", y, 1, 1, rows, columns)
        shapes = [constant(f"{name}/shape", np.array(types[name].shape)) for name in (x_last, y)]
        written = [
            make_node("Reshape", x_last, [x, shapes[0]], x_last),
            make_node("Transpose", x_first, [x_last], x_first, perm=[0, 3, 1, 2]),
            make_node("Conv", stem, [x_first, *operands], y_first),
            make_node("Transpose", y_last, [y_first], y_last, perm=[0, 2, 3, 1]),
            make_node("Reshape", f"{stem}/y", [y_last, shapes[1]], y),
        ]
        added |= {each.name: stem for each in written if each.name != stem}
        nodes += written
    return replace(network, nodes=nodes, types=types, constants=constants)


def _is_plain_block_gemm(network: Network, encodings: dict[str, Encoding], node: pb.NodeProto) -> bool:
    if node.op_type != "Gemm" or node.input[1] not in encodings or not encodings[node.input[1]].block_size:
        return False
    is_scaled = any(each.name in ("alpha", "beta") and each.f != 1 for each in node.attribute)
    biases = [name for name in node.input[2:] if name]
    per_column = all(
        name in network.constants and network.types[name].shape[:-1] in ((), (1,)) for name in biases
    )
    return per_column and not is_scaled and not attribute(node, "transA", 0)
