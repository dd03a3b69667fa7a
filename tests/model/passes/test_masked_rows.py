"""Attention rows whose every position is masked: the pass, and how `equal-to-source` treats them."""

import numpy as np
import pytest

from tests.support.onnx_text import model_of, prepared

LOWEST = float(np.finfo(np.float32).min)
DISTANCE = np.arange(8)[:, None] - np.arange(8)
CAUSAL, WINDOW, STRICT = DISTANCE >= 0, (DISTANCE >= 0) & (DISTANCE < 2), DISTANCE > 0
ADDED = "m = Where(sees, zero, big)  masked = Add(s, m)  p = Softmax(masked)"
FILLED = "masked = Where(sees, s, big)  p = Softmax(masked)"
GUARD = "n = IsNaN(p)  w = Where(n, zero, p)"
FORMS = {
    "lowest": (f"{ADDED}  {GUARD}", LOWEST),
    "guarded": (f"{ADDED}  {GUARD}", -np.inf),
    "filled": (f"{FILLED}  {GUARD}", -np.inf),
    "nan": (f"{ADDED}  w = Identity(p)", -np.inf),
}
PADDINGS = [[0, 0, 0, 1, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0, 0, 0], [0] * 8]


def attention(
    band, form="guarded", *, flags="Cast<to=9>(mask)", head="Relu(o)", dims="8,4", gain=1.0, **switches
):
    steps, big = FORMS[form]
    text = f"""(float[8,4] x, int64[8] mask) => (float[{dims}] y) {{
        real = {flags}  sees = And(band, real)  k = Transpose(x)  q = Mul(x, gain)  s = MatMul(q, k)  {steps}
        v = Neg(x)  o = MatMul(w, v)  y = {head} }}"""
    constants = {"zero": 0.0, "first": np.array([0]), "yes": np.array([True])}
    return prepared(model_of(text, band=band, big=big, gain=gain, **constants), **switches)


@pytest.mark.parametrize("form", FORMS)
def test_padding_outside_a_window_passes_and_real_tokens_keep_their_results(form):
    result = attention(WINDOW, form)
    check = result.checks["equal-to-source"]
    assert check.status == "pass" and ("padding" in check.message)
    for mask in map(np.array, PADDINGS):
        [want], [got] = result.run_source(mask=mask), result.run(mask=mask)
        assert np.isfinite(got).all()
        np.testing.assert_allclose(got[mask == 1], want[mask == 1], atol=1e-5)


def test_a_mask_that_marks_the_padding_passes_too():
    result = attention(CAUSAL, flags="Equal(mask, first)")
    assert result.checks["equal-to-source"].status == "pass"


def test_a_fault_beside_masked_rows_still_fails():
    result = attention(WINDOW, gain=-500.0)
    assert result.checks["equal-to-source"].status == "fail"


@pytest.mark.parametrize("form", ["lowest", "guarded", "filled"])
def test_a_row_that_is_always_masked_is_a_real_tokens_and_is_kept(form):
    attention(STRICT, form, flags="Identity(yes)").assert_fired("masked_rows")
    attention(CAUSAL, form, flags="Identity(yes)").assert_abstained("masked_rows")
    off = attention(STRICT, form, flags="Identity(yes)", head="Identity(o)", masked_rows=False)
    assert off.checks["equal-to-source"].status == "fail"


@pytest.mark.parametrize("form", ["lowest", "guarded", "filled"])
def test_pooling_over_the_padding_warns_and_the_advice_makes_it_exact(form):
    pooled = {"head": "ReduceMean(o, first)", "dims": "1,4"}
    check = attention(WINDOW, form, **pooled).checks["equal-to-source"]
    assert check.status == "warn" and "masked_rows: {padding: true}" in check.message
    exact = attention(WINDOW, form, **pooled, masked_rows={"padding": True})
    for mask in PADDINGS:
        exact.assert_fired("masked_rows", mask=np.array(mask))
