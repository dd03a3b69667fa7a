"""Compares a QOperator model with its QDQ form.

An integer kernel and its float form sometimes round a value to neighbouring steps. In a deep network one such
step changes many later ones, so the outputs of two correct models can be far apart. Each operator is
therefore compared alone, on the source's own integers.
"""

from collections.abc import Iterator, Mapping
from copy import deepcopy

import numpy as np
from onnx.helper import make_node, make_tensor, make_tensor_value_info

from htpflow.model.proto import pb
from htpflow.model.runtime import open_session
from htpflow.model.sqnr import agreement_db
from htpflow.model.tensors import CODES, Array
from htpflow.model.topology import fresh_name, replace_all, tensor_names

_PRODUCTS = ("QGemm", "QLinearConv", "QLinearMatMul")
# The positions of the input's zero point, and of the weight and its zero point.
_INPUT_ZERO, _WEIGHT_PARTS = 2, (3, 5)


def integer_results(source: pb.ModelProto, prepared: pb.ModelProto) -> list[str]:
    """The results of the source's integer operators that are inner tensors of the prepared model too."""
    inner = {name for node in prepared.graph.node for name in node.output}
    inner -= {value.name for value in prepared.graph.output}
    nodes = (node for node in source.graph.node if node.op_type.startswith(("QLinear", "QGemm")))
    return [node.output[0] for node in nodes if node.output[0] in inner]


def compare_stepwise(
    source: pb.ModelProto, prepared: pb.ModelProto, sample: Mapping[str, Array], cuts: list[str]
) -> dict[str, float]:
    """The SQNR of each output, and of each of `cuts` that is off by more than one step.

    The nodes that read a cut get the source's values of it.
    """
    outputs = [value.name for value in prepared.graph.output]
    results = open_session(source, extra_outputs=cuts).run([*outputs, *cuts], sample)
    expected = dict(zip([*outputs, *cuts], results, strict=True))
    model, names = deepcopy(prepared), set(tensor_names(prepared.graph))
    fed = {name: fresh_name(f"{name}/source", names) for name in cuts}
    for node in model.graph.node:
        node.input[:] = [fed.get(name, name) for name in node.input]
    model.graph.input.extend(
        make_tensor_value_info(fed[name], CODES[expected[name].dtype], expected[name].shape) for name in cuts
    )
    feeds = {**sample, **{fed[name]: expected[name] for name in cuts}}
    results = open_session(model, extra_outputs=cuts).run(list(expected), feeds)
    figures = {}
    for (name, want), got in zip(expected.items(), results, strict=True):
        if name in outputs:
            figures[name] = agreement_db(want, got)
        elif np.abs(want.astype(np.float32) - got).max(initial=0) > 1:
            centre = want.mean(dtype=np.float32)  # A zero point is no signal.
            figures[name] = agreement_db(want - centre, got - centre)
    return figures


def make_weights_unsigned(model: pb.ModelProto) -> None:
    """Shift int8 weights that meet uint8 inputs by 128. On x86 without VNNI, such products saturate."""
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    mixed = [pb.TensorProto.UINT8, pb.TensorProto.INT8]
    names = set(tensor_names(model.graph))

    def nodes() -> Iterator[pb.NodeProto]:
        for node in model.graph.node:
            zero_points = node.input[_INPUT_ZERO : _WEIGHT_PARTS[1] + 1 : 3]
            if node.op_type in _PRODUCTS and [types.get(name) for name in zero_points] == mixed:
                for position in _WEIGHT_PARTS:
                    wide, half, total, result = (fresh_name("unsigned", names) for _ in range(4))
                    yield make_node("Cast", [node.input[position]], [wide], to=pb.TensorProto.INT32)
                    yield make_node(
                        "Constant", [], [half], value=make_tensor(half, pb.TensorProto.INT32, [], [128])
                    )
                    yield make_node("Add", [wide, half], [total])
                    yield make_node("Cast", [total], [result], to=pb.TensorProto.UINT8)
                    node.input[position] = result
            yield node

    if any(node.op_type in _PRODUCTS for node in model.graph.node):
        replace_all(model.graph.node, nodes())
