"""QOperator models, as ONNX Runtime's quantizer writes them, and other integer forms."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import (
    CalibrationDataReader,
    QuantFormat,
    QuantType,
    quantize_dynamic,
    quantize_static,
)

from htpflow.model.passes import qoperator
from htpflow.model.runtime import open_session
from htpflow.model.sqnr import sqnr_db
from htpflow.quantization.graph_io import from_native, to_native
from tests.support.onnx_text import model_of, prepared
from tests.support.quantizing import Build, conv_net, save

EVERY_OPERATOR = """(float[1,4,8,8] x, int64[1] id, bool[1,8] pick) => (float[1,8] y) {
    c = Conv(x, W, B)  r = Relu(c)  p = Pad(r, pads, fill)
    m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(p)
    s = Sigmoid(m)  l = LeakyRelu<alpha=0.2>(m)  g = Mul(s, l)  j = Concat<axis=1>(g, m)
    a = AveragePool<kernel_shape=[2,2]>(j)  o = GlobalAveragePool(a)  f = Flatten(o)
    h = Gemm<transB=1>(f, G, C)  e = Gather(T, id)  t = Add(h, e)  u = MatMul(t, V)
    n = PRelu(u, slope)  w = Where(pick, n, t)  y = Softmax<axis=1>(w)
}"""
RANDOM = np.random.default_rng(0)
SAMPLE = {"x": RANDOM.normal(size=(1, 4, 8, 8)).astype("f4"), "id": np.array([2]), "pick": np.eye(1, 8) == 0}


class Samples(CalibrationDataReader):
    def __init__(self):
        self._left = iter([SAMPLE])

    def get_next(self):
        return next(self._left, None)


@pytest.mark.parametrize(
    ("kind", "per_channel", "opset"), [(QuantType.QUInt8, True, 17), (QuantType.QInt8, False, 12)]
)
def test_a_qoperator_model_keeps_its_function_its_scales_and_its_names(project, kind, per_channel, opset):
    weights = {"W": (8, 4, 3, 3), "B": (8,), "G": (8, 16), "C": (8,), "T": (5, 8), "V": (8, 8)}
    source = model_of(EVERY_OPERATOR, opset, pads=np.array([0, 0, 1, 1] * 2), fill=0.5, slope=(8,), **weights)
    for node in source.graph.node:
        node.name = f"make_{node.output[0]}"
    options = {"activation_type": kind, "weight_type": QuantType.QInt8, "per_channel": per_channel}
    extra = {"ForceQuantizeNoInputCheck": True}
    path = project / "model.onnx"
    quantize_static(
        source, path, Samples(), QuantFormat.QOperator, reduce_range=True, extra_options=extra, **options
    )
    quantized = onnx.load(path)
    assert len({node.op_type for node in quantized.graph.node if node.op_type.startswith(("QL", "QG"))}) == 12

    build = Build(project, encodings=None)
    stages = [*build.encodings.needs(), build.encodings, build.convert]
    assert not [c for stage in stages for c in build.checks(stage).values() if c.status in ("warn", "fail")]
    scales = {
        each.name: onnx.numpy_helper.to_array(each).ravel().tolist() for each in quantized.graph.initializer
    }
    assert all(build.entries[name]["scale"] == scales[f"{name}_scale"] for name in "xsgjhWGTV")
    assert build.oracle(**SAMPLE) == pytest.approx(open_session(quantized).run(None, SAMPLE)[0], abs=0.02)


def deep_chain(layers=12):
    """Its products often lie halfway between two steps, and each layer amplifies a changed rounding."""
    body = "  ".join(f"t{n + 1} = QLinearMatMul(t{n}, s, z, W, k, zero, s, z)" for n in range(layers))
    return model_of(
        f"""(float[64,16] x) => (float[64,16] y) {{
            t0 = QuantizeLinear(x, s, z)  {body}  y = DequantizeLinear(t{layers}, s, z)
        }}""",
        s=0.03,
        z=np.uint8(128),
        W=np.random.default_rng(0).integers(-1, 2, (16, 16), np.int8),
        k=0.5,
        zero=np.int8(0),
    )


def test_roundings_that_add_up_through_many_layers_are_no_fault():
    result = prepared(deep_chain())
    assert sqnr_db(result.run_source()[0], result.run()[0]) < 30
    assert result.checks["equal-to-source"].status == "pass"


def test_a_qoperator_model_can_end_on_the_cpu(project):
    source = model_of(
        """(float[1,2,5,5] x) => (int64[2,N] y) {
            q = QuantizeLinear(x, s, z)  a = ms.QLinearAdd(q, s, z, q, s, z, s, z)
            c = ms.QLinearConcat<axis=1>(s, z, q, s, z, a, s, z)
            p = ms.QLinearAveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(c, s, z, s, z)
            f = Flatten(p)  d = DequantizeLinear(f, s, z)  y = NonZero(d)
        }""",
        s=0.03,
        z=np.uint8(128),
    )
    onnx.save(source, project / "model.onnx")
    build = Build(project, encodings=None, cpu={"after": ["d"]})
    assert [each["shape"] for each in build.facts["io"]["outputs"]] == [[1, 36]]


def test_a_wrong_scale_in_the_rewrite_fails_at_its_layer(monkeypatch):
    right = qoperator._scale
    monkeypatch.setattr(qoperator, "_scale", lambda value: right(value) * 1.03)
    check = prepared(deep_chain(2)).checks["equal-to-source"]
    assert (check.status, check.subjects) == ("fail", ("t1", "t2"))


def test_a_dynamically_quantized_model_gets_one_finding(project):
    quantize_dynamic(conv_net(), project / "dynamic.onnx", weight_type=QuantType.QUInt8)
    [check] = prepared(onnx.load(project / "dynamic.onnx")).checks.values()
    assert (check.id, check.status) == ("dynamic-quantization", "fail")
    assert "start from the float model" in check.message


@pytest.mark.parametrize(
    ("x", "y", "product", "weight", "factor"),
    [
        ("2,8", "2,4", "MatMulInteger(q, W, z)", (8, 4), (4,)),
        ("1,8,2,2", "1,4,2,2", "ConvInteger(q, W, z)", (4, 8, 1, 1), (4, 1, 1)),
    ],
)
def test_an_integer_product_with_a_constant_factor_builds(project, x, y, product, weight, factor):
    source = model_of(
        f"""(float[{x}] x) => (float[{y}] y) {{
            q = QuantizeLinear(x, s, z)  p = {product}  f = Cast<to=1>(p)  y = Mul(f, k)
        }}""",
        s=0.03,
        z=np.uint8(120),
        W=RANDOM.integers(0, 100, weight, np.uint8)
        if len(weight) > 2
        else RANDOM.integers(-60, 60, weight, np.int8),
        k=RANDOM.uniform(1e-3, 2e-3, factor).astype("f4"),
    )
    x = save(project, source)["x"][0]
    assert sqnr_db(open_session(source).run(None, {"x": x})[0], Build(project).oracle(x=x)) > 35


@pytest.mark.parametrize(
    ("x", "y", "body"),
    [
        ("float", "uint8", "y = QuantizeLinear(x, s, z)"),
        ("uint8", "float", "y = DequantizeLinear(x, s, z)"),
        ("uint8", "float", "t = Transpose(x)  y = DequantizeLinear(t, s, z)"),
        ("float", "uint8", "q = QuantizeLinear(x, s, z)  y = Transpose(q)"),
        ("float", "float", "q = QuantizeLinear(x, s, z)  y = DequantizeLinear(q, other)"),
    ],
)
def test_quantizers_that_do_not_come_in_pairs_build(project, x, y, body):
    source = model_of(f"({x}[4,4] x) => ({y}[4,4] y) {{ {body} }}", s=0.03, z=np.uint8(120), other=0.5)
    onnx.save(source, project / "model.onnx")
    sample = RANDOM.standard_normal((4, 4), "f4") if x == "float" else RANDOM.integers(0, 255, (4, 4), "u1")
    build = Build(project, encodings=None)
    [first], [last] = build.facts["io"].values()
    [result] = open_session(build.qdq).run(None, {"x": to_native(sample, first) if x == "float" else sample})
    expected = open_session(source).run(None, {"x": sample})[0]
    assert (from_native(result, last) if y == "float" else result) == pytest.approx(expected)
