"""Encodings made for the source still serve after nodes are bypassed, and after a mask gets its Clip."""

import json

import numpy as np
import pytest
import yaml

from htpflow.model.sqnr import sqnr_db
from tests.support.quantizing import Build, entry, model, save, save_encodings

NEW_PASSES = dict.fromkeys(("nan_guard", "constant_gather", "no_op", "mask_inputs"), False)
CALIBRATED = {"calibration": "calib.npz", "precision": "w8a16"}


@pytest.fixture
def samples(project):
    source = model(
        """(float[1,6,4] x, float[1,6,6] mask) => (float[1,4] y) {
            k = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, k)  t = Add(s, mask)  p = Softmax(t)
            n = IsNaN(p)  w = Where(n, zero, p)  v = Mul(x, one)  o = MatMul(w, v)
            y = Gather<axis=1>(o, last) }""",
        zero=np.float32(0), one=np.float32(1), last=np.array(5),
    )  # fmt: skip
    return save(project, source, mask=np.triu(np.full((4, 1, 6, 6), -100, np.float32), 1))


def findings(build):
    checks = {**build.checks(build.encodings), **build.checks(build.convert)}
    return {id for id, check in checks.items() if check.status in ("warn", "fail")} - {"operand-narrowed"}


def test_pinned_ranges_and_an_encodings_file_of_the_source_still_fit(project, samples):
    before = Build(project, model={"path": "model.onnx", "rewrites": NEW_PASSES}, encodings=CALIBRATED)
    (project / "ranges.json").write_text(json.dumps(before.ranges))
    file = save_encodings(project, list(before.entries.values()))
    first = {name: each[0] for name, each in samples.items()}
    for encodings in ({"ranges": "ranges.json", "precision": "w8a16"}, file):
        build = Build(project, encodings=encodings)
        assert not findings(build)
        assert {"Identity", "IsNaN", "Mul", "Gather"}.isdisjoint(
            node.op_type for node in build.qdq.graph.node
        )
        assert sqnr_db(before.oracle(**first), build.oracle(**first)) > 40


def test_a_bypassed_node_keeps_an_encoding_of_its_own(project):
    source = model("(float[8] x) => (float[8] y) { t = Mul(x, one)  y = Neg(t) }", one=np.float32(1))
    save(project, source)
    build = Build(project, encodings=save_encodings(project, [entry("x"), entry("t", 0.5), entry("y", 0.01)]))
    assert build.oracle(x=np.full(8, 0.6, np.float32))[0] == pytest.approx(-0.5)


@pytest.mark.parametrize("order", [1, -1])
def test_a_mask_that_hides_nothing_in_one_graph_keeps_its_range_in_the_other(project, order):
    source = model(
        """(float[n,4] x) => (float[n,n] y) {
            k = Transpose(x)  s = MatMul(x, k)  dims = Shape(s)  all = Expand(big, dims)  m = Trilu(all, one)
            t = Add(s, m)  y = Softmax(t) }""",
        big=np.float32(-1e9), one=np.array(1),
    )  # fmt: skip
    save(project, source)
    graphs = {}
    for n in (1, 6)[::order]:
        np.savez(project / f"{n}.npz", x=np.ones((2, n, 4), np.float32))
        graphs[f"length{n}"] = {"dims": {"n": n}, "calibration": f"{n}.npz"}
    masked = Build(project, graphs=graphs, encodings={"precision": "w8a16"}).entries["t"]
    assert masked["scale"][0] * masked["offset"][0] < -90


@pytest.mark.parametrize("target", ["SM8650", "SA8295"])
def test_the_overrides_that_operand_narrowed_prints_silence_it(project, samples, target):
    def check(**more):
        build = Build(project, encodings=CALIBRATED | more, targets=[target])
        assert not findings(build)
        return build.checks(build.convert)["operand-narrowed"]

    warning = check()
    assert warning.status == "warn"
    assert check(**yaml.safe_load(warning.message.split("`")[-2])).status == "pass"
