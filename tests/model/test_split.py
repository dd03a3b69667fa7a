import numpy as np
import onnx
import pytest

from htpflow.errors import InputError
from htpflow.model.runtime import open_session, seeded_inputs
from htpflow.model.split import Splitter, write_parts
from tests.support.decoder import decoder, decoder_dims
from tests.support.onnx_text import prepared, prepared_text


def chain(layers=8, edit=None):
    steps = " ".join(f"m{n} = MatMul(t{n}, w{n})  t{n + 1} = Tanh(m{n})" for n in range(layers))
    weights = {f"w{n}": np.full((16, 16), 0.1 * n + (n == edit), np.float32) for n in range(layers)}
    return prepared_text(f"(float[1,16] t0) => (float[1,16] t{layers}) {{ {steps} }}", **weights).model


def into(model, count):
    splitter = Splitter(model)
    return splitter.parts(splitter.into_parts(count))


def at(model, *cuts):
    splitter = Splitter(model)
    return splitter.parts(splitter.at_tensors(cuts))


def names(values):
    return [value.name for value in values]


def assert_chained_equal(model, parts):
    values = seeded_inputs(model)
    expected = open_session(model).run(None, values)
    for part in parts:
        onnx.checker.check_model(part, full_check=True)
        results = open_session(part).run(None, {name: values[name] for name in names(part.graph.input)})
        values |= zip(names(part.graph.output), results, strict=True)
    for name, want in zip(names(model.graph.output), expected, strict=True):
        np.testing.assert_array_equal(values[name], want)


@pytest.fixture(scope="module")
def llm():
    return prepared(decoder(layers=4), decoder_dims(4, 16)).model


@pytest.mark.parametrize("count", [1, 2, 4, 8])
def test_parts_hold_equal_weight_and_keep_activations_with_their_layer(count):
    parts = into(model := chain(), count)
    assert [len(part.graph.initializer) for part in parts] == [8 // count] * count
    assert {part.graph.node[-1].op_type for part in parts} == {"Tanh"}
    assert_chained_equal(model, parts)


def test_an_edited_weight_changes_the_bytes_of_one_part(tmp_path):
    written = []
    for edit in (None, 5):
        paths = [tmp_path / f"{edit}/{n}/model.onnx" for n in range(8)]
        write_parts(into(chain(edit=edit), 8), paths)
        written.append([path.read_bytes() for path in paths])
    assert [n for n in range(8) if written[0][n] != written[1][n]] == [5]


def test_a_decoder_is_cut_outside_attention_and_its_mask_is_computed_once(llm):
    parts = into(llm, 4)
    assert_chained_equal(llm, parts)
    for part in parts[1:]:
        assert "attention_mask" not in names(part.graph.input)
        assert not any("scores" in name for name in names(part.graph.input))


def test_a_cut_at_named_tensors_carries_whatever_else_crosses(llm):
    parts = at(llm, ["/model/layers.1/norm/output_3"], ["/model/layers.3/norm/output_3"])
    assert_chained_equal(llm, parts)
    assert "present.0.key" in names(parts[0].graph.output)
    assert any(
        "mask" in name for name in set(names(parts[0].graph.output)) & set(names(parts[2].graph.input))
    )


def test_a_shared_quantized_weight_is_copied_and_never_crosses_a_cut():
    text = (
        "(float[1,4] x) => (float[1,4] y) { w = DequantizeLinear(q, s)  a = MatMul(x, w)  y = MatMul(a, w) }"
    )
    model = prepared_text(text, q=np.eye(4, dtype=np.int8), s=0.5).model
    parts = at(model, ["a"])
    assert [names(part.graph.input) for part in parts] == [["x"], ["a"]]
    assert_chained_equal(model, parts)


@pytest.mark.parametrize(
    ("cuts", "message"),
    [
        ([["t22"]], "Did you mean 't2'"),
        ([["w1"]], "or a weight"),
        ([["t4"], ["t2"]], "in order"),
        ([["t8"]], "Cut earlier"),
    ],
)
def test_a_bad_cut_is_an_input_error(cuts, message):
    with pytest.raises(InputError, match=message):
        at(chain(), *cuts)


def test_another_graph_follows_the_plan_as_far_as_its_own_order_allows():
    splitter = Splitter(model := chain(3))
    first, _, second, _, third, _ = names(model.graph.node)
    assert splitter.like({first: 0, second: 1, third: 0}, 2) == [[0, 1], [2, 3, 4, 5]]
    with pytest.raises(InputError, match="nothing to compute in part 1"):
        splitter.like({first: 1}, 2)


def test_more_parts_than_weights_is_an_input_error():
    with pytest.raises(InputError, match="allow 8 parts"):
        into(chain(), 9)
