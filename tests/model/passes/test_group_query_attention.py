import numpy as np
import pytest

from htpflow.errors import InputError
from htpflow.model.runtime import open_session
from tests.support.decoder import HEAD_SIZE, KV_HEADS, Conversation, decoder, decoder_dims
from tests.support.onnx_text import prepared, prepared_text


def source_logits(source, tokens):
    empty = {each.name: np.zeros((1, KV_HEADS, 0, HEAD_SIZE), np.float32) for each in source.graph.input[2:]}
    feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
    return open_session(source).run(["logits"], feeds | empty)[0][0]


@pytest.mark.parametrize(
    "attention", [{}, {"rotary_interleaved": 1, "softcap": 2.0}, {"local_window_size": 3}, {"do_rotary": 0}]
)
def test_padded_prefills_then_decode_give_the_sources_logits(attention):
    source = decoder(**attention)
    graphs = [prepared(source, decoder_dims(length, 16)) for length in (4, 1)]
    for graph in graphs:
        ones = np.ones((1, 16), np.int64)
        graph.assert_fired("group_query_attention", 2, attention_mask=ones)
    prefill, decode = (open_session(graph.model) for graph in graphs)
    tokens = np.random.default_rng(0).integers(0, 96, 16).tolist()
    host = Conversation(graphs[0].evidence["kv"])
    logits = [host.feed(prefill, tokens[:4]), host.feed(prefill, tokens[4:7])]
    logits += [host.feed(decode, [token]) for token in tokens[7:]]
    np.testing.assert_allclose(np.concatenate(logits), source_logits(source, tokens), atol=1e-4)


def test_graphs_agree_on_weights_and_on_what_a_name_means():
    prefill, decode = (prepared(decoder(), decoder_dims(length, 16)) for length in (4, 1))
    for name, weight in decode.weights.items():
        if weight.dtype == np.float32:
            np.testing.assert_array_equal(weight, prefill.weights[name])
    makers = [{node.output[0]: node.op_type for node in each.model.graph.node} for each in (prefill, decode)]
    assert makers[1].items() <= makers[0].items()
    assert decode.evidence["kv"] == {
        f"past_key_values.{n}.{kind}": f"present.{n}.{kind}" for n in (0, 1) for kind in ("key", "value")
    }


SEPARATE = """(float[1,4,32] q, float[1,4,16] k, float[1,4,16] v, int32[1,4] mask, int32[1] given)
    => (float[1,4,32] y, float[1,2,4,8] nk, float[1,2,4,8] nv) {{
    count = ReduceSum<keepdims=0>(mask, axes)  last = Sub(count, one)
    y, nk, nv = ms.GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, k, v, "", "", {lengths}, total) }}"""
CONSTANTS = {"axes": np.array([1]), "one": np.int32(1), "total": np.int32(4)}


def test_separate_inputs_without_a_past():
    result = prepared_text(SEPARATE.format(lengths="last"), **CONSTANTS)
    result.assert_fired("group_query_attention", mask=np.ones((1, 4), np.int32))


def test_lengths_that_come_from_no_mask_are_explained():
    result = prepared_text(SEPARATE.format(lengths="given"), **CONSTANTS)
    assert "attention mask" in result.assert_abstained("group_query_attention").checks["standard-ops"].message


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        (decoder_dims(4, 16) | {"past_sequence_length": 16}, "their sum, 20"),
        (decoder_dims(1, 65), "only 64 positions"),
    ],
)
def test_a_cache_that_cannot_work_is_an_input_error(dims, message):
    with pytest.raises(InputError, match=message):
        prepared(decoder(), dims)
