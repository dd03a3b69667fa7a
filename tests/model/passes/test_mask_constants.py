import numpy as np
import pytest

from tests.support.onnx_text import prepared_text

LOWEST = float(np.finfo(np.float32).min)


def masked(steps, **weights):
    text = f"(float[1,2,8,8] x, int64[1,8] mask) => (float[1,2,8,8] y) {{ {steps}  y = Softmax(s) }}"
    return prepared_text(text, one=1.0, **weights)


@pytest.mark.parametrize(
    ("steps", "sentinel"),
    [
        ("s = Add(x, big)", np.triu(np.full((8, 8), LOWEST, np.float32), 1)),
        ("f = Cast<to=1>(mask)  i = Sub(one, f)  m = Mul(i, big)  s = Add(x, m)", -1e4),
        ("f = Cast<to=1>(mask)  i = Sub(one, f)  m = Mul(big, i)  s = Sub(x, m)", 1e9),
        ("f = Cast<to=9>(mask)  s = Where(f, x, big)", -np.inf),
    ],
)
def test_a_sentinel_is_clamped_and_named(steps, sentinel):
    result = masked(steps, big=sentinel).assert_fired("mask_constants")
    assert np.abs(result.weights["big"]).max() == 100
    assert result.checks["rewrites"].subjects == ("big",)


@pytest.mark.parametrize(("steps", "value"), [("s = Mul(x, big)", 1e4), ("s = Add(x, big)", -50.0)])
def test_a_temperature_or_a_mild_bias_stays(steps, value):
    assert masked(steps, big=value).assert_abstained("mask_constants").weights["big"] == value


def test_a_mask_that_is_scaled_with_the_scores_arrives_as_the_usual_one():
    result = masked("f = Cast<to=9>(mask)  m = Where(f, x, big)  s = Div(m, root)", big=-1e20, root=8.0)
    assert result.assert_fired("mask_constants").weights["big"] == -800


def test_another_reader_keeps_the_sentinel():
    text = """(float[2,8] x, bool[2,8] mask) => (float[2,8] y, float[2,8] z) {
        s = Where(mask, x, big)  y = Softmax(s)  z = Where(mask, x, big) }"""
    assert prepared_text(text, big=-1e9).assert_fired("mask_constants").weights["big"] == -1e9


def test_the_gate_fails_when_the_scores_are_too_large_for_the_clamp():
    mask = np.triu(np.full((8, 8), LOWEST, np.float32), 1)
    check = masked("h = Mul(x, gain)  s = Add(h, big)", gain=500.0, big=mask).checks["equal-to-source"]
    assert (check.status, check.subjects) == ("fail", ("y",))
