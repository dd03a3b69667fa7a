import numpy as np
import pytest

from tests.support.onnx_text import prepared_text


def attention(steps, name):
    text = f"""(float[2,4,4] x, float[1,4,4] {name}) => (float[2,4,4] y) {{
        s = MatMul(x, x)  {steps}  y = Softmax(t) }}"""
    return prepared_text(text, one=1.0, big=-1e4, axes=np.array([0]))


@pytest.mark.parametrize(
    ("steps", "name"), [("t = Add(s, m)", "m"), ("u = Squeeze(mask, axes)  t = Add(u, x)", "mask")]
)
def test_an_additive_mask_is_read_through_one_clip(steps, name):
    causal = np.triu(np.full((1, 4, 4), -np.inf, np.float32), 1)
    result = attention(steps, name).assert_fired("mask_inputs", **{name: causal})
    assert [node.op_type for node in result.model.graph.node if name in node.input] == ["Clip"]


@pytest.mark.parametrize(
    ("steps", "name"),
    [("i = Sub(one, mask)  m = Mul(i, big)  t = Add(s, m)", "mask"), ("t = Add(x, prior)", "prior")],
)
def test_flags_and_logits_are_not_clipped(steps, name):
    attention(steps, name).assert_abstained("mask_inputs")
