import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from htpflow.model.sqnr import sqnr_db
from htpflow.quantization.calibration.statistics import Statistics, measure
from htpflow.quantization.encoding import covering


@given(arrays(np.float32, (6, 5), elements=st.floats(-1e9, 1e9, width=32)), st.permutations(range(6)))
def test_order_and_batching_change_no_range(values, order):
    parts = (Statistics.from_bytes(measure([values[row]], histograms=True).to_bytes()) for row in order)
    merged, whole = functools.reduce(Statistics.merged, parts), measure([values], histograms=True)
    for method in ("minmax", "percentile", "mse"):
        assert repr(merged.range(0, method, 90)) == repr(whole.range(0, method, 90))


def test_percentile_agrees_with_numpy_to_a_bin():
    values = np.random.default_rng(0).standard_normal(100_000, np.float32)
    span = measure([values], histograms=True).range(0, "percentile", 99).span(8)
    assert span == pytest.approx(np.percentile(values, [1, 99]), rel=0.017)


def test_mse_clips_long_tails_at_8_bits_and_keeps_them_at_16():
    values = np.random.default_rng(0).laplace(size=2_000_000).astype(np.float32)
    found = measure([values], histograms=True).range(0, "mse", 100)
    clipped, whole = (
        sqnr_db(values, covering(*span, 8).rounded(values)) for span in (found.span(8), found.seen)
    )
    assert clipped > whole + 1
    assert found.span(16) == pytest.approx(found.seen)
