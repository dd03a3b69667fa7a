"""Elementwise functions, written with those that have integer kernels.

Where a function has several exact forms, the one here keeps every intermediate tensor in a narrow range,
since a wide range costs resolution.
"""

import math
from functools import reduce
from typing import ClassVar

import numpy as np
import onnx_ir as ir

from htpflow.model.passes.decompositions.base import Decomposition, Emitter, dtype, is_float, is_static
from htpflow.model.passes.rule import attribute, constant, inputs, require, scalar, shape

# erf(x) is tanh(x * P(x^2)) to within 1.4e-5, with x clipped at the limit. P's coefficients, lowest first.
_ERF_POLYNOMIAL = (1.12828824, 0.10336956, -0.00109999, -0.00015486)
_ERF_LIMIT = 3.6
_MAX_INTEGER_POWER = 16
_WRONG_POWERS = range(3, _MAX_INTEGER_POWER + 1)


def _variadic(op: Emitter, node: ir.Node) -> ir.Value:
    """Chain the operands in pairs. Only Add, Max and Min of two operands have integer kernels."""
    operands = inputs(node, len(node.inputs))
    pairwise = node.op_type if node.op_type in ("Max", "Min") else "Add"
    require(pairwise == "Add" or len(operands) != 2)
    if len(operands) > 2 or (node.op_type, len(operands)) == ("Mean", 2):
        op.keep_at("fp16")
    result: ir.Value = reduce(lambda a, b: op.node(pairwise, a, b), operands)
    return op.scaled(result, 1 / len(operands)) if node.op_type == "Mean" else result


def _selu(op: Emitter, node: ir.Node) -> ir.Value:
    op.keep_at("fp16")
    alpha, gamma = attribute(node, "alpha", 1.6732632), attribute(node, "gamma", 1.050701)
    return op.Mul(op.Elu(node.inputs[0], alpha=alpha), gamma)


def _mish(op: Emitter, node: ir.Node) -> ir.Value:
    """tanh(softplus(x)) is 2 / (1 + sigmoid(-x)^2) - 1. HTP's Softplus is good to only 40 dB."""
    [x] = inputs(node, 1)
    rest = op.Sigmoid(op.Neg(x))
    return op.Mul(x, op.Sub(op.Div(2.0, op.Add(op.Mul(rest, rest), 1.0)), 1.0))


def _tan(op: Emitter, node: ir.Node) -> ir.Value:
    op.keep_at("fp16")
    return op.Div(op.Sin(node.inputs[0]), op.Cos(node.inputs[0]))


def _sinh_or_cosh(op: Emitter, node: ir.Node) -> ir.Value:
    [x] = inputs(node, 1)
    return op.Mul(op.node("Sub" if node.op_type == "Sinh" else "Add", op.Exp(x), op.Exp(op.Neg(x))), 0.5)


def _asin_or_acos(op: Emitter, node: ir.Node) -> ir.Value:
    """asin(x) = 2 atan(x / (1 + sqrt(1 - x^2))), whose quotient has no pole at the ends."""
    [x] = inputs(node, 1)
    cosine = op.Sqrt(op.Sub(1.0, op.Mul(x, x)))
    half = op.Atan(op.Div(x, op.Add(cosine, 1.0)))
    return op.Mul(half, 2.0) if node.op_type == "Asin" else op.Sub(math.pi / 2, op.Mul(half, 2.0))


def _asinh(op: Emitter, node: ir.Node) -> ir.Value:
    """sign(x) log(|x| + hypot(x, 1)). The hypotenuse squares only a ratio below 1."""
    [x] = inputs(node, 1)
    size = op.Abs(x)
    larger = op.Max(size, 1.0)
    ratio = op.Div(op.Min(size, 1.0), larger)
    hypotenuse = op.Mul(larger, op.Sqrt(op.Add(op.Mul(ratio, ratio), 1.0)))
    return op.Mul(op.Log(op.Add(size, hypotenuse)), op.Sign(x))


def _acosh(op: Emitter, node: ir.Node) -> ir.Value:
    [x] = inputs(node, 1)
    return op.Log(op.Add(x, op.Mul(op.Sqrt(op.Sub(x, 1.0)), op.Sqrt(op.Add(x, 1.0)))))


def _atanh(op: Emitter, node: ir.Node) -> ir.Value:
    [x] = inputs(node, 1)
    return op.Mul(op.Sub(op.Log(op.Add(x, 1.0)), op.Log(op.Sub(1.0, x))), 0.5)


def _erf(op: Emitter, node: ir.Node) -> ir.Value:
    """A fit whose error is below half a 16-bit step. 2 Gelu(x) / x - 1 is exact, but is all noise near 0."""
    x = op.Clip(node.inputs[0], -_ERF_LIMIT, _ERF_LIMIT)
    square = op.Mul(x, x)
    *lower, highest = _ERF_POLYNOMIAL
    factor: ir.Value | float = highest
    for coefficient in reversed(lower):
        factor = op.Add(op.Mul(square, factor), coefficient)
    return op.Tanh(op.Mul(x, factor))


def _is_nan(op: Emitter, node: ir.Node) -> ir.Value:
    op.keep_at("fp16")
    return op.Not(op.Equal(node.inputs[0], node.inputs[0]))


def _is_inf(op: Emitter, node: ir.Node) -> ir.Value:
    """Test whether x - x is NaN, since no encoding can hold an infinite constant to compare with."""
    [x] = inputs(node, 1)
    difference = op.Sub(x, x)
    tests = [
        op.node(comparison, x, 0.0)
        for comparison, sign in (("Greater", "detect_positive"), ("Less", "detect_negative"))
        if attribute(node, sign, 1)
    ]
    signed = reduce(op.Or, tests) if tests else op.Less(x, x)
    return op.And(op.Not(op.Equal(difference, difference)), signed)


def _pow(op: Emitter, node: ir.Node) -> ir.Value:
    base, exponent = inputs(node, 2)
    if not is_float(base):
        power = scalar(exponent)
        require(power in range(1, _MAX_INTEGER_POWER + 1) and not exponent.shape)
        result: ir.Value = reduce(op.Mul, [base] * int(power))
        return result
    if exponent.const_value is not None and not exponent.shape and scalar(exponent) in _WRONG_POWERS:
        op.keep_at("fp16", "8-bit")  # The 16-bit kernel is far off for some values.
        product: ir.Value = reduce(op.Mul, [base] * int(scalar(exponent)))
        return product
    if not is_float(exponent):
        return op.again(node, base, op.cast(exponent, base.dtype))
    # The integer kernel is wrong for one base and many exponents.
    require(base.const_value is not None and (constant(base) > 0).all())
    op.keep_at("fp16")
    return op.Exp(op.Mul(exponent, np.log(constant(base))))


def _mod(op: Emitter, node: ir.Node) -> ir.Value:
    """HTP's own Mod divides in floating point. Its integer Div is exact, and truncates as ONNX's does."""
    x, y = inputs(node, 2)
    if dtype(x).itemsize < 4:  # HTP's integer arithmetic is in int32.
        return op.cast(op.again(node, *(op.cast(each, ir.DataType.INT32) for each in (x, y))), x.dtype)

    def remainder(dividend: ir.Value) -> ir.Value:
        quotient = op.Div(dividend, y)
        if is_float(x):
            quotient = op.Mul(op.Floor(op.Abs(quotient)), op.Sign(quotient))
        return op.Sub(dividend, op.Mul(quotient, y))

    if attribute(node, "fmod") or (_is_natural(x) and _is_natural(y)):
        return remainder(x)
    return remainder(op.Add(remainder(x), y))  # This gives it the divisor's sign.


def _is_natural(value: ir.Value) -> bool:
    """Whether it is known never to be negative, as indices are."""
    if value.const_value is not None:
        return bool((constant(value) >= 0).all())
    node = value.producer()
    return dtype(value).kind == "u" or (
        node is not None and (node.op_type, value.index()) in (("TopK", 1), ("ArgMax", 0), ("ArgMin", 0))
    )


def _neg_or_sign(op: Emitter, node: ir.Node) -> ir.Value:
    [x] = inputs(node, 1)
    require(dtype(x).kind == "i")
    return op.Sub(0, x) if node.op_type == "Neg" else op.Clip(x, -1, 1)


def _cast(op: Emitter, node: ir.Node) -> ir.Value:
    """Cast an integer to bool by a comparison, and a float to an int64 output by way of int32.

    HTP's own cast to bool makes negative integers false. The Max changes no value: without it the compiler
    fuses the two Casts into one that rounds.
    """
    [x], y = inputs(node, 1), node.outputs[0]
    if y.dtype == ir.DataType.BOOL and x.dtype in (ir.DataType.INT32, ir.DataType.INT64):
        return op.Not(op.Equal(x, 0))
    require(y.is_graph_output() and y.dtype == ir.DataType.INT64 and is_float(x))
    dims = shape(x)
    # As a matrix, it stops a convolution's Transpose from moving to the output, which would then be int32.
    rows = op.reshape(x, (math.prod(dims[:-1]), dims[-1])) if len(dims) in (3, 4) else x
    whole = op.Max(op.cast(rows, ir.DataType.INT32), np.iinfo(np.int32).min + 1)
    return op.reshape(op.again(node, whole), dims)


def _clip(op: Emitter, node: ir.Node) -> ir.Value:
    x, low, high = inputs(node, 3)
    require(not (is_static(low) and is_static(high)))
    result: ir.Value = x if low is None else op.Max(x, low)
    return result if high is None else op.Min(result, high)


def _prelu(op: Emitter, node: ir.Node) -> ir.Value:
    x, slope = inputs(node, 2)
    require(not is_static(slope))
    return op.Add(op.Relu(x), op.Mul(op.Min(x, 0), slope))


class Elementwise(Decomposition):
    functions: ClassVar = {
        **dict.fromkeys(("Sum", "Mean", "Max", "Min"), _variadic),
        **dict.fromkeys(("Sinh", "Cosh"), _sinh_or_cosh),
        **dict.fromkeys(("Asin", "Acos"), _asin_or_acos),
        **dict.fromkeys(("Neg", "Sign"), _neg_or_sign),
        "Acosh": _acosh,
        "Asinh": _asinh,
        "Atanh": _atanh,
        "Cast": _cast,
        "Clip": _clip,
        "Erf": _erf,
        "IsInf": _is_inf,
        "IsNaN": _is_nan,
        "Mish": _mish,
        "Mod": _mod,
        "Pow": _pow,
        "PRelu": _prelu,
        "Selu": _selu,
        "Tan": _tan,
    }
