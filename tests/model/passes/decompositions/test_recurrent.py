import numpy as np
import pytest

from tests.support.decomposing import decomposed, source_of
from tests.support.onnx_text import prepared

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
X = "float[4,2,3] x"


def weights(op, directions=1):
    size = GATES[op] * 5
    return {"w": (directions, size, 3), "r": (directions, size, 5), "b": (directions, 2 * size)}


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", 'activations=["Relu", "LeakyRelu"], activation_alpha=[0.3]'),
        ("GRU", "linear_before_reset=0"),
        ("GRU", "linear_before_reset=1, clip=0.7"),
        ("LSTM", "clip=0.7"),
        ("LSTM", "input_forget=1"),
        ("LSTM", 'activations=["HardSigmoid", "Softsign", "Tanh", "Sigmoid", "Tanh", "Relu"], '
                 "activation_alpha=[0.25], activation_beta=[0.4]"),
    ],
)  # fmt: skip
@pytest.mark.parametrize("initial", ["", ', "", h'])
def test_both_directions_unroll(op, attributes, initial):
    body = f'y, last = {op}<hidden_size=5, direction="bidirectional", {attributes}>(x, w, r, b{initial})'
    inputs = f"{X}, float[2,2,5] h" if initial else X
    assert op not in decomposed("recurrent", inputs, body, "y,last", **weights(op, 2)).ops


@pytest.mark.parametrize("direction", ["forward", "reverse"])
@pytest.mark.parametrize("computed", [False, True])
def test_a_short_sequence_keeps_its_last_state(direction, computed):
    body = f'y, h, c = LSTM<hidden_size=5, direction="{direction}">(x, w, r, b, n, h0, c0, p)'
    lengths, constants = {"n": np.int32([2, 4])}, {"h0": (1, 2, 5), "c0": (1, 2, 5), "p": (1, 15)}
    if computed:
        body = f"n = Max(given, one) {body}"
        constants |= {"one": np.int32(1), "feeds": {"given": lengths.pop("n")}}
    inputs = f"{X}, int32[2] given" if computed else X
    decomposed("recurrent", inputs, body, "y,h,c", **lengths, **constants, **weights("LSTM"))


def test_the_inputs_are_projected_once_and_the_steps_share_one_weight():
    result = decomposed("recurrent", X, "y = LSTM<hidden_size=5>(x, w, r)", **weights("LSTM"))
    recurrences = [node.input[1] for node in result.model.graph.node if node.op_type == "MatMul"]
    assert (result.ops.count("Gemm"), len(recurrences), len(set(recurrences))) == (1, 3, 1)


def test_batch_first_equals_time_first():
    """ONNX Runtime has no kernel for this layout."""
    turned = "t = Transpose<perm=[1,0,2]>(x) s, h = GRU<hidden_size=5>(t, w, r, b)"
    turned += " y = Transpose<perm=[2,0,1,3]>(s) last = Transpose<perm=[1,0,2]>(h)"
    source = source_of(X, turned, "y,last", **weights("GRU"))
    expected = prepared(source).run()
    gru = source.graph.node[1]
    gru.input[0], gru.output[:] = "x", ["y", "last"]
    gru.attribute.add(name="layout", i=1, type="INT")
    del source.graph.node[2:], source.graph.node[0]
    for want, got in zip(expected, prepared(source).run(), strict=True):
        np.testing.assert_allclose(got, want, atol=1e-6)


def test_too_many_steps_are_declined_with_the_option_that_allows_them():
    source = source_of(X, "[gru] y = GRU<hidden_size=5>(x, w, r)", **weights("GRU"))
    assert (
        "`recurrent: {max_steps: 4}`"
        in prepared(source, recurrent={"max_steps": 3}).evidence["declined"]["gru"]
    )
    prepared(source, recurrent={"max_steps": 4}).assert_fired("recurrent")
