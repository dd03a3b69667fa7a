"""What PyTorch exports, on the real compiler and emulator. `tests/exports/make.py` writes the files."""

import numpy as np
import onnx
import pytest

from htpflow.model.runtime import open_session
from tests.support.accuracy import normal, save, verifier
from tests.support.onnx_text import model_of
from tests.support.project import ROOT, Project

EXPORTS = sorted((ROOT / "tests/exports").glob("*.onnx"))
W8A16 = {"precision": "w8a16", "calibration": "calib.npz"}
LOWEST = float(np.finfo(np.float32).min)
# No padding, padding on each side, and nothing but padding.
MASKS = np.array([[[1] * 12], [[1] * 7 + [0] * 5], [[0] * 4 + [1] * 8], [[0] * 12]])
ATTENTION = "k = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, k)"


@pytest.fixture(scope="module")
def verify(tmp_path_factory):
    with verifier(tmp_path_factory.mktemp("store")) as function:
        yield function


def source_outputs(model, samples):
    session, count = open_session(model), len(next(iter(samples.values())))
    runs = [session.run(None, {name: each[n] for name, each in samples.items()}) for n in range(count)]
    return {value.name: np.stack(each) for value, *each in zip(model.graph.output, *runs, strict=True)}


def built(verify, folder, model, samples, **sections):
    """Fails on any float kernel. Returns the emulator's outputs and the source's, for every sample."""
    project = save(Project(folder), model, **samples)
    sections = {"encodings": W8A16, "verify": {"inputs": "calib.npz"}} | sections
    return verify(project.spec(**sections)).assert_quiet(25).outputs(), source_outputs(model, samples)


def assert_close(got, want):
    assert np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want)


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
def test_a_stock_export_runs_in_integers_and_real_tokens_match_the_source(verify, tmp_path, path):
    model = onnx.load(path)
    first = model.graph.input[0]
    dims = [dim.dim_value for dim in first.type.tensor_type.shape.dim]
    if first.name == "input_ids":
        samples = {
            "input_ids": np.random.default_rng(0).integers(50, size=MASKS.shape),
            "attention_mask": MASKS,
        }
    else:
        samples = {first.name: normal(2, *dims)}
    bound = {"dims": {"batch": 1, "sequence": 12}} if 0 in dims else {}
    project = save(Project(tmp_path), model, **samples)
    project.spec(model={"path": "model.onnx", **bound}, encodings=W8A16, verify={"inputs": "calib.npz"})
    outputs = verify(project).assert_quiet(25).outputs()
    for name, want in source_outputs(model, samples).items():
        real = ... if "input_ids" not in samples else MASKS == 1 if want.ndim == 4 else MASKS.any(axis=2)
        assert_close(outputs[name][real], want[real])


@pytest.mark.parametrize("sentinel", [LOWEST, -np.inf])
def test_an_additive_mask_input_needs_no_override(verify, tmp_path, sentinel):
    model = model_of(
        f"""(float[1,12,8] x, float[1,12,12] bias) => (float[1,12,8] y) {{
            {ATTENTION}  t = Add(s, bias)  p = Softmax(t)  y = MatMul(p, x) }}"""
    )
    hidden = np.triu(np.ones((12, 12), bool), 1) | (MASKS[:3, :, None] == 0)
    samples = {"x": normal(3, 1, 12, 8) / 2, "bias": np.where(hidden, sentinel, 0).astype(np.float32)}
    got, want = built(verify, tmp_path, model, samples)
    assert_close(got["y"][MASKS[:3] == 1], want["y"][MASKS[:3] == 1])


def test_masks_positions_and_pooling_are_exact_in_integers(verify, tmp_path):
    model = model_of(
        f"""(float[1,12,8] x, int64[1,12] mask, float[1,12] float_mask) => (
            float[1,12,8] attended, float[1,12,8] positions, float[1,8] last,
            int64[1,6,2] pairs, bool[1,24] twice
        ) {{
            {ATTENTION}  hide = Equal(float_mask, zero)  t = Where(hide, big, s)  p = Softmax(t)
            attended = MatMul(p, x)
            f = Cast<to=1>(mask)  c = CumSum(f, one)  d = Sub(c, three)  q = Div(d, three)  r = Floor(q)
            i = Cast<to=7>(r)  at = Add(i, one)  positions = Gather(table, at)
            count = ReduceSum(mask, axes)  n = Sub(count, one)  cell = Concat<axis=1>(batch, n)
            last = GatherND(x, cell)
            pairs = Gather<axis=1>(at, backwards)  flags = Cast<to=9>(mask)
            twice = Gather<axis=1>(flags, doubled)
        }}""",
        zero=0.0, three=3.0, big=-np.inf, table=(8, 8), one=np.array(1), axes=np.array([1]),
        batch=np.array([[0]]), backwards=np.arange(12)[::-1].reshape(2, 6).T, doubled=np.arange(24) // 2,
    )  # fmt: skip
    samples = {"x": normal(4, 1, 12, 8) / 2, "mask": MASKS, "float_mask": np.float32(MASKS[[0, 1, 2, 1]])}
    got, want = built(verify, tmp_path, model, samples)
    for name in ("attended", "positions", "last"):
        assert_close(got[name], want[name])
    assert np.array_equal(got["pairs"], want["pairs"]) and np.array_equal(got["twice"], want["twice"])


def test_a_spec_can_still_name_what_was_bypassed(verify, tmp_path):
    model = model_of(
        f"""(float[1,12,8] x) => (float[1,12,8] y) {{
            {ATTENTION}  t = Add(s, zeros)  p = Softmax(t)  n = IsNaN(p)  w = Where(n, zero, p)
            v = MatMul(w, table)  y = Mul(v, one) }}""",
        zeros=np.zeros(12, np.float32), zero=0.0, one=1.0, table=(12, 8),
    )  # fmt: skip
    overrides = {"t": {"bits": 16}, "w": {"bits": 16}, "zero*": {"bits": 16}, "y": {"bits": 16}}
    got, want = built(
        verify, tmp_path, model, {"x": normal(2, 1, 12, 8) / 2},
        encodings={"calibration": "calib.npz", "overrides": overrides},
        split={"at": [["t"]]},
        gates={"allow_float": ["IsNaN_n", "Where_w"]},
    )  # fmt: skip
    assert_close(got["y"], want["y"])
