"""Scatters, pads, pools and resampling."""

import numpy as np
import pytest

from tests.support.decomposing import decomposed, floats, ints, left_alone
from tests.support.onnx_text import model_of, prepared

IMAGE, VOLUME = "float[1,2,7,8] x", "float[1,2,4,5,6] x"


@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
@pytest.mark.parametrize("computed", [False, True])
def test_scatter_nd(reduction, computed):
    indices = {"i": ints([0, 1], [-1, -1], [1, 0] if reduction == "none" else [0, 1])}
    inputs = "float[2,4,3] x, float[3,3] u" + (", int64[3,2] i" if computed else "")
    body = f'y = ScatterND<reduction="{reduction}">(x, i, u)'
    decomposed("indexing", inputs, body, **({"feeds": indices} if computed else indices))


@pytest.mark.parametrize("computed", [False, True])
def test_scatter_elements_adds_repeated_indices(computed):
    indices = {"i": ints([0, -1, 0], [2, 2, 2])}
    inputs = "float[3,4] x, float[2,3] u" + (", int64[2,3] i" if computed else "")
    body = 'y = ScatterElements<axis=1, reduction="add">(x, i, u)'
    decomposed("indexing", inputs, body, **({"feeds": indices} if computed else indices))


def test_a_slice_at_a_computed_position_is_a_gather():
    text = "(float[2,9] x, int64[1] s) => (float[2,3] y) { e = Add(s, n) y = Slice(x, s, e, one) }"
    prepared(model_of(text, n=ints(3), one=ints(1))).assert_fired("indexing", s=ints(-5))


def test_assigning_to_a_slice_needs_no_gather():
    result = decomposed("indexing", "float[9,3] x, float[2,3] u", "y = ScatterND(x, i, u)", i=ints([4], [5]))
    assert set(result.ops) == {"Concat", "Slice"}


@pytest.mark.parametrize(("mode", "starts"), [("linear", ints(0, 3)), ("circular", ints(4, 7))])
def test_tensor_scatter(mode, starts):
    inputs, body = (
        "float[2,2,5,3] x, float[2,2,2,3] u, int64[2] at",
        f'y = TensorScatter<mode="{mode}">(x, u, at)',
    )
    decomposed("indexing", inputs, body, opset=24, feeds={"at": starts})


@pytest.mark.parametrize(
    ("inputs", "call", "feeds"),
    [
        ("int64[2,2] i", "OneHot<axis=1>(i, four, values)", {"i": ints([0, -1], [3, 9])}),
        (IMAGE, "Trilu<upper=0>(x, one)", {}),
        ("bool[3,4] x", "Trilu(x)", {}),
        ("float[4,2,3] x, int64[2] n", "ReverseSequence(x, n)", {"n": ints(4, 2)}),
        ("float[2,4] x, int64[2] n", "ReverseSequence<batch_axis=0, time_axis=1>(x, n)", {"n": ints(1, 3)}),
        ("float[2,12,15] x", "Col2Im<strides=[2,1], pads=[1,1,1,1], dilations=[1,2]>(x, size, block)", {}),
    ],
)
def test_other_indexing(inputs, call, feeds):
    constants = {"four": np.int64(4), "one": np.int64(1), "size": ints(5, 7), "block": ints(2, 3)}
    decomposed("indexing", inputs, f"y = {call}", feeds=feeds, values=floats(-1, 3), **constants)


@pytest.mark.parametrize(
    ("inputs", "call"),
    [
        (IMAGE, 'Pad<mode="wrap">(x, pads, "", axes)'),
        (IMAGE, 'Pad(x, crops, "", axes)'),
        (f"{IMAGE}, float fill", "Pad(x, crops, fill, axes)"),
        (VOLUME, 'Pad<mode="reflect">(x, pads, "", axes)'),
        (VOLUME, 'Pad<mode="edge">(x, pads, "", axes)'),
        ("int64[1,2,3] x", 'Pad(x, crops, "", axes)'),
    ],
)
def test_pad(inputs, call):
    decomposed(
        "padding", inputs, f"y = {call}", pads=ints(1, 2, 0, 3), crops=ints(-1, 2, 1, -1), axes=ints(-2, -1)
    )


@pytest.mark.parametrize(
    ("inputs", "call"),
    [
        (IMAGE, "AveragePool<kernel_shape=[3,3], pads=[2,2,1,1]>"),
        (IMAGE, "AveragePool<kernel_shape=[2,3], dilations=[2,2], pads=[1,1,0,2]>"),
        (
            IMAGE,
            "AveragePool<kernel_shape=[3,3],strides=[2,2],pads=[1,1,1,1],ceil_mode=1,count_include_pad=1>",
        ),
        (IMAGE, "MaxPool<kernel_shape=[2,3], dilations=[2,2], strides=[1,2], pads=[1,1,1,1], ceil_mode=1>"),
        (VOLUME, "MaxPool<kernel_shape=[3,2,3], strides=[2,1,2], pads=[1,0,1,1,1,1]>"),
        (VOLUME, "GlobalMaxPool"),
        (IMAGE, "MaxPool<kernel_shape=[1,1], strides=[2,2], ceil_mode=1>"),
        (VOLUME, "AveragePool<kernel_shape=[2,2,2], dilations=[2,1,2]>"),
        ("float[1,1,5,5] x", "AveragePool<kernel_shape=[5,5], pads=[2,2,2,2]>"),
        (IMAGE, 'LpPool<kernel_shape=[2,2], auto_pad="SAME_LOWER", p=3>'),
        (IMAGE, "LpPool<kernel_shape=[3,3], strides=[2,2]>"),
        (IMAGE, "GlobalLpPool"),
    ],
)
def test_pools(inputs, call):
    decomposed("pooling", inputs, f"y = {call}(x)")


def test_a_pool_with_indices_and_its_unpool():
    window = "kernel_shape=[3,2], strides=[3,2], pads=[1,0,1,0]"
    result = decomposed("pooling", IMAGE, f"p, i = MaxPool<{window}>(x) y = MaxUnpool<{window}>(p, i)", "y,i")
    assert "MaxUnpool" not in result.ops


def test_padding_with_minus_infinity_goes_into_the_max_pool():
    body = "p = Pad(x, pads, fill) y = MaxPool<kernel_shape=[3,3], strides=[2,2]>(p)"
    assert decomposed("pooling", IMAGE, body, pads=ints(0, 0, 0, 1, 0, 0, 2, 1), fill=-np.inf).ops == [
        "MaxPool"
    ]


@pytest.mark.parametrize("op", ["AveragePool", "MaxPool"])
def test_ordinary_pools_are_left_alone(op):
    left_alone("pooling", IMAGE, f"y = {op}<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)")


def resize(attributes):
    return f"y = Resize<{attributes.replace('mapping', 'coordinate_transformation_mode')}>(x, roi, scales)"


@pytest.mark.parametrize(
    ("attributes", "scales"),
    [
        ('nearest_mode="floor"', (1, 1, 3, 3)),
        ('mapping="asymmetric"', (1, 1, 2, 2)),
        ('mapping="asymmetric", nearest_mode="floor"', (1, 1, 1.7, 0.6)),
        ('mode="linear"', (1, 1, 1.7, 0.6)),
        ('mode="linear"', (1, 2, 2, 1)),
        ('mode="linear", mapping="half_pixel_symmetric"', (1, 1, 1.5, 1.5)),
        ('mode="cubic", antialias=1', (1, 1, 0.5, 0.5)),
        ('mode="cubic", exclude_outside=1', (1, 1, 2, 2)),
        ('mode="linear", mapping="tf_crop_and_resize", extrapolation_value=3.0', (1, 1, 1, 1)),
    ],
)
def test_a_resize_that_htp_would_read_otherwise(attributes, scales):
    roi = floats(0, 0, 0, 0, 1, 1, 1, 1) + ("crop" in attributes) * floats(0, 0, 0.3, 0.3, 0, 0, 0.3, 0.3)
    scales = (1, 1, 2, 2) if "crop" in attributes else scales
    decomposed("resampling", IMAGE, resize(attributes), scales=floats(*scales), roi=roi)


@pytest.mark.parametrize(
    "attributes",
    ['mapping="asymmetric", nearest_mode="floor"', 'mode="nearest"', 'mode="linear"', 'mode="cubic"'],
)
def test_an_ordinary_resize_is_left_alone(attributes):
    left_alone("resampling", IMAGE, resize(attributes), scales=floats(1, 1, 2, 2), roi=floats())


@pytest.mark.parametrize(
    ("theta", "size", "corners"), [("2,2,3", (2, 1, 4, 5), 0), ("1,3,4", (1, 1, 2, 3, 4), 1)]
)
def test_affine_grid(theta, size, corners):
    decomposed(
        "resampling", f"float[{theta}] t", f"y = AffineGrid<align_corners={corners}>(t, s)", s=ints(*size)
    )


def test_deform_conv():
    inputs = "float[2,4,5,6] x, float[2,24,3,6] offsets, float[2,12,3,6] m"
    body = "y = DeformConv<group=2, offset_group=2, pads=[1,1,1,1], strides=[2,1], dilations=[1,2]>"
    decomposed("resampling", inputs, f"{body}(x, w, offsets, b, m)", opset=22, w=(6, 2, 3, 2), b=(6,))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resize_whose_aspect_ratio_rounds_a_size_up_keeps_its_scale(mode):
    body = f'y = Resize<mode="{mode}", axes=[2,3], keep_aspect_ratio_policy="not_smaller">(x, "", "", sizes)'
    decomposed("resampling", "float[1,1,2,4] x", body, sizes=ints(1, 3))
