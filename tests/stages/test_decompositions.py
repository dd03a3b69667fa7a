"""Decomposed operators on the real compiler and emulator, and when the model stage leaves them alone."""

import numpy as np
import onnx
import pytest

from htpflow.stages.model import Model
from tests.support.accuracy import normal, save, verifier
from tests.support.decomposing import floats, ints, source_of
from tests.support.onnx_text import model_of
from tests.support.project import Project
from tests.support.quantizing import Build

W8A16 = {"calibration": "calib.npz", "precision": "w8a16"}


@pytest.fixture(scope="module")
def verify(tmp_path_factory):
    with verifier(tmp_path_factory.mktemp("store")) as function:
        yield function


def test_forms_that_crashed_or_came_out_wrong_build_in_integers(verify, tmp_path):
    body = """steps = Reshape(x, by_step)  lstm = LSTM<hidden_size=16>(steps, w, r)
        product = Einsum<equation="nchw,ndhw->ncd">(x, x)
        normed = GroupNormalization<num_groups=2>(x, g, b)
        padded = Pad(x, pads, lowest)  peaks = MaxPool<kernel_shape=[2,2]>(padded)
        means = AveragePool<kernel_shape=[3,3], pads=[2,2,2,2]>(x)
        larger = Resize<mode="cubic">(x, "", scales)
        rows = Gather<axis=2>(x, places)  bell = Erf(x)"""
    model = source_of(
        "float[1,4,8,8] x", body, "lstm,product,normed,peaks,means,larger,rows,bell",
        by_step=ints(4, 1, 64), w=(1, 64, 64), r=(1, 64, 16), g=(4,), b=(4,), lowest=-np.inf,
        pads=ints(0, 0, 0, 0, 0, 0, 1, 1), scales=floats(1, 1, 2, 2),
        places=np.random.default_rng(0).integers(0, 8, 40),
    )  # fmt: skip
    checks = verify(save(Project(tmp_path), model, x=normal(1, 1, 4, 8, 8)).spec(encodings=W8A16)).checks
    assert checks["sqnr"].data["sqnr_db"] > 30


def test_casts_and_a_clip_before_a_concat_are_right_in_integers(verify, tmp_path):
    body = """flags = Cast<to=9>(n)  c = Conv(x, w)  whole = Cast<to=7>(c)
        square = Mul(x, x)  d = Sub(x, square)  held = Clip(d, low, high)  joined = Concat<axis=2>(x, held)"""
    model = source_of(
        "float[1,4,8,8] x, int32[6] n", body, "flags,whole,joined", w=(3, 4, 2, 2), low=-1.0, high=0.125
    )
    x, n = normal(1, 1, 4, 8, 8), np.array([[-256, -1, 0, 1, 256, 0]], np.int32)
    outputs = verify(save(Project(tmp_path), model, x=x, n=n).spec(encodings=W8A16)).outputs()
    np.testing.assert_array_equal(outputs["flags"].ravel(), n.ravel() != 0)
    np.testing.assert_allclose(outputs["joined"][..., 8:, :], (x - x * x).clip(-1, 0.125), atol=0.01)
    assert outputs["whole"].dtype == np.int64


def test_forms_that_crashed_or_came_out_wrong_build_in_fp16(verify, tmp_path):
    body = "m = Mish(x)  y = Add(m, x)  least = ArgMin<axis=2, keepdims=0>(x)  spectrum = DFT(x)"
    model, x = source_of("float[3,50,2] x", body, "y,least,spectrum"), normal(1, 3, 50, 2)
    spec = save(Project(tmp_path), model, x=x).spec(
        encodings={"precision": "fp16"}, verify={"inputs": "calib.npz"}
    )
    result = verify(spec)
    assert result.checks["sqnr"].data["sqnr_db"] > 50
    np.testing.assert_array_equal(result.outputs()["least"], x.argmin(-1))


def test_the_end_of_a_detector_is_exact_without_fp16(verify, tmp_path):
    body = """flat = Reshape(x, row)  scores, i = TopK(flat, k)  label = Mod(i, n)  box = Div(i, n)
        column = Unsqueeze(box, last)  tiled = Tile(column, repeats)  y = GatherElements<axis=1>(x, tiled)"""
    model = source_of(
        "float[1,500,6] x", body, "y,label", row=ints(1, 3000), k=ints(20),
        n=ints(6), last=ints(-1), repeats=ints(1, 1, 6)
    )  # fmt: skip
    x = np.random.default_rng(0).permutation(3000).astype(np.float32)
    project = save(Project(tmp_path), model, x=x.reshape(1, 1, 500, 6))
    outputs = verify(project.spec(encodings=W8A16, targets=["QCS6490"])).outputs()
    best = np.argsort(-x)[:20]
    np.testing.assert_array_equal(outputs["label"].ravel(), best % 6)
    np.testing.assert_allclose(outputs["y"].reshape(20, 6), x.reshape(500, 6)[best // 6], atol=0.1)


@pytest.mark.parametrize("allowed", [[], ["top"]])
def test_a_top_k_that_may_run_in_fp16_keeps_that_faster_kernel(project, allowed):
    save(project, source_of("float[1,99] x", "[top] y, i = TopK(x, k)", k=ints(3)), x=normal(2, 1, 99))
    build = Build(project, gates={"allow_float": allowed})
    assert ("integer_top_k" in build.facts["passes"]) == (not allowed)
    assert ("integer-kernel" in build.checks(Model(build.pipeline))) == (not allowed)


@pytest.mark.parametrize(
    ("encodings", "kept"),
    [
        (W8A16, set()),
        ({"calibration": "calib.npz"}, {"LRN"}),
        ({"precision": "fp16"}, {"LRN", "Selu"}),
        ({"file": "model.encodings"}, {"LRN", "Selu"}),
    ],
)
def test_what_htp_runs_as_it_is_at_the_specs_precision_stays(project, encodings, kept):
    save(project, source_of("float[1,4,2,2] x", "a = LRN<size=3>(x)  b = Selu(a)  y = Softsign(b)"))
    build = Build(project, encodings=encodings)
    prepared = onnx.load_from_string(build.bytes(Model(build.pipeline), "model.onnx"))
    assert {node.op_type for node in prepared.graph.node} & {"LRN", "Selu", "Softsign"} == kept


@pytest.mark.parametrize(("target", "kept"), [("SM8650", {"Einsum", "Selu"}), ("QCS6490", set())])
def test_a_node_that_may_run_in_fp16_stays_so_that_its_pinned_ranges_fit(project, target, kept):
    body = '[selu] a = Selu(x)  [sum] b = Einsum<equation="ij,ij->i">(a, x)  y = Mish(b)'
    save(project, source_of("float[2,4] x", body))
    build = Build(project, gates={"allow_float": ["selu", "sum"]}, targets=[target])
    prepared = onnx.load_from_string(build.bytes(Model(build.pipeline), "model.onnx"))
    assert {node.op_type for node in prepared.graph.node} & {"Einsum", "Mish", "Selu"} == kept


def test_a_suppression_whose_size_the_export_declares_passes_the_model_gate_in_fp16(project):
    text = "(float[1,6,4] b, float[1,1,6] s) => (int64[3,3] y) { y = NonMaxSuppression(b, s, most) }"
    onnx.save(model_of(text, most=ints(3)), project / "model.onnx")
    build = Build(project, encodings={"precision": "fp16"})
    assert "fail" not in {check.status for check in build.checks(Model(build.pipeline)).values()}
