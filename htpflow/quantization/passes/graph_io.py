"""Changes to the float graph that come just before it is written in QDQ form."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from htpflow.model.proto import pb
from htpflow.quantization.encoding import Encoding, Span
from htpflow.quantization.graph import Network, TensorType, add_constant, renamed, rewired
from htpflow.quantization.op_rules import width
from htpflow.quantization.ops import CLAMPS, MOVERS, make_node


def without_idle_clamps(network: Network, encodings: Mapping[str, Encoding]) -> Network:
    """Drop each Relu or Clip whose work the quantization of its result does anyway, as QDQ exporters do."""
    names: dict[str, str] = {}
    kept = []
    for node in reversed(network.nodes):
        if node.op_type in CLAMPS and _is_idle(network, encodings, node):
            names[node.input[0]] = names.get(node.output[0], node.output[0])
        else:
            kept.append(renamed(node, names) if not names.keys().isdisjoint(node.output) else node)
    return replace(network, nodes=kept[::-1])


def _is_idle(network: Network, encodings: Mapping[str, Encoding], node: pb.NodeProto) -> bool:
    source, encoding = node.input[0], encodings.get(node.output[0])
    if not encoding or encoding.is_float or encodings.get(source) != encoding:
        return False
    if (
        source not in network.producers
        or not network.only_reader(source)
        or not (bounds := _bounds(network, node))
    ):
        return False
    return np.array_equal(encoding.quantize(np.array(bounds)), [0, encoding.steps])


def _bounds(network: Network, node: pb.NodeProto) -> Span | None:
    bounds = [0.0 if node.op_type == "Relu" else -np.inf, np.inf]
    for end, name in enumerate(node.input[1:]):
        if name in network.constants:
            bounds[end] = float(network.value(name).item())
        elif name:
            return None
    return bounds[0], bounds[1]


def with_folded_clamps(
    network: Network, original: Mapping[str, Encoding], encodings: dict[str, Encoding], added: dict[str, str]
) -> Network:
    """A QDQ model's range from zero may stand for a Relu or Clip. Put that back if the range changed."""
    nodes, types, constants = [], dict(network.types), dict(network.constants)
    for node in network.nodes:
        name = node.output[0]
        before, after = original.get(name), encodings.get(name)
        if (
            node.op_type in MOVERS | CLAMPS
            or not (before and after)
            or before.offset
            or _within(after, before)
        ):
            nodes.append(node)
            continue
        inner, bounds = f"{name}/unclamped", [f"{name}/min", f"{name}/max"]
        for bound, value in zip(bounds, before.span, strict=True):
            add_constant(constants, types, bound, np.array(value, np.float32))
        types[inner], encodings[inner], added[f"{name}/clamp"] = types[name], after, node.name
        nodes.append(rewired(node, node.input, [inner, *node.output[1:]]))
        nodes.append(make_node("Clip", f"{name}/clamp", [inner, *bounds], name))
    return replace(network, nodes=nodes, types=types, constants=constants)


def _within(inner: Encoding, outer: Encoding) -> bool:
    return not inner.is_float and not inner.offset and inner.span[1] <= outer.span[1] + float(outer.scale) / 2


def widened_between_products(network: Network, encodings: Mapping[str, Encoding]) -> dict[str, Encoding]:
    """16 bits for each 8-bit tensor that only passes from one 16-bit Mul to another.

    In a gated MLP, the compiler lowers the trip through 8 bits to kernels that get all rows but one wrong.
    """
    return {
        name: encodings[name].widened(16)
        for name, writer in network.producers.items()
        if name in encodings
        and (reader := network.only_reader(name))
        and all(node.op_type == "Mul" and width(node, encodings) == 16 for node in (writer, reader))
    }


def with_channels_last(
    network: Network, encodings: dict[str, Encoding], added: dict[str, str]
) -> tuple[Network, set[str]]:
    """Give the graph NHWC edges. The Transposes that this adds cancel those that the compiler would add.

    Returns the new network, and the inputs and outputs that were turned: the float ones of rank 4.
    """
    edges = (*network.inputs, *network.outputs)
    inner = {
        name: f"{name}/nchw"
        for name in edges
        if network.is_float(name) and len(network.types[name].shape) == 4
    }
    types, first, last = dict(network.types), [], []
    for name, inside in inner.items():
        code, (batch, channels, height, width) = types[inside] = types[name]
        types[name] = TensorType(code, (batch, height, width, channels))
        if name in encodings:
            encodings[inside] = encodings[name]
        if name in network.producers:
            last.append(make_node("Transpose", f"{name}/transpose", [inside], name, perm=[0, 2, 3, 1]))
            added[f"{name}/transpose"] = network.producers[name].name
        elif name in network.uses:
            first.append(make_node("Transpose", f"{name}/transpose", [name], inside, perm=[0, 3, 1, 2]))
            added[f"{name}/transpose"] = network.uses[name][0].node.name
    nodes = [*first, *(renamed(node, inner) for node in network.nodes), *last]
    return replace(network, nodes=nodes, types=types), set(inner)


def with_float_edges(network: Network, encodings: dict[str, Encoding], added: dict[str, str]) -> Network:
    """Give each quantized input and output a float twin, which takes its name."""
    edges = (*network.inputs, *network.outputs)
    inner = {name: f"{name}/native" for name in edges if name in encodings and not encodings[name].is_float}
    first, last = [], []
    for name, inside in inner.items():
        encodings[inside] = encodings.pop(name)
        if name in network.producers:
            last.append(make_node("Identity", f"{name}/edge", [inside], name))
            added[f"{name}/edge"] = added.get(served := network.producers[name].name, served)
        elif name in network.uses:
            first.append(make_node("Identity", f"{name}/edge", [name], inside))
            added[f"{name}/edge"] = added.get(served := network.uses[name][0].node.name, served)
    types = {**network.types, **{inside: network.types[name] for name, inside in inner.items()}}
    return replace(
        network, nodes=[*first, *(renamed(node, inner) for node in network.nodes), *last], types=types
    )
