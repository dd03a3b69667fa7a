import numpy as np
import pytest
from hypothesis import given, settings, strategies

from tests.support.onnx_text import model_of, prepared, prepared_text


def at_rank_6(step, shape=(2, 3, 2, 2, 3, 2), **weights):
    text = f"""(float[{np.prod(shape)}] x) => (float[n] y) {{
        a = Reshape(x, high)  b = {step}  y = Reshape(b, flat) }}"""
    return prepared_text(text, high=np.array(shape), flat=np.array([-1]), **weights)


def assert_lowered(result):
    assert result.checks["rank-limit"].status == "pass"
    assert result.evidence["rewrites"]["high_rank"]
    result.assert_equal_to_source()


def test_a_window_partition_keeps_one_transpose():
    result = at_rank_6("Transpose<perm=[0,1,3,2,4,5]>(a)", (1, 2, 4, 2, 4, 16))
    assert_lowered(result)
    assert result.ops.count("Transpose") == 1


@settings(max_examples=25)
@given(strategies.permutations(range(7)), strategies.lists(strategies.integers(1, 3), min_size=7, max_size=7))
def test_any_transpose_is_lowered(perm, shape):
    assert_lowered(at_rank_6(f"Transpose<perm={list(perm)}>(a)", shape))


@pytest.mark.parametrize(
    "step",
    [
        "Relu(a)", "Add(a, w)", "Mul(a, a)", "Softmax<axis=2>(a)", "Concat<axis=-2>(a, a)", "MatMul(a, m)",
        "ReduceMean(a, axes)", "Gather<axis=1>(a, index)", "Expand(a, wider)",
    ],
)  # fmt: skip
def test_operators_are_lowered(step):
    constants = {"axes": np.array([1, -2]), "index": np.array(1), "wider": np.array([2, 1, 1, 1, 1, 1, 1])}
    assert_lowered(at_rank_6(step, w=(3, 1), m=(2, 5), **constants))


@pytest.mark.parametrize(
    "step",
    [
        "Slice(a, starts, ends)",
        "Slice(a, starts, ends, axes)",
        "Slice(a, ends, starts, axes, back)",
        "Tile(a, repeats)",
        "Identity(a)  p, q = Split<axis=-2>(b, sizes)  c = Concat<axis=4>(q, p)",
    ],
)
def test_slices_splits_and_tiles_are_lowered(step):
    """As in the deformable attention of RT-DETR."""
    lists = {"starts": [0, 1], "ends": [1, 99], "axes": [-1, 1], "back": [-1, -1], "sizes": [1, 2]}
    lists["repeats"] = [1, 2, 1, 1, 1, 3]
    text = f"""(float[144] x) => (float[n] y) {{
        a = Reshape(x, high)  b = {step}  y = Reshape({"c" if "Split" in step else "b"}, flat) }}"""
    lists |= {"high": [2, 3, 2, 2, 3, 2], "flat": [-1]}
    assert_lowered(prepared_text(text, **{name: np.array(each) for name, each in lists.items()}))


def test_rank_5_stays():
    at_rank_6("Transpose(a)", (2, 3, 2, 2, 3)).assert_abstained("high_rank")


def test_what_cannot_be_lowered_is_named_with_advice():
    check = prepared_text("(float[1,2,2,2,2,2] x) => (float[1,2,2,2,2,2] y) { [act] y = Relu(x) }").checks[
        "rank-limit"
    ]
    assert check.status == "fail"
    assert check.subjects == ("x", "y")
    assert "drop axis 0" in check.message


@pytest.mark.parametrize(("shape", "warns"), [("[1,2,4,4,32]", True), ("[2,4,4,32]", False)])
def test_rank_5_next_to_a_matrix_product_warns(shape, warns):
    text = f"(float{shape} x) => (float[32,16] y) {{ r = Reshape(x, s)  [fc] y = Gemm(r, w) }}"
    assert ("matmul-rank" in prepared_text(text, s=np.array([32, 32]), w=(32, 16)).checks) == warns


def test_rank_5_inside_the_model_is_not_the_users_to_change():
    text = """(float[1,2,4,8] k, float[1,6,8,4] q) => (float[1,6,4,4] y) {
        u = Unsqueeze(k, axis)  e = Expand(u, wide)  r = Reshape(e, heads)  y = MatMul(r, q) }"""
    shapes = {"axis": np.array([2]), "wide": np.array([1, 2, 3, 4, 8]), "heads": np.array([1, 6, 4, 8])}
    assert "matmul-rank" not in prepared_text(text, **shapes).checks


def test_a_product_at_rank_5_warns_only_while_the_pass_is_off():
    text = "(float[6,4,4] x) => (float[1,2,3,4,4] y) { r = Reshape(x, s)  y = MatMul(r, r) }"
    model = model_of(text, s=np.array([1, 2, 3, 4, 4]))
    assert "Switch on high_rank" in prepared(model, high_rank=False).checks["matmul-rank"].message
    assert "matmul-rank" not in prepared(model).checks


@pytest.mark.parametrize("step", ["Gelu(a)", "LayerNormalization(a, g)", "MatMul(a, m)"])
def test_operators_that_stop_at_rank_4_are_lowered_from_rank_5(step):
    result = at_rank_6(step, (2, 3, 2, 2, 3), g=(3,), m=(3, 5))
    assert_lowered(result)
    assert "operator-rank" not in result.checks


def test_an_operator_over_its_own_limit_warns_when_the_rule_is_off():
    model = model_of("(float[2,2,2,2,2] x) => (float[2,2,2,2,2] y) { [act] y = Gelu(x) }")
    assert prepared(model, high_rank=False).checks["operator-rank"].subjects == ("act",)


def test_a_quantized_transpose_is_left_for_the_compiler_to_fuse():
    step = "Relu(t)  q = QuantizeLinear(a, s)  d = DequantizeLinear(q, s)  t = Transpose(d)"
    result = at_rank_6(step, s=0.1)
    assert result.checks["rank-limit"].status == "warn"
    assert next(node for node in result.model.graph.node if node.op_type == "Transpose").input == ["d"]
