from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from htpflow.model import tensors
from htpflow.model.tensors import append_external, write_model

# Their lengths take one, two and three bytes in protobuf's wire format.
WEIGHTS = {f"w{size}": np.arange(size).astype(np.uint8) for size in (0, 127, 128, 1025, 16_384)}


def model_of(initializers):
    graph = helper.make_graph([helper.make_node("Identity", ["w0"], ["y"])], "g", [], [], initializers)
    return helper.make_model(graph)


def whole():
    return model_of([numpy_helper.from_array(values, name) for name, values in WEIGHTS.items()])


def test_weights_written_from_their_arrays_read_back_as_protobuf_would_write_them(tmp_path):
    bare = whole()
    for tensor in bare.graph.initializer[:-1]:
        tensor.ClearField("raw_data")
    write_model(bare, tmp_path / "m.onnx", weights=dict(list(WEIGHTS.items())[:-1]))
    assert onnx.load(tmp_path / "m.onnx") == whole()


@pytest.mark.parametrize(
    ("spilled", "renamed"), [([3, 4], True), ([4, 3], False), ([3], False), ([3, 4, 2], False), ([], False)]
)
def test_a_scratch_file_is_renamed_only_if_that_gives_the_same_bytes(tmp_path, monkeypatch, spilled, renamed):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tensors, "MAX_INLINE_BYTES", 0)
    Path("plain").mkdir()
    write_model(whole(), Path("plain/m.onnx"))
    model, scratch = whole(), Path("scratch")
    scratch.touch()
    for tensor in (model.graph.initializer[index] for index in spilled):
        append_external(tensor, tensor.raw_data, scratch, "scratch")
    write_model(model, Path("m.onnx"), scratch=scratch)
    assert scratch.exists() != renamed
    for name in ("m.onnx", "m.onnx.data"):
        assert Path(name).read_bytes() == Path("plain", name).read_bytes()
