"""What the QuantGraph and the stages around it promise every pass."""

import numpy as np
import onnx
import pytest

from htpflow.model.runtime import open_session
from htpflow.model.sqnr import sqnr_db
from htpflow.quantization.encoding import FLOAT, covering, covering_weight
from htpflow.quantization.formats.stored import read_stored, write_stored
from htpflow.quantization.lpbq import moved_to_grid
from tests.support.quantizing import Build, model, save

IMAGE = "float[1,4,6,6]"
W8A16 = {"calibration": "calib.npz", "precision": "w8a16"}


def test_a_node_that_serves_an_added_node_is_reported_as_the_users(project):
    save(project, model(f"({IMAGE} x) => ({IMAGE} y) {{ y = PRelu(x, s) }}", s=(4, 1, 1)))
    facts = Build(project, encodings=W8A16, io={"layout": "channel_last", "dtype": "float"}).facts
    assert set(facts["passes"]) == {"prelu_on_rows", "channels_last_io", "float_io"}
    assert set(facts["added_nodes"].values()) == {"prelu_y"}


def test_a_pass_never_overwrites_a_users_constant(project):
    text = f'({IMAGE} x) => ({IMAGE} y) {{ p = PRelu(x, s)  y = Add(p, "prelu_p/slope") }}'
    source = model(text, s=(4, 1, 1), **{"prelu_p/slope": np.arange(6, dtype=np.float32)})
    x = save(project, source)["x"][0]
    build = Build(project, encodings=W8A16)
    assert build.facts["passes"] == {"prelu_on_rows": 1}
    assert sqnr_db(open_session(source).run(None, {"x": x})[0], build.oracle(x=x)) > 60


def test_a_cubic_resize_has_a_range_of_its_own(project):
    text = f'({IMAGE} x) => (float[1,4,12,12] y) {{ y = Resize<mode="cubic">(x, , scales) }}'
    source = model(text, scales=np.float32([1, 1, 2, 2]))
    x = save(project, source, x=np.random.default_rng(0).integers(0, 2, (1, 1, 4, 6, 6)).astype("f4"))["x"][0]
    [exact] = open_session(source).run(None, {"x": x})
    assert exact.max() > 1.1
    assert sqnr_db(exact, Build(project, encodings=W8A16).oracle(x=x)) > 60


def test_the_overrides_file_has_the_bits_that_are_compiled(project):
    text = "(float[4,8] x, float[4,8] g) => (float[4,8] y) { m = Mul(x, g)  y = Mul(m, g) }"
    save(project, model(text))
    build = Build(project, encodings={**W8A16, "overrides": {"m": {"bits": 8}}})
    assert build.entries["m"]["bw"] == 16
    assert build.checks(build.encodings)["rewrites"].data["counts"] == {"widen_between_products": 1}
    assert not build.facts["conversions"]


def test_the_overrides_file_has_the_block_scales_that_are_compiled(project):
    save(project, model("(float[4,64] x) => (float[4,8] y) { y = MatMul(x, w) }", w=(64, 8)))
    blocks = {"precision": "w4a16", "granularity": "per_block", "block_size": 32}
    build = Build(project, encodings=W8A16 | blocks)
    entry = build.entries["w"]
    [compiled] = (
        onnx.numpy_helper.to_array(each) for each in build.qdq.graph.initializer if each.name == "w/scale"
    )
    listed = np.reshape(entry["per_block_int_scale"], (8, 2)) * np.reshape(entry["scale"], (8, 1))
    np.testing.assert_allclose(listed, compiled.T, rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_encodings_pass_between_stages_exactly(tmp_path, axis):
    square = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    encodings = {
        "float": FLOAT,
        "tensor": covering(-1, 2, 16),
        "channels": covering_weight(square, 8, axis),
        "blocks": moved_to_grid(covering_weight(square, 4, axis, 32)),
    }
    write_stored(tmp_path / "encodings.npz", encodings)
    read = read_stored(tmp_path / "encodings.npz")
    assert read == encodings
    assert np.array_equal(read["blocks"].quantize(square), encodings["blocks"].quantize(square))
