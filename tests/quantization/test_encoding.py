from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from htpflow.quantization.encoding import covering, covering_weight
from htpflow.quantization.graph_io import from_native, to_native
from htpflow.quantization.lpbq import is_on_grid, moved_to_grid, raised_to_grid

matrices = arrays(np.float32, (4, 8), elements=st.floats(-1e6, 1e6, width=32))
widths = st.sampled_from([4, 8, 16])


@given(matrices, widths, st.booleans())
def test_a_round_trip_is_within_half_a_step_and_keeps_zero(values, bits, symmetric):
    encoding = covering(values.min(), values.max(), bits, symmetric=symmetric)
    assert np.abs(encoding.rounded(values) - values).max() <= 0.52 * encoding.scale
    assert encoding.rounded(np.zeros(1, np.float32)) == 0


@given(matrices, widths, st.sampled_from([0, 1]), st.sampled_from([None, 2]), st.booleans())
def test_each_channel_and_block_is_rounded_by_its_own_scale(values, bits, axis, block_size, signed):
    encoding = replace(covering_weight(values, bits, axis, block_size), signed=signed)
    errors = np.moveaxis(np.abs(encoding.rounded(values) - values), axis, 0)
    assert (errors.reshape(*encoding.scale.shape, -1).max(axis=-1) <= 0.52 * encoding.scale).all()


@given(matrices)
def test_widening_loses_nothing(values):
    narrow = covering(values.min(), values.max(), 8)
    steps = narrow.widened(16).quantize(narrow.rounded(values))
    assert (steps == narrow.quantize(values).astype(np.uint16) * 257).all()


def test_a_weight_larger_than_one_chunk_is_quantized_like_a_small_one():
    values = np.random.default_rng(0).standard_normal((700, 400), np.float32)
    for axis in (0, 1):
        encoding = replace(covering_weight(values, 8, axis), signed=True)
        assert (encoding.quantize(values) == np.rint(values / np.expand_dims(encoding.scale, 1 - axis))).all()


@given(matrices)
def test_block_scales_reach_the_grid_and_then_stay(values):
    encoding = covering_weight(values, 4, 0, 2)
    raised = raised_to_grid(encoding)
    assert is_on_grid(raised)
    assert is_on_grid(moved_to_grid(encoding))
    assert (raised.scale >= encoding.scale * (1 - 1e-6)).all()
    assert moved_to_grid(raised) == raised


def test_a_channel_last_entry_turns_and_quantizes_both_ways():
    values = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4) - 4
    entry = {"dtype": "uint8", "shape": [1, 3, 4, 2], "layout": "channel_last", "scale": 0.5, "offset": -8}
    native = to_native(values, entry)
    assert native[0, 0, 0].tolist() == [0, 24]
    assert (from_native(native.ravel(), entry) == values).all()
