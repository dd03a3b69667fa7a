"""`init` writes a spec that builds. One workspace serves all tests, since its workers are slow to start."""

import contextlib
import io
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

from htpflow.cli import init, main
from htpflow.engine.store import Store
from htpflow.runs.run import build_in_cache
from htpflow.runs.workspace import Workspace
from htpflow.spec.load import load_specs
from htpflow.stages.verify import verify_stages
from tests.support.accuracy import SHAPE, normal, outlier_model, renamed
from tests.support.onnx_text import model_of
from tests.support.small import samples, small_model, small_project
from tests.support.workers import SharedProcesses

pytestmark = pytest.mark.slow

X = "float[1,8,4,6] x"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("store"))
    with contextlib.closing(Workspace(stream=io.StringIO(), store=store)) as opened:
        opened.executor.processes = SharedProcesses()
        yield opened


@pytest.fixture
def written(workspace, tmp_path, monkeypatch):
    """The spec for a model, with `data` as the calib.npz beside it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(init, "Workspace", lambda **_: contextlib.nullcontext(workspace))

    def write(model, *flags, **data):
        onnx.save(model, "net.onnx")
        if data:
            np.savez("calib.npz", **data)
        assert main(["init", "net.onnx", *flags]) == 0
        return yaml.safe_load(Path("net.yaml").read_bytes())

    return write


def verified(workspace):
    """The outputs of net.yaml on the emulator."""
    [stage] = verify_stages(*load_specs([Path("net.yaml")]))
    results = build_in_cache(workspace, [stage])
    assert [check for result in results.values() for check in result.checks if check.status == "fail"] == []
    return np.load(workspace.store.path(results[stage.name].made.files["outputs.npz"]))


def test_init_writes_a_spec_that_builds_and_never_overwrites(tmp_path):
    project = small_project(tmp_path)
    model = small_model()
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch size"
    onnx.save(model, project / "my model.onnx")
    project.htpflow("init", "my model.onnx", "-t", "sm8750").ok()
    assert "calibration: calib.npz" in (project / "my model.yaml").read_text()
    assert "precision: w8a8" in (project / "my model.yaml").read_text()
    first = project.htpflow("run", "my model.yaml", "--json").ok()
    assert {first.tasks[name]["why"] for name in ("model", "calibrate")} == {"already in the store"}
    assert (project / "build/my model/context/SM8750/context.bin").exists()
    assert project.htpflow("init", "my model.onnx").code == 2


def test_init_quotes_what_yaml_would_misread(written, capsys):
    model = model_of("(float[a,b,c] x) => (float[a,b,c] y) { y = Relu(x) }")
    names = ["true", ".5", "🚀: \n#\u2028"]
    for dim, name in zip(model.graph.input[0].type.tensor_type.shape.dim, names, strict=True):
        dim.dim_param = name
    spec = written(model)
    assert (spec["model"]["dims"], spec["encodings"]) == (dict.fromkeys(names, 1), {"precision": "fp16"})
    assert "Set the sizes under model.dims.\nBuild it" in capsys.readouterr().out


def test_boxes_and_scores_keep_their_own_encodings(written, workspace):
    model = model_of(
        f"""({X}) => (y) {{ a = Conv(x, w)  b = Conv(x, v)  boxes = Mul(a, side)  scores = Sigmoid(b)
            joined = Concat<axis=1>(boxes, scores)  y = Transpose(joined) }}""",
        w=(4, 8, 1, 1), v=(4, 8, 1, 1), side=640.0,
    )  # fmt: skip
    x = normal(2, *SHAPE)
    spec = written(renamed(model, b="no: [logits]"), x=x)
    assert (spec["cpu"], spec["encodings"]["precision"]) == ({"after": ["boxes", "no: [logits]"]}, "w8a16")
    logits = np.einsum(
        "oc,nchw->nwho", onnx.numpy_helper.to_array(model.graph.initializer[1])[..., 0, 0], x[:, 0]
    )
    np.testing.assert_allclose(
        verified(workspace)["y"].reshape(2, 6, 4, 8)[..., 4:], 1 / (1 + np.exp(-logits)), atol=0.02
    )


def test_a_concat_of_like_ranges_stays_on_htp(written):
    text = f"({X}) => (y) {{ a = Conv(x, w)  b = Relu(a)  y = Concat<axis=1>(a, b) }}"
    assert "cpu" not in written(model_of(text, w=(4, 8, 1, 1)), x=normal(2, *SHAPE))


def test_cuts_and_allow_float_are_written_and_build(written, workspace):
    text = f"""({X}) => (y) {{ [top] t, j = TopK(x, k)  a = Conv(t, w)
        b = Relu(a)  y = NonZero(b) }}"""
    spec = written(model_of(text, w=(16, 8, 1, 1), k=np.array([3])), x=normal(2, *SHAPE))
    assert (spec["cpu"], spec["gates"]) == ({"after": ["b"]}, {"allow_float": ["top"]})
    assert verified(workspace)["y"].shape[-2] == 4


def test_a_model_that_loses_much_at_8_bits_gets_16(written):
    assert written(outlier_model(), x=normal(2, *SHAPE))["encodings"]["precision"] == "w8a16"
    assert "# w8a8 keeps only" in Path("net.yaml").read_text()


def test_attention_gets_16_bits_and_its_length_from_the_data(written):
    text = """(float[n,len,8] x) => (y) {
        k = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, x) }"""
    spec = written(model_of(text), x=normal(3, 12, 8) / 2)
    assert (spec["model"]["dims"], spec["encodings"]["precision"]) == ({"n": 1, "len": 12}, "w8a16")


def test_data_that_does_not_fit_is_passed_over_unless_it_was_named(written, capsys):
    Path("images").mkdir()
    Image.fromarray(np.uint8(normal(9, 9, 3) * 40 + 128)).save("images/a.png")
    model = model_of("(float[1,3,8,8] x) => (y) { y = Conv(x, w) }", w=(4, 3, 1, 1))
    assert written(model, x=samples())["encodings"]["calibration"] == {"path": "images"}
    assert "calib.npz is left out" in capsys.readouterr().out
    assert main(["init", "net.onnx", "-o", "other.yaml", "--calibration", "calib.npz"]) == 2
    assert not Path("other.yaml").exists()


def test_a_target_without_fp16_says_what_data_to_give(written, workspace, capsys):
    written(outlier_model(), "-t", "QCS6490")
    assert 'calib.npz, with numpy.savez: "x", float32 of shape [N, 1, 8, 4, 6]' in capsys.readouterr().out
    np.savez("calib.npz", x=normal(2, *SHAPE))
    assert verified(workspace)["y"].any()


def test_a_qdq_model_needs_no_encodings(written):
    text = f"""({X}) => (y) {{ q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  r = Sigmoid(d)
        p = QuantizeLinear(r, s, z)  y = DequantizeLinear(p, s, z) }}"""
    spec = written(model_of(text, s=0.03, z=np.uint8(128)), x=normal(2, *SHAPE))
    assert "encodings" not in spec
    assert spec["verify"] == {"inputs": {"path": "calib.npz", "limit": 1}}


def test_a_model_that_cannot_build_gets_its_spec_and_its_findings(written, capsys):
    assert "cpu" not in written(model_of("(float[2] x) => (float[2] y) { y = local.Odd(x) }"))
    assert "It does not build yet:\nFAIL [standard-ops]" in capsys.readouterr().out
