import numpy as np
import onnx
import pytest

from htpflow.model import stream
from htpflow.model.tensors import from_array, without_data
from tests.support.accuracy import normal
from tests.support.onnx_text import model_of

# Lengths on both sides of where a varint gains a byte, and an array that is not contiguous.
ARRAYS = {f"w{size}": np.arange(size).astype(np.int8) for size in (1, 127, 128, 16383, 16384)}
ARRAYS["turned"] = normal(30, 20).T


@pytest.mark.parametrize("is_large", [False, True])
def test_a_streamed_model_is_the_one_that_protobuf_would_write(tmp_path, monkeypatch, is_large):
    monkeypatch.setattr(stream, "MAX_INLINE_BYTES", 1000 if is_large else 10**6)
    model, expected = (model_of("(float[2] x) => (float[2] y) { y = Add(x, b) }", b=(2,)) for _ in "ab")
    weights = {}
    for name, array in ARRAYS.items():
        expected.graph.initializer.append(from_array(name, array))
        tensor, weights[name] = without_data(name, array)
        model.graph.initializer.append(tensor)
    stream.stream_model(model, weights, tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx.data").exists() == is_large
    found = onnx.load(tmp_path / "model.onnx")
    for tensor in found.graph.initializer:
        tensor.ClearField("data_location")
    assert found == expected
