"""Rewrites a QOperator model, whose operators compute on integers, into QDQ form.

Each such operator becomes DequantizeLinear nodes, the float operator and a QuantizeLinear. Later stages read
those as the model's encodings.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from htpflow.model.graph import attributes_of
from htpflow.model.passes.builder import Builder
from htpflow.model.passes.rule import (
    Declined,
    Pattern,
    Replacement,
    Rule,
    any_node,
    constant,
    contrib_node,
    inputs,
    require,
    shape,
)
from htpflow.model.tensors import Array


class Form(NamedTuple):
    """The float operator, and where the integer one has each operand.

    Attributes:
        operands: The position of each. Its scale and its zero point follow it.
        result: The position of the result's scale. Its zero point follows it.
        bias: The position of its int32 bias, if it can have one.
    """

    op: str
    operands: range
    result: int
    bias: int | None = None


_ONE, _TWO = range(1), range(0, 6, 3)
_FORMS = {
    "QGemm": Form("Gemm", _TWO, 7, bias=6),
    "QLinearAdd": Form("Add", _TWO, 6),
    "QLinearAveragePool": Form("AveragePool", _ONE, 3),
    "QLinearConcat": Form("Concat", range(2, 2**31, 3), 0),
    "QLinearConv": Form("Conv", _TWO, 6, bias=8),
    "QLinearGlobalAveragePool": Form("GlobalAveragePool", _ONE, 3),
    "QLinearLeakyRelu": Form("LeakyRelu", _ONE, 3),
    "QLinearMatMul": Form("MatMul", _TWO, 6),
    "QLinearMul": Form("Mul", _TWO, 6),
    "QLinearReduceMean": Form("ReduceMean", _ONE, 3),
    "QLinearSigmoid": Form("Sigmoid", _ONE, 3),
    "QLinearSoftmax": Form("Softmax", _ONE, 3),
    "QLinearWhere": Form("Where", range(1, 7, 3), 7),
}
# Before this opset, Softmax took all the axes from `axis` on as one.
_SINGLE_AXIS_SOFTMAX = 13


class Quantized(NamedTuple):
    """An integer tensor and its parameters."""

    values: ir.Value
    scale: Array
    zero_point: ir.Value | None


class QOperator(Rule):
    """Rewrites QLinearConv and the other QLinear operators into QDQ form."""

    def patterns(self) -> list[Pattern]:
        return [*any_node(*_FORMS), *contrib_node(*_FORMS)]

    def rewrite(self, op: Builder, node: ir.Node) -> Replacement:
        form, given = _FORMS[node.op_type], inputs(node, len(node.inputs) + 9)
        attributes = attributes_of(node)
        require(
            not attributes.pop("channels_last", 0),
            "ONNX Runtime has optimized it for the CPU. Start from the model that the quantizer wrote",
        )
        positions = range(form.operands.start, min(form.operands.stop, len(node.inputs)), 3)
        operands = [Quantized(given[n], _scale(given[n + 1]), given[n + 2]) for n in positions]
        if form.op == "Gemm" and (alpha := attributes.pop("alpha", 1)) != 1:
            require(alpha > 0, "its alpha is not positive")
            operands[1] = operands[1]._replace(scale=operands[1].scale * np.float32(alpha))
        floats = _dequantized(op, form.op, operands, attributes)
        if form.bias and (bias := given[form.bias]):
            scale = operands[0].scale * operands[1].scale
            floats.append(_dequantize(op, Quantized(bias, scale, None), -1, "bias"))
        if form.op == "Where":
            floats.insert(0, given[0])
        result = _apply(op, form.op, floats, attributes, str(node.name))
        scale, zero_point = given[form.result : form.result + 2]
        if scale is None:  # QGemm may write floats.
            return [result]
        dtype = (zero_point or operands[0].zero_point or operands[0].values).dtype
        if dtype is None:
            raise Declined("the type of its input is unknown")
        require(_scale(scale).size == 1, "its result has several scales")
        # ONNX Runtime's quantizer adds this suffix, and the user knows the tensor without it.
        op.rename(result, str(node.outputs[0].name).removesuffix("_quantized"))
        return [op.QuantizeLinear(result, scale, zero_point, output_dtype=None if zero_point else int(dtype))]


class IntegerProduct(Rule):
    """ConvInteger or MatMulInteger, with the constant factor that follows it, to QDQ."""

    def patterns(self) -> list[Pattern]:
        return [*map(_scaled, ("ConvInteger", "MatMulInteger")), *contrib_node("MatMulIntegerToFloat")]

    def rewrite(self, op: Builder, node: ir.Node, factor: ir.Value | None = None) -> Replacement:
        bias = None
        if factor is None:
            product, (x, weight, x_scale, weight_scale, x_zero, weight_zero, bias) = node, inputs(node, 7)
            total = _scale(x_scale).item() * _scale(weight_scale)
        else:
            product = inputs(inputs(node, 1)[0].producer(), 1)[0].producer()
            (x, weight, x_zero, weight_zero), total = inputs(product, 4), _scale(factor)
            require(node.outputs[0].dtype == ir.DataType.FLOAT and (total > 0).all())
            sizes, channels = shape(node.outputs[0]), 1 if product.op_type == "ConvInteger" else -1
            require(sizes == shape(product.outputs[0]))
            aligned = (1,) * (len(sizes) - len(shape(factor))) + shape(factor)
            require(total.size in (1, aligned[channels]))
        require(all(each is None or each.const_value is not None for each in (x_zero, weight_zero)))
        # The activation keeps the scale that it was quantized with, and the weight takes the rest.
        maker = x.producer()
        own = (
            _scale(maker.inputs[1]) if maker and maker.op_type == "QuantizeLinear" else np.ones(1, np.float32)
        )
        require(own.size == 1)
        kind = "Conv" if product.op_type == "ConvInteger" else "MatMul"
        attributes = attributes_of(product)
        operands = [Quantized(x, own, x_zero), Quantized(weight, total / own, weight_zero)]
        result = op.node(kind, *_dequantized(op, kind, operands, attributes), name=product.name, **attributes)
        return [op.Add(result, bias) if bias else result]


def _scaled(op_type: str) -> Pattern:
    return lambda op, factor: op.Mul(op.Cast(getattr(op, op_type)(_allow_other_inputs=True)), factor)


def _scale(value: ir.Value | None) -> Array:
    require(value and value.const_value is not None, "its scales are not constant")
    scale = constant(value)
    require(scale.size == max(scale.shape, default=1), "its scales differ along several axes")
    return scale.astype(np.float32).ravel()


def _dequantized(
    op: Builder, kind: str, operands: list[Quantized], attributes: dict[str, Any]
) -> list[ir.Value]:
    """Dequantize the operands. If one has several scales, they belong to the result's rows or channels."""
    axes = (1, 0) if kind == "Conv" else (-2, 0 if attributes.get("transB") else -1)
    return [_dequantize(op, each, axes[min(n, 1)], f"input_{n}") for n, each in enumerate(operands)]


def _dequantize(op: Builder, tensor: Quantized, axis: int, label: str) -> ir.Value:
    """Add a DequantizeLinear.

    DequantizeLinear wants a scale and a zero point of one shape, and these operators do not.
    """
    values, scale, zero_point = tensor
    count = max(scale.size, math.prod(shape(zero_point)) if zero_point else 1)
    sizes = (count,) if count > 1 else ()
    if zero_point and shape(zero_point) != sizes:
        flat = op.Reshape(zero_point, [-1])
        zero_point = op.Expand(flat, [count]) if sizes else op.Squeeze(flat)
    return op.DequantizeLinear(
        values, np.resize(scale, sizes), zero_point, axis=axis if sizes else None, label=label
    )


def _apply(op: Builder, kind: str, floats: list[ir.Value], attributes: dict[str, Any], name: str) -> ir.Value:
    if kind == "ReduceMean":
        return op.ReduceMean(floats[0], attributes.pop("axes"), name=name, **attributes)
    if attributes.pop("opset", _SINGLE_AXIS_SOFTMAX) < _SINGLE_AXIS_SOFTMAX and attributes.get("axis") != -1:
        rows = op.Softmax(op.Flatten(floats[0], axis=attributes.get("axis", 1)), name=name)
        return op.Reshape(rows, op.Shape(floats[0]))
    return op.node(kind, *floats, name=name, **attributes)
