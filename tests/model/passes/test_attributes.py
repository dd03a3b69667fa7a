"""Rules for operators whose attributes or forms HTP lacks."""

import pytest

from tests.support.onnx_text import prepared_text


@pytest.mark.parametrize("opset", [11, 21])
def test_dropout_goes(opset):
    text = "(float[2,4] x) => (float[2,4] y) { a = Dropout(x)  b = Relu(a)  y = Dropout(b) }"
    assert prepared_text(text, opset).assert_fired("dropout", 2).ops == ["Relu", "Identity"]


def test_dropout_stays_when_its_mask_is_read():
    text = "(float[2,4] x) => (float[2,4] y, bool[2,4] mask) { y, mask = Dropout(x) }"
    prepared_text(text).assert_abstained("dropout")


def test_a_gemms_factors_fold_and_leave_a_shared_weight_as_it_was():
    text = """(float[2,4] x) => (float[2,4] y) {
        a = Gemm<alpha=0.5, beta=2.0, transB=1>(x, w, c)  y = Gemm(a, w) }"""
    result = prepared_text(text, w=(4, 4), c=(4,)).assert_fired("gemm_factors")
    assert result.evidence["changed_weights"] == ["c"]


def test_a_gemms_factor_stays_on_a_run_time_operand():
    text = "(float[4,4] x) => (float[4,4] y) { y = Gemm<alpha=0.5>(x, x) }"
    prepared_text(text).assert_abstained("gemm_factors")


def pool(attributes, size):
    return prepared_text(f"""(float[1,2,8,8] x) => (float[1,2,{size},{size}] y) {{
        y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, {attributes}>(x) }}""")


@pytest.mark.parametrize(("attributes", "size"), [("count_include_pad=1", 4), ("pads=[1,1,1,1]", 5)])
def test_ceil_mode_becomes_padding(attributes, size):
    pool(attributes, size).assert_fired("pool_padding")


def test_ceil_mode_stays_beside_padding_that_counts():
    pool("pads=[1,1,1,1], count_include_pad=1", 5).assert_abstained("pool_padding")


def test_only_an_output_gets_its_kept_axis_by_a_reshape():
    text = """(float[1,3,2,2] x) => (int64[1,1,2,2] y, float[1,1,2,2] z) {
        y = ArgMax<axis=1>(x)  i = ArgMin<axis=1>(x)  z = Cast<to=1>(i) }"""
    assert prepared_text(text).assert_fired("index_output").ops.count("Reshape") == 1


@pytest.mark.parametrize("operands", ["x, g", "g, x"])
def test_hard_swish_fuses(operands):
    text = f"(float[64] x) => (float[64] y) {{ g = HardSigmoid<alpha=0.16666667>(x)  y = Mul({operands}) }}"
    assert prepared_text(text, 13).assert_fired("hard_swish_fusion").ops == ["HardSwish"]


def test_another_slope_is_no_hard_swish():
    text = "(float[64] x) => (float[64] y) { g = HardSigmoid(x)  y = Mul(x, g) }"
    prepared_text(text).assert_abstained("hard_swish_fusion")
