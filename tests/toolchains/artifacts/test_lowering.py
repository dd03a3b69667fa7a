"""Lowered graphs that the compiler cannot be made to produce on demand."""

import pytest

from htpflow.errors import ToolError
from htpflow.toolchains.artifacts.lowering import LoweredGraph, LoweredOp, summarise
from htpflow.toolchains.artifacts.schematic import read_schematic


def lowering(*ops):
    return summarise(LoweredGraph(dict(enumerate(LoweredOp(*op) for op in ops)), {}))


@pytest.mark.parametrize(("dtype", "bad"), [("Int32", {}), ("Float32", {"conv": "Float32"})])
def test_a_constant_bias_must_be_int32(dtype, bad):
    facts = lowering(
        ("q::*InputSlice", "", (), "QUInt8"),
        ("$Const", "conv", (), "QInt8"),
        ("$Const", "conv", (), dtype),
        ("q::ConvLayer.opt.bias_to_vtcm", "conv", (2,), dtype),
        ("q::ConvLayer_s1.opt", "conv", (0, 1, 3), "QUInt8"),
    )
    assert facts["bad_biases"] == bad


def test_a_round_trip_through_float_with_no_float_kernel_is_still_a_conversion():
    facts = lowering(
        ("q::Sigmoid", "first", (), "QUInt8"),
        ("q::Dequantize", "reshape", (0,), "Float16"),
        ("q::Reshape", "reshape", (1,), "Float16"),
        ("q::Quantize", "reshape", (2,), "QUInt8"),
    )
    assert facts["float_kernels"] == {}
    assert facts["conversions"] == {"reshape": {"q::Dequantize": 1, "q::Quantize": 1}}


def test_a_schematic_in_an_unknown_form_never_passes_as_a_clean_graph():
    with pytest.raises(ToolError, match="lists no ops"):
        read_schematic("\ngraph_after_optimization = {\n}\n", str)
