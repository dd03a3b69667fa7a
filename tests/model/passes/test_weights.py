import numpy as np
import pytest

from tests.support.onnx_text import prepared_text

STATISTICS = {"g": (4,), "b": (4,), "m": (4,), "v": np.float32([0.5, 1, 2, 3])}


@pytest.mark.parametrize(
    ("shape", "layer", "weight"),
    [
        ("[1,4,5,5]", "Conv<pads=[1,1,1,1]>(x, w, c)", (4, 4, 3, 3)),
        ("[1,4,5,5]", "Conv<group=4>(x, w)", (4, 1, 1, 1)),
        ("[1,4,5,5]", "ConvTranspose<group=2>(x, w, c)", (4, 2, 1, 1)),
        ("[3,4]", "Gemm<alpha=2.0, beta=0.5>(x, w, c)", (4, 4)),
        ("[3,4]", "Gemm<transB=1>(x, w)", (4, 4)),
    ],
)
def test_batch_norm_folds_and_reports_what_changed(shape, layer, weight):
    text = f"""(float{shape} x) => (float{shape} y) {{
        [layer] t = {layer}  y = BatchNormalization(t, g, b, m, v) }}"""
    result = prepared_text(text, w=weight, c=(4,), **STATISTICS).assert_fired("batch_norm")
    assert [node.name for node in result.model.graph.node] == ["layer"]
    assert "w" in result.evidence["changed_weights"]
    assert {"t", "g", "m", "v"} <= set(result.evidence["folded"])


def test_batch_norm_leaves_a_shared_weight_as_it_was():
    text = """(float[3,4] x) => (float[3,4] y) {
        t = Gemm(x, w)  n = BatchNormalization(t, g, b, m, v)  y = Gemm(n, w) }"""
    result = prepared_text(text, w=(4, 4), **STATISTICS).assert_fired("batch_norm")
    assert "w" not in result.evidence["changed_weights"]


def test_batch_norm_stays_when_its_input_is_needed():
    text = """(float[3,4] x) => (float[3,4] y) {
        t = Gemm(x, w)  n = BatchNormalization(t, g, b, m, v)  y = Add(n, t) }"""
    prepared_text(text, w=(4, 4), **STATISTICS).assert_abstained("batch_norm")


def packed(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize(
    ("bits", "rest"), [(4, ""), (4, ", z"), (4, ", f"), (4, ', "", "", b'), (8, ", z"), (2, "")]
)
def test_matmul_nbits_becomes_a_matmul_of_the_same_weights(bits, rest):
    text = f"""(float[1,2,40] x) => (float[1,2,6] y) {{
        y = ms.MatMulNBits<K=40, N=6, bits={bits}, block_size=16>(x, w, s{rest}) }}"""
    scales = np.random.default_rng(0).uniform(0.001, 0.01, (6, 3)).astype(np.float32)
    weights = {
        "w": packed(6, 3, 2 * bits),
        "s": scales,
        "z": packed(6, -(-3 * bits // 8)),
        "f": (6, 3),
        "b": (6,),
    }
    assert prepared_text(text, **weights).assert_fired("matmul_nbits").weights["w"].shape == (40, 6)


def test_matmul_nbits_stays_when_its_scales_are_an_input():
    text = """(float[2,16] x, float[6] s) => (float[2,6] y) {
        y = ms.MatMulNBits<K=16, N=6, block_size=16>(x, w, s) }"""
    result = prepared_text(text, w=packed(6, 1, 8)).assert_abstained("matmul_nbits")
    assert "not constant" in result.checks["standard-ops"].message


def test_a_cast_between_floats_goes_and_a_cast_from_integers_stays():
    text = "(int32[4] i) => (float[4] y) { a = Cast<to=1>(i)  b = Cast<to=1>(a)  y = Relu(b) }"
    assert prepared_text(text).assert_fired("float_cast").ops == ["Cast", "Relu"]
