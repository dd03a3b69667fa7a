"""Small models whose outputs' types are left to ONNX Runtime, for the tests of decompositions."""

import numpy as np
import onnx

from htpflow.model.runtime import open_session, seeded_inputs
from tests.support.onnx_text import model_of, prepared


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def source_of(inputs, body, outputs="y", opset=21, **constants):
    model = model_of(f"({inputs}) => ({outputs}) {{ {body} }}", opset, **constants)
    for output in model.graph.output:
        output.ClearField("type")
    results = open_session(model).run(None, seeded_inputs(model))
    for output, result in zip(model.graph.output, results, strict=True):
        code = onnx.helper.np_dtype_to_tensor_dtype(result.dtype)
        output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, code, result.shape))
    return model


def decomposed(rule, inputs, body, outputs="y", opset=21, feeds=None, **constants):
    """Asserts that the pass fired, and that the outputs kept their names and values."""
    result = prepared(source_of(inputs, body, outputs, opset, **constants))
    result.assert_fired(rule, result.evidence["rewrites"].get(rule, 1), **(feeds or {}))
    assert [each.name for each in result.model.graph.output] == outputs.split(",")
    return result


def left_alone(rule, inputs, body, outputs="y", opset=21, **constants):
    return prepared(source_of(inputs, body, outputs, opset, **constants)).assert_abstained(rule)
