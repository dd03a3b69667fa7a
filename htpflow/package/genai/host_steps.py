"""Two small CPU models that join GenAI's buffers to the compiled graphs, before and after their parts."""

import numpy as np
from onnx import helper, numpy_helper

from htpflow.model.proto import pb
from htpflow.package.genai.decoder import KINDS, Decoder
from htpflow.package.wrappers import value
from htpflow.toolchains.evidence import Tensor

CACHE = "genai_cache.%d.{kind}"
FLOAT_LOGITS = "genai_logits"
_SLOT_AXIS = 2


def host_steps(decoder: Decoder) -> tuple[pb.GraphProto, pb.GraphProto]:
    return _slide(decoder), _float_logits(decoder.tensor("logits"))


def _slide(decoder: Decoder) -> pb.GraphProto:
    """The model that makes each past from the last present, by dropping a slot for each new token."""
    tokens = decoder.tensor("input_ids")
    buffers = [CACHE.format(kind=kind) % layer for layer in decoder.layers for kind in KINDS]
    nodes = [helper.make_node("Shape", [tokens["name"]], ["new_tokens"], start=1)]
    inputs, outputs = [value(tokens["name"], tokens["dtype"], [1, "tokens"])], []
    for buffer, past in zip(buffers, decoder.caches("past"), strict=True):
        batch, heads, _, size = past["shape"]
        nodes.append(helper.make_node("Slice", [buffer, "new_tokens", "slots", "slot_axis"], [past["name"]]))
        inputs.append(value(buffer, past["dtype"], [batch, heads, decoder.slots, size]))
        outputs.append(value(past["name"], past["dtype"], [batch, heads, "past", size]))
    constants = [_constant("slots", [decoder.slots], "int64"), _constant("slot_axis", [_SLOT_AXIS], "int64")]
    return helper.make_graph(nodes, "genai_slide", inputs, outputs, constants)


def _float_logits(logits: Tensor) -> pb.GraphProto:
    """The model that dequantizes the logits, since GenAI samples only from floats."""
    name, shape = logits["name"], (1, "tokens", logits["shape"][-1])
    if logits["scale"] is None or logits["offset"] is None:
        node, constants = helper.make_node("Cast", [name], [FLOAT_LOGITS], to=pb.TensorProto.FLOAT), []
    else:
        node = helper.make_node("DequantizeLinear", [name, "scale", "zero_point"], [FLOAT_LOGITS])
        constants = [
            _constant("scale", logits["scale"], "float32"),
            _constant("zero_point", -logits["offset"], logits["dtype"]),
        ]
    inputs, outputs = [value(name, logits["dtype"], shape)], [value(FLOAT_LOGITS, "float32", shape)]
    return helper.make_graph([node], FLOAT_LOGITS, inputs, outputs, constants)


def _constant(name: str, value: object, dtype: str) -> pb.TensorProto:
    return numpy_helper.from_array(np.array(value, dtype), name)
