import numpy as np
import pytest

from tests.support.onnx_text import model_of, prepared, prepared_text

LAYER_NORM = """(float[2,6,6] x) => (float[2,6,6] y) {{
    mean = ReduceMean<axes=[{axis}]>(x)  d = Sub(x, mean)  square = Pow(d, two)
    variance = ReduceMean<axes=[{axis}]>(square)  shifted = Add(variance, eps)  root = Sqrt(shifted)
    n = Div(d, root)  {tail} }}"""
RMS_NORM = """(float[1,4,2,8] x) => (float[1,4,2,8] y) {{
    square = Pow(x, {power})  mean = ReduceMean<axes=[-1]>(square)  shifted = Add(mean, eps)
    root = Sqrt(shifted)  inverse = {inverse}  n = Mul(x, inverse)  y = Mul(g, n) }}"""
NUMBERS = {"one": 1.0, "two": 2.0, "four": 4.0, "eps": 1e-5}


@pytest.mark.parametrize(
    ("tail", "ops"),
    [
        ("s = Mul(g, n)  y = Add(s, b)", []),
        ("y = Mul(n, g)", []),
        ("y = Relu(n)", ["Relu"]),
        ("s = Mul(n, g)  y = Add(s, x)", ["Add"]),
    ],
)
def test_layer_norm_fuses_with_whatever_weights_follow(tail, ops):
    result = prepared_text(LAYER_NORM.format(axis=-1, tail=tail), 11, g=(6,), b=(1, 1, 6), **NUMBERS)
    assert result.assert_fired("layer_norm_fusion").ops == ["LayerNormalization", *ops]
    assert all(weight.shape == (6,) for weight in result.weights.values())


@pytest.mark.parametrize(("axis", "tail"), [(1, "y = Relu(n)"), (-1, "y = Add(n, mean)")])
def test_layer_norm_stays_over_another_axis_or_when_its_mean_is_needed(axis, tail):
    result = prepared_text(LAYER_NORM.format(axis=axis, tail=tail), 11, **NUMBERS)
    result.assert_abstained("layer_norm_fusion").assert_equal_to_source()


@pytest.mark.parametrize("inverse", ["Reciprocal(root)", "Div(one, root)"])
def test_a_spelt_out_rms_norm_fuses_and_drops_to_rank_3(inverse):
    result = prepared_text(RMS_NORM.format(power="two", inverse=inverse), 13, g=(8,), **NUMBERS)
    assert result.assert_fired("rms_norm_fusion").ops == ["Reshape", "RMSNormalization", "Reshape"]


def test_a_fourth_power_is_no_rms_norm():
    text = RMS_NORM.format(power="four", inverse="Reciprocal(root)")
    prepared_text(text, 13, g=(8,), **NUMBERS).assert_abstained("rms_norm_fusion")


def rms_norm(shape):
    return model_of(
        f"(float{shape} x) => (float{shape} y) {{ [norm] y = RMSNormalization(x, g) }}", 23, g=(64,)
    )


def test_rank_4_rms_norm_runs_at_rank_3_under_its_own_name():
    graph = prepared(rms_norm([1, 8, 4, 64])).assert_fired("rms_norm_rank").model.graph
    assert graph.node[1].name == "norm"
    assert [dim.dim_value for dim in graph.value_info[0].type.tensor_type.shape.dim] == [1, 32, 64]


def test_rank_3_rms_norm_stays():
    assert "rms-norm-rank" not in prepared(rms_norm([1, 32, 64])).assert_abstained("rms_norm_rank").checks


def test_rank_4_rms_norm_warns_when_its_rule_is_off():
    check = prepared(rms_norm([1, 8, 4, 64]), rms_norm_rank=False).checks["rms-norm-rank"]
    assert (check.status, check.subjects) == ("warn", ("norm",))


@pytest.mark.parametrize(("axis", "shape"), [(1, (3, 4)), (-1, (1, 1, 4)), (-1, (1,))])
def test_norm_weights_become_vectors_over_the_last_axis(axis, shape):
    text = f"(float[2,3,4] x) => (float[2,3,4] y) {{ y = LayerNormalization<axis={axis}>(x, g, b) }}"
    result = prepared_text(text, g=shape, b=shape).assert_fired("norm_weights")
    assert result.weights["g"].ndim == 1
    assert result.evidence["changed_weights"] == ["b", "g"]


@pytest.mark.parametrize("shape", [(4,), (3, 4)])
def test_norm_weights_stay_when_plain_or_different_for_each_row(shape):
    text = "(float[2,3,4] x) => (float[2,3,4] y) { y = LayerNormalization(x, g) }"
    prepared_text(text, g=shape).assert_abstained("norm_weights")


@pytest.mark.parametrize(
    "call",
    [
        "SkipLayerNormalization(x, s, g, b, c)",
        "SkipLayerNormalization(x, s, g)",
        "SkipSimplifiedLayerNormalization(x, s, g, c)",
    ],
)
def test_skip_norms_become_an_add_and_a_norm(call):
    text = (
        f'(float[1,3,8] x, float[1,3,8] s) => (float[1,3,8] y, float[1,3,8] t) {{ y, "", "", t = ms.{call} }}'
    )
    prepared_text(text, g=(8,), b=(8,), c=(8,)).assert_fired("skip_layer_norm")


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        ("ms.SkipLayerNormalization(x, x, g)", "skip_layer_norm"),
        ("SimplifiedLayerNormalization(x, g)", "simplified_layer_norm"),
    ],
)
def test_a_norm_whose_statistics_are_used_stays_and_the_gate_says_why(call, rule):
    result = prepared_text(
        f"(float[1,3,8] x) => (float[1,3,8] y, float[1,3,1] m) {{ y, m = {call} }}", g=(8,)
    )
    assert "output m is in use" in result.assert_abstained(rule).checks["standard-ops"].message


def test_simplified_layer_norm_takes_its_onnx_name_from_an_old_opset():
    text = "(float[1,3,8] x) => (float[1,3,8] y) { y = SimplifiedLayerNormalization<epsilon=0.1>(x, g) }"
    assert prepared_text(text, 14, g=(8,)).assert_fired("simplified_layer_norm").ops == ["RMSNormalization"]


def normalised(body, shape="2,4,8", outputs="", axes=(1,), floor=1e-12):
    text = f"(float[{shape}] x) => (float[{shape}] y{outputs}) {{ n = ReduceL2(x, axes)  {body} }}"
    return prepared_text(text, axes=np.array(axes), floor=floor)


@pytest.mark.parametrize(
    "body",
    [
        "y = Div(x, n)",
        'c = Clip(n, floor, "")  s = Shape(x)  e = Expand(c, s)  y = Div(x, e)',
        "c = Max(n, floor)  y = Div(x, c)",
        "c = Add(floor, n)  y = Div(x, c)",
    ],
)
def test_a_division_by_the_l2_norm_fuses(body):
    assert normalised(body).assert_fired("l2_norm_fusion").ops == ["LpNormalization"]


@pytest.mark.parametrize(
    "change",
    [{"floor": 0.1}, {"axes": (1, 2)}, {"shape": "1,2,3,4,5"}, {"outputs": ", float[2,1,8] n"}],
    ids=str,
)
def test_an_l2_norm_stays_unless_one_op_does_the_same_on_htp(change):
    normalised("c = Clip(n, floor)  y = Div(x, c)", **change).assert_abstained("l2_norm_fusion")
