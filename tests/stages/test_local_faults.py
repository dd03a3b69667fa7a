"""Faults that a pooled SQNR hides: a part of an output, and one sample of many. Then the user's metric."""

import re

import numpy as np
import pytest
import yaml

from htpflow.accuracy.usual import decibels
from tests.support.accuracy import CULPRIT, normal, outlier_project, save, spoiling, verifier
from tests.support.onnx_text import model_of
from tests.support.project import Project

HEADS = "b = Conv(x, wb) s = Conv(x, ws) unit = Sigmoid(b) boxes = Mul(unit, size) scores = Sigmoid(s)"


@pytest.fixture(scope="module")
def verify(tmp_path_factory):
    with verifier(tmp_path_factory.mktemp("store")) as function:
        yield function


def project_of(folder, body, shape, **constants):
    model = model_of(f"(float[1,8,4,4] x) => (float{list(shape)} y) {{ {body} }}", **constants)
    for node in model.graph.node:
        node.name = f"make_{node.output[0]}"
    return save(Project(folder), model, x=normal(3, 1, 8, 4, 4))


def detector(folder, tail, shape, **constants):
    weights = {"wb": normal(4, 8, 1, 1) / 3, "ws": normal(6, 8, 1, 1, seed=1) / 3, "size": 640.0}
    return project_of(folder, f"{HEADS} {tail}", shape, **weights, **constants)


def advice(check):
    """Each piece of YAML in the message, by its key."""
    return {
        key: value
        for text in re.findall("`(.*?: .*?)`", check.message)
        for key, value in yaml.safe_load(text).items()
    }


def test_scores_joined_to_boxes_fail_and_each_printed_fix_works(verify, tmp_path):
    tail = "joined = Concat<axis=1>(boxes, scores) t = Transpose<perm=[0,2,3,1]>(joined) y = Flatten(t)"
    net = detector(tmp_path, tail, (1, 160))
    verified = verify(net.spec())
    check = verified.checks["output-slices"]
    assert (verified.statuses["sqnr"], check.status) == ("pass", "fail")
    assert check.subjects == ("make_joined", "scores", "y")
    fixes = advice(check)
    assert (fixes["cpu"], fixes["outputs"]) == ({"after": ["boxes", "scores"]}, ["boxes", "scores"])

    def scores(verified):
        outputs = verified.assert_quiet().outputs()
        return (
            outputs["y"].reshape(3, 4, 4, 10)[..., 4:]
            if "y" in outputs
            else np.moveaxis(outputs["scores"][:, 0], 1, -1)
        )

    exact = 1 / (
        1 + np.exp(-np.einsum("nchw,oc->nhwo", normal(3, 1, 8, 4, 4)[:, 0], normal(6, 8, seed=1) / 3))
    )
    for sections in (
        {"cpu": fixes["cpu"]},
        {"model": {"path": "model.onnx", "outputs": fixes["outputs"]}},
        {"encodings": {"calibration": "calib.npz", "overrides": fixes["overrides"]}},
    ):
        np.testing.assert_allclose(scores(verify(net.spec(**sections))), exact, atol=0.04)
    assert verify(net.spec(gates=fixes["gates"])).statuses["output-slices"] == "pass"


def test_a_piece_is_followed_through_nested_joins_arithmetic_and_a_cpu_step(verify, tmp_path):
    tail = """inner = Concat<axis=1>(scores, unit) outer = Concat<axis=1>(boxes, inner)
        half = Mul(outer, k) y = Flatten(half)"""
    net = detector(tmp_path, tail, (1, 224), k=0.5)
    check = verify(net.spec(cpu={"after": ["half"]})).checks["output-slices"]
    assert (check.status, check.subjects[0]) == ("fail", "make_outer")
    verify(net.spec(cpu=advice(check)["cpu"])).assert_quiet()


def test_a_piece_that_the_output_does_not_need_may_collapse(verify, tmp_path):
    net = detector(
        tmp_path,
        "joined = Concat<axis=1>(boxes, scores) y = ReduceSum(joined, axes)",
        (1, 1, 4, 4),
        axes=np.int64([1]),
    )
    verify(net.spec()).assert_quiet()


def test_channels_of_one_layer_are_judged_before_they_are_flattened(verify, tmp_path):
    sizes = np.float32([900, 900, 900, 1, 1])[:, None, None, None]
    net = project_of(tmp_path, "c = Conv(x, w) y = Flatten(c)", (1, 80), w=normal(5, 8, 1, 1) * sizes / 3)
    check = verify(net.spec()).checks["output-slices"]
    assert check.status == "fail" and check.message.startswith("c[:, 3:5, :, :], a part of y, has collapsed")
    verify(
        net.spec(encodings={"calibration": "calib.npz", "overrides": advice(check)["overrides"]})
    ).assert_quiet()


def test_a_kernel_that_wipes_out_small_channels_is_not_excused_by_the_large_ones(verify, tmp_path):
    def without_scores(steps):
        steps[:, 4:] = 0
        return steps

    net = detector(tmp_path, "y = Concat<axis=1>(boxes, scores)", (1, 10, 4, 4))
    net.spec(encodings={"calibration": "calib.npz", "precision": "w8a16"})
    verify(net).assert_quiet()
    check = verify(net, spoiling(without_scores)).checks["output-slices"]
    assert check.status == "fail" and "a kernel is at fault" in check.message


def test_one_bad_calibration_sample_fails_and_is_diagnosed(verify, tmp_path):
    """Its values are no larger than the others', but they line up with the weights, past a given range."""
    net = project_of(
        tmp_path, "c = Conv(x, w) y = Conv(c, v)", (1, 8, 4, 4), w=np.ones((8, 8, 1, 1), "f"), v=(8, 8, 1, 1)
    )
    x = np.random.default_rng(0).uniform(-1, 1, (60, 1, 8, 4, 4)).astype("f")
    x -= x.mean(2, keepdims=True) * 0.8
    x = x.clip(-0.9, 0.9)
    x[41] = np.sign(x[41, :, :1]) * 0.9
    np.savez(net / "calib.npz", x=x)
    encodings = {"calibration": "calib.npz", "precision": "w8a16", "overrides": {"c": {"range": [-1.5, 1.5]}}}
    verified = verify(net.spec(encodings=encodings))
    check = verified.checks["worst-sample"]
    assert (verified.statuses["sqnr"], check.status) == ("pass", "fail")
    assert "Of all 60 calibration samples on the CPU, the worst is sample 41 of calib.npz" in check.message
    encodings["overrides"] = verified.checks["tensor-error"].data["overrides"]
    verify(net.spec(encodings=encodings)).assert_quiet()


def test_one_loud_sample_does_not_hide_that_the_others_are_lost_and_silence_is_no_fault(verify, tmp_path):
    net = project_of(tmp_path, "y = Conv(x, w)", (1, 8, 4, 4), w=(8, 8, 1, 1))
    for first, status in ((0, "pass"), (1000, "fail")):
        np.savez(
            net / "calib.npz",
            x=normal(5, 1, 8, 4, 4) * np.float32([first, 1, 1, 1, 1]).reshape(5, 1, 1, 1, 1),
        )
        statuses = verify(net.spec()).statuses
        assert (statuses["sqnr"], statuses["worst-sample"]) == ("pass", status)


def test_a_metric_is_hashed_with_its_modules_and_gated(verify, tmp_path):
    net = outlier_project(tmp_path)
    np.savez(net / "held.npz", x=normal(3, 1, 8, 4, 6), labels=[1, 2, 4])
    (net / "eval/lib").mkdir(parents=True)
    (net / "eval/score.py").write_text(
        "from lib import sizes\n"
        "def close(outputs, reference, inputs, labels):\n"
        "    assert inputs['x'].shape == outputs['y'].shape == (3, 1, 8, 4, 6)\n"
        "    return sizes.BASE + labels.sum() - abs(outputs['y'] - reference['y']).mean()\n"
    )
    (net / "eval/lib/sizes.py").write_text("from .base import BASE")
    section = {"inputs": "held.npz", "metric": "eval/score.py:close"}
    for base, bound, status in ((0, 10, "pass"), (100, 0.001, "fail")):
        (net / "eval/lib/base.py").write_text(f"BASE = {base}")
        check = verify(net.spec(verify=section, gates={"max_metric_drop": bound})).checks["metric"]
        assert (check.status, check.data["float"]) == (status, base + 7)
        assert 0.001 < check.data["drop"] < 10


@pytest.mark.slow
def test_tune_aims_at_a_metric(tmp_path):
    net = outlier_project(tmp_path)
    sections = {"verify": {"metric": "cosine"}, "gates": {"max_metric_drop": 0.002, "min_sqnr_db": 0}}
    printed = yaml.safe_load(net.spec(**sections).htpflow("tune", "net.yaml").ok().out)["encodings"]
    assert printed == {"overrides": {CULPRIT: {"bits": 16}}}


def test_a_figure_says_whether_it_is_usual():
    assert decibels(27.4, "w8a8") == "27.4 dB (usual for w8a8: 15 to 35)"
    assert decibels(27.4, "fp16") == "27.4 dB (low for fp16, where 45 to 70 is usual)"
