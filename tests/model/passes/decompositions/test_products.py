"""Einsum, the Fourier transforms, and the forms of layers."""

import numpy as np
import pytest

from tests.support.decomposing import decomposed, ints, left_alone

SIZES = {"a": 2, "b": 3, "c": 4, "d": 5, "e": 2, "f": 3, "U": 1}


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("abc,acd->abd", "abc acd"),
        ("abcd,aecd->acbe", "abcd aecd"),
        ("ab,cd", "ab cd"),
        ("b,b", "b b"),
        ("ba", "ba"),
        ("aab->ba", "aab"),
        ("bb", "bb"),
        ("abc,bd->a", "abc bd"),
        ("ab,ab,bc,cd->da", "ab ab bc cd"),
        ("...bc,...cd", "aUbc Uecd"),
        ("a...c, ac -> ...a", "abdc Uc"),
        ("abcdef,df->fabce", "abcdef df"),
    ],
)
def test_einsum_of_any_equation(equation, shapes):
    names = {f"x{index}": [SIZES[label] for label in each] for index, each in enumerate(shapes.split())}
    inputs = ", ".join(f"float{dims} {name}" for name, dims in names.items())
    if len(shapes.split()[0]) > 5:  # Rank 6 is allowed only inside the graph.
        inputs, first = inputs.replace(str(names["x0"]) + " x0", "[720] flat"), "x0 = Reshape(flat, dims)"
    else:
        first = ""
    body = f'{first} y = Einsum<equation="{equation}">({", ".join(names)})'
    assert "Einsum" not in decomposed("einsum", inputs, body, dims=ints(*names["x0"])).ops


def test_a_constant_operand_of_einsum_becomes_a_weight():
    result = decomposed("einsum", "float[2,3,4] x", 'y = Einsum<equation="dc,abc->abd">(w, x)', w=(5, 4))
    [product] = (node for node in result.model.graph.node if node.op_type == "MatMul")
    assert result.weights[product.input[1]].shape == (4, 5)


@pytest.mark.parametrize(
    ("parts", "call"),
    [
        (1, "DFT<onesided=1>(x)"),
        (1, 'DFT(x, "", axis)'),
        (2, "DFT(x, length, axis)"),
        (2, "DFT<inverse=1>(x)"),
    ],
)
def test_dft(parts, call):
    decomposed("fourier", f"float[2,6,4,{parts}] x", f"y = {call}", length=np.int64(8), axis=np.int64(1))


@pytest.mark.parametrize(
    ("hop", "call"), [(4, "(x, hop, w)"), (5, '<onesided=0>(x, hop, "", n)'), (20, "(x, hop, w)")]
)
def test_stft(hop, call):
    decomposed("fourier", "float[2,57,1] x", f"y = STFT{call}", hop=np.int64(hop), n=np.int64(16), w=(16,))


def test_a_dilated_conv_transpose_keeps_its_weights_name():
    body = "y = ConvTranspose<dilations=[2,3], strides=[2,1], pads=[1,0,0,1]>(x, w)"
    assert decomposed("layers", "float[1,2,4,4] x", body, w=(2, 3, 3, 2)).weights["w"].shape == (2, 3, 5, 4)


@pytest.mark.parametrize(
    ("inputs", "call"),
    [
        ("float[3,4] x", "Gemm(x, w, rows)"),
        ("float[3,4] x, float[5] b", "Gemm(x, w, b)"),
        ("float[4,3] x, float[4,5] v", "Gemm<alpha=0.5, beta=2.0, transA=1>(x, v, rows)"),
        ("float[1,2,6] x, float[3] b", "Conv(x, k, b)"),
    ],
)
def test_a_bias_that_no_kernel_takes_is_added_afterwards(inputs, call):
    assert decomposed("layers", inputs, f"y = {call}", w=(4, 5), rows=(3, 5), k=(3, 2, 3)).ops[-1] == "Add"


def test_an_ordinary_gemm_is_left_alone():
    left_alone("layers", "float[3,4] x", "y = Gemm(x, w, b)", w=(4, 5), b=(1, 5))


@pytest.mark.parametrize(
    ("x", "attributes"), [("1,2,3,8", "interleaved=1"), ("1,3,24", "num_heads=2, rotary_embedding_dim=8")]
)
def test_rotary_embedding(x, attributes):
    body = f"y = RotaryEmbedding<{attributes}>(x, cos, sin, at)"
    decomposed("layers", f"float[{x}] x, int64[1,3] at", body, opset=23, cos=(9, 4), sin=(9, 4))
