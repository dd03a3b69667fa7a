"""Elementwise functions, reductions and normalizations."""

import math

import numpy as np
import pytest

from tests.support.decomposing import decomposed, floats, ints, left_alone

X = "float[2,6,3,4] x"


@pytest.mark.parametrize(
    "body",
    [
        *(f"y = {op}(x)" for op in ("Asinh", "Cosh", "Mish", "Selu", "Sinh", "Sum", "Max")),
        *(f"t = Tanh(x) y = {op}(t)" for op in ("Acos", "Asin", "Tan")),
        "t = Sigmoid(x) y = Atanh(t)",
        "t = Exp(x) u = Add(t, two) y = Acosh(u)",
        *(f"t = Sin(x) y = {op}(x, t, two)" for op in ("Mean", "Min", "Sum")),
        "y = Mod<fmod=1>(x, third)",
        "y = Pow(two, x)",
        "y = Pow(x, three)",
        "t = Sin(x) y = PRelu(x, t)",
        "t = ReduceMean<keepdims=0>(x) y = Clip(x, t, two)",
        "t = Mul(x, two) y = Cast<to=7>(t)",
    ],
)
def test_elementwise_functions(body):
    decomposed("elementwise", X, body, two=2.0, third=0.33, three=np.int64(3))


def test_erf_is_within_half_a_16_bit_step_everywhere():
    x = np.linspace(-8, 8, 4001, dtype=np.float32)
    [y] = decomposed("elementwise", "float[4001] x", "y = Erf(x)").run(x=x)
    assert np.abs(y - np.vectorize(math.erf)(x)).max() < 2.0**-16


@pytest.mark.parametrize("call", ["IsNaN", "IsInf", "IsInf<detect_negative=0>"])
def test_numbers_that_are_not_finite_are_found(call):
    x = floats(-np.inf, -3e38, 0, 3e38, np.inf, np.nan)
    decomposed("elementwise", "float[6] x", f"y = {call}(x)", feeds={"x": x})


@pytest.mark.parametrize("call", ["Mod(x, n)", "Mod<fmod=1>(x, n)", "Neg(x)", "Sign(x)", "Pow(x, three)"])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_integer_arithmetic_is_exact_for_both_signs(call, dtype):
    x, n = np.array([-17, -14, 0, 9, 17, 1001], dtype), np.array([[7], [-7]], dtype)
    decomposed("elementwise", f"{dtype}[6] x", f"y = {call}", feeds={"x": x}, n=n, three=np.int64(3))


def test_the_mod_of_indices_needs_one_division():
    result = decomposed(
        "elementwise", "float[1,99] x", "v, i = TopK(x, k) y = Mod(i, n)", k=ints(9), n=ints(7)
    )
    assert result.ops == ["TopK", "Div", "Mul", "Sub"]


@pytest.mark.parametrize("body", ["y = Max(x, two)", "y = Pow(x, two)", "y = Neg(x)", "y = Clip(x, two)"])
def test_elementwise_forms_that_have_a_kernel_are_left_alone(body):
    left_alone("elementwise", X, body, two=2.0)


@pytest.mark.parametrize(
    "call",
    [
        *(f"{op}{form}" for op in ("ReduceL2", "ReduceLogSumExp", "ReduceProd")
          for form in ("(x, apart)", "<keepdims=0>(x, last)")),
        "ReduceL2(x)",
        "ArgMin<axis=1, select_last_index=1>(x)",
        "Hardmax<axis=1>(x)",
        "CumSum<exclusive=1>(x, one)",
        "CumSum<reverse=1>(x, one)",
        "CumProd(x, one)",
        "CumProd<exclusive=1, reverse=1>(x, one)",
    ],
)  # fmt: skip
def test_reductions(call):
    decomposed("reductions", X, f"y = {call}", opset=26, apart=ints(0, 2), last=ints(-1), one=np.int64(1))


def test_the_last_of_equal_maxima_is_chosen():
    body = "y = ArgMax<select_last_index=1>(x)"
    decomposed("reductions", "float[4] x", body, feeds={"x": floats(2, 0, 2, 1)})


def test_a_norm_of_zeros_is_zero():
    decomposed("reductions", "float[4] x", "y = ReduceL2(x)", feeds={"x": floats(0, 0, 0, 0)})


@pytest.mark.parametrize(
    ("inputs", "call"),
    [
        ("float[2,3,3] x", "Det(x)"),
        ("bool[2,3] x", "ReduceMin(x, axes)"),
        ("int64[9] x", "CumSum<reverse=1>(x, zero)"),
    ],
)
def test_reductions_of_other_types_and_shapes(inputs, call):
    decomposed("reductions", inputs, f"y = {call}", axes=ints(1), zero=np.int64(0))


@pytest.mark.parametrize(
    ("inputs", "call"),
    [
        (X, "GroupNormalization<num_groups=2>(x, g, b)"),
        ("float[2,6,2,3,4] x", "InstanceNormalization(x, g, b)"),
        (f"{X}, float[6] s", "InstanceNormalization(x, s, b)"),
        (f"{X}, float[3,4] s, float[3,4] t", "LayerNormalization<axis=2>(x, s, t)"),
        (X, "LpNormalization<p=1, axis=1>(x)"),
        (X, "LRN<size=3, alpha=0.5, bias=2.0>(x)"),
        (X, "MeanVarianceNormalization<axes=[2,3]>(x)"),
    ],
)
def test_normalizations(inputs, call):
    decomposed("normalizations", inputs, f"y = {call}", g=(6,), b=(6,))
