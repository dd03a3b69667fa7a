import numpy as np
import onnx

from htpflow.model.runtime import open_session, seeded_inputs
from tests.support.onnx_text import model_of


def test_weights_load_through_links_into_another_folder(tmp_path):
    model = model_of("(float[1,32] x) => (float[1,32] y) { t = MatMul(x, w)  y = Relu(t) }", w=(32, 32))
    feeds, weight = seeded_inputs(model), onnx.numpy_helper.to_array(model.graph.initializer[0])
    (tmp_path / "work").mkdir()
    onnx.save(model, tmp_path / "work/model.onnx", save_as_external_data=True, location="w.bin")
    (tmp_path / "work/w.bin").rename(tmp_path / "blob")
    (tmp_path / "work/w.bin").symlink_to(tmp_path / "blob")
    before = model.SerializeToString()
    _, t = open_session(model, tmp_path / "work", extra_outputs=["t", "y"]).run(None, feeds)
    np.testing.assert_allclose(t, feeds["x"] @ weight, atol=1e-5)
    assert model.SerializeToString() == before


def test_seeded_integers_are_valid_ids_and_masks():
    text = """(int64[1,64] ids, int64[1,64] types, int64[1,8] attention_mask) => (float[1,64,4] y) {
        flat = Cast<to=6>(ids)  a = Gather(words, flat)  b = Gather(kinds, types)  y = Add(a, b) }"""
    model = model_of(text, words=(50, 4), kinds=(2, 4))
    sample = seeded_inputs(model)
    assert 2 < sample["ids"].max() < 50
    assert set(sample["types"].ravel()) == {0, 1}
    assert sample["attention_mask"].tolist() == [[1] * 6 + [0] * 2]
    np.testing.assert_array_equal(sample["ids"], seeded_inputs(model)["ids"])
