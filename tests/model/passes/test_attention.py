import numpy as np
import pytest

from htpflow.model.runtime import seeded_inputs
from tests.support.onnx_text import prepared_text

QKV = "float[2,4,16] q, float[2,4,16] k, float[2,4,16] v"


def attention(q, k, v):
    """For [tokens, heads, size]."""
    scores = np.exp(np.einsum("qhd,khd->hqk", q, k) / np.sqrt(q.shape[-1]))
    return np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v).reshape(len(q), -1)


@pytest.mark.parametrize(
    ("inputs", "attributes", "rest"),
    [
        ("", "", ""),
        ("", ", scale=0.5, unidirectional=1", ", b"),
        (", int32[2,4] mask", "", ', "", mask'),
        (", int32[2,4,4] mask, float[1,2,4,4] bias", "", ', "", mask, bias'),
    ],
)
def test_multi_head_attention_becomes_standard(inputs, attributes, rest):
    text = f"""({QKV}{inputs}) => (float[2,4,16] y) {{
        y = ms.MultiHeadAttention<num_heads=2{attributes}>(q, k, v{rest}) }}"""
    prepared_text(text, b=(48,)).assert_fired("multi_head_attention")


def test_multi_head_attention_masks_by_lengths():
    text = f'({QKV}) => (float[2,4,16] y) {{ y = ms.MultiHeadAttention<num_heads=2>(q, k, v, "", n) }}'
    prepared_text(text, n=np.int32([2, 3])).assert_fired("multi_head_attention")


def test_multi_head_attention_extends_its_past():
    text = f"""({QKV}, float[2,2,3,8] pk, float[2,2,3,8] pv)
        => (float[2,4,16] y, float[2,2,7,8] nk, float[2,2,7,8] nv) {{
        y, nk, nv = ms.MultiHeadAttention<num_heads=2, unidirectional=1>(q, k, v, "", "", "", pk, pv) }}"""
    prepared_text(text).assert_fired("multi_head_attention")


def test_packed_qkv_is_unpacked():
    result = prepared_text(
        "(float[1,4,2,3,8] x) => (float[1,4,16] y) { y = ms.MultiHeadAttention<num_heads=2>(x) }"
    )
    x = seeded_inputs(result.model)["x"]
    np.testing.assert_allclose(result.run(x=x)[0][0], attention(*x[0].transpose(2, 0, 1, 3)), atol=1e-5)
    assert result.checks["standard-ops"].status == "pass"


def test_multi_head_attention_with_a_shared_buffer_stays():
    text = f"""({QKV}, float[2,2,8,8] pk, float[2,2,8,8] pv, int32[1] n) => (float[2,4,16] y) {{
        y = ms.MultiHeadAttention<num_heads=2>(q, k, v, "", "", "", pk, pv, n) }}"""
    result = prepared_text(text).assert_abstained("multi_head_attention")
    assert "share one buffer" in result.checks["standard-ops"].message


def packed_sequences(bias):
    text = f"""(float[5,2,3,8] x, int32[2,3] offsets, int32[3] starts) => (float[5,16] y) {{
        y = ms.PackedMultiHeadAttention<num_heads=2>(x, "", "", {bias}, offsets, starts) }}"""
    return prepared_text(text, b=(48,))


def test_packed_sequences_attend_only_to_themselves_and_the_gate_admits_it_could_not_check():
    result = packed_sequences('""')
    x = seeded_inputs(result.model)["x"]
    expected = np.concatenate([attention(*part.transpose(2, 0, 1, 3)) for part in (x[:2], x[2:])])
    np.testing.assert_allclose(result.run(x=x, starts=np.int32([0, 2, 5]))[0], expected, atol=1e-5)
    assert result.checks["equal-to-source"].status == "warn"


def test_packed_sequences_with_a_bias_stay():
    packed_sequences("b").assert_abstained("packed_attention")


def projected(attributes):
    text = f"""(float[2,4,16] x, int32[2,4] mask) => (float[2,4,16] y) {{
        y = ms.Attention<num_heads=2{attributes}>(x, w, b, mask) }}"""
    return prepared_text(text, w=(16, 48), b=(48,))


@pytest.mark.parametrize("attributes", ["", ", unidirectional=1"])
def test_attention_with_its_own_projection_becomes_standard(attributes):
    projected(attributes).assert_fired("projected_attention")


def test_attention_with_its_own_rotary_stays():
    projected(", do_rotary=1").assert_abstained("projected_attention")


def rotary(shape, attributes, positions="[2,3]", columns=4):
    text = f"""(float{shape} x, int64{positions} p) => (float{shape} y) {{
        y = ms.RotaryEmbedding<{attributes}>(x, p, c, s) }}"""
    return prepared_text(text, c=(9, columns), s=(9, columns))


@pytest.mark.parametrize("shape", ["[2,3,16]", "[2,2,3,8]"])
@pytest.mark.parametrize(
    ("attributes", "positions", "columns"),
    [
        ("interleaved=0", "[2,3]", 4),
        ("interleaved=1", "[1]", 4),
        ("interleaved=1, num_heads=2, rotary_embedding_dim=4", "[2,3]", 2),
    ],
)
def test_rotary_embedding_becomes_standard(shape, attributes, positions, columns):
    result = rotary(shape, attributes, positions, columns)
    result.assert_fired("rotary_embedding", p=np.array([4] if positions == "[1]" else [[0, 1, 2], [5, 6, 8]]))


def test_rotary_embedding_over_packed_batches_stays():
    rotary("[2,3,16]", "is_packed_batching=1").assert_abstained("rotary_embedding")
