"""The verify stage on the real emulator."""

import json

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

from htpflow.engine.action import Action
from htpflow.model.runtime import open_session
from htpflow.model.sqnr import sqnr_db
from htpflow.stages.inputs.verify_samples import input_list
from tests.support.accuracy import (
    CULPRIT,
    SHAPE,
    normal,
    outlier_model,
    outlier_project,
    renamed,
    save,
    spoiling,
    verifier,
)
from tests.support.onnx_text import model_of
from tests.support.project import Project

MENDED = {"calibration": "calib.npz", "overrides": {CULPRIT: {"bits": 16}}}


@pytest.fixture(scope="module")
def verify(tmp_path_factory):
    with verifier(tmp_path_factory.mktemp("store")) as function:
        yield function


@pytest.fixture
def net(tmp_path):
    return outlier_project(tmp_path)


def test_a_good_build_is_quiet_and_has_each_tensors_own_figure(verify, net):
    verified = verify(net.spec(encodings=MENDED, gates={"max_lsb": 8})).assert_quiet()
    expected = np.array([open_session(outlier_model()).run(None, {"x": x})[0] for x in normal(4, *SHAPE)])
    assert verified.checks["sqnr"].data["sqnr_db"] == sqnr_db(expected, verified.outputs()["y"])
    assert set(verified.statuses) == {
        "oracle-lsb",
        "sqnr",
        "constant-output",
        "output-slices",
        "worst-sample",
        "tensor-error",
    }
    tensors = verified.checks["tensor-error"].data["tensors"]
    assert {each["name"] for each in tensors} == {"x", "w1", "first", "w2", CULPRIT, "w3", "y"}
    assert tensors[-1]["name"] == CULPRIT
    assert verified.result.made.evidence["ranking"] is None


def test_a_lossy_encoding_fails_with_its_name_and_remedy(verify, net):
    verified = verify(net.spec(gates={"min_sqnr_db": 25}))
    assert "The encodings cause this" in verified.checks["sqnr"].message
    check = verified.checks["tensor-error"]
    assert (verified.statuses["sqnr"], check.status, check.subjects[0]) == ("fail", "fail", CULPRIT)
    assert check.data["overrides"] == {CULPRIT: {"bits": 16}}
    assert f"{json.dumps(CULPRIT, ensure_ascii=False)}: {{bits: 16}}" in check.message


def test_a_range_far_too_wide_collapses_the_output_whatever_the_bound(verify, net):
    encodings = {**MENDED, "overrides": {**MENDED["overrides"], "y": {"range": [-1e6, 1e6]}}}
    verified = verify(net.spec(encodings=encodings, gates={"min_sqnr_db": -10}))
    assert (verified.statuses["sqnr"], verified.statuses["constant-output"]) == ("pass", "fail")
    worst = verified.checks["tensor-error"].data["tensors"][0]
    assert (worst["name"], worst["fault"]) == ("y", "wide range")
    assert 1 < worst["override"]["range"][1] < 100


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda y: np.random.default_rng(0).permutation(y.ravel()), "The encodings are not the cause"),
        (lambda y: y.transpose(0, 2, 3, 1), "axes are in the order [0, 2, 3, 1]"),
    ],
    ids=["garbage", "transposed"],
)
def test_a_wrong_kernel_fails_without_blaming_the_encodings(verify, net, spoil, cause):
    verified = verify(net.spec(encodings=MENDED, gates={"max_lsb": 8}), spoiling(spoil))
    assert verified.statuses == {
        "oracle-lsb": "fail",
        "sqnr": "fail",
        "constant-output": "pass",
        "tensor-error": "pass",
        "output-slices": "pass",
        "worst-sample": "fail",
    }
    assert cause in verified.checks["sqnr"].message


def test_a_wrong_kernel_that_meets_the_bound_is_still_a_warning(verify, net):
    spec = net.spec(encodings=MENDED, gates={"min_sqnr_db": -50})
    check = verify(spec, spoiling(lambda steps: steps // 2)).checks["sqnr"]
    assert (check.status, check.subjects) == ("warn", ("y",))
    assert "The encodings are not the cause" in check.message


def test_float_channel_last_edges_are_written_as_compiled_and_read_as_onnx(verify, net):
    verified = verify(
        net.spec(encodings=MENDED, io={"layout": "channel_last", "dtype": "float"})
    ).assert_quiet()
    [entry] = json.loads(verified.path("io.json").read_bytes())["inputs"]
    raw = np.fromfile(verified.path("inputs/0/0.raw"), entry["dtype"]).reshape(entry["shape"])
    np.testing.assert_array_equal(raw, normal(4, *SHAPE)[0].transpose(0, 2, 3, 1))
    assert verified.outputs()["y"].shape == (4, *SHAPE)
    assert verified.checks["oracle-lsb"].data["max_lsb"] <= 8


def test_fp16_runs_a_seeded_sample_and_has_no_steps_to_count(verify, net):
    verified = verify(net.spec(encodings={"precision": "fp16"})).assert_quiet(50)
    assert (verified.statuses["oracle-lsb"], verified.checks["oracle-lsb"].data) == ("pass", {})
    assert "a seeded sample" in verified.checks["sqnr"].message
    bounded = verify(net.spec(encodings={"precision": "fp16"}, gates={"max_lsb": 1}))
    assert bounded.statuses["oracle-lsb"] == "warn"


def test_an_fp16_overflow_is_traced_to_its_tensor(verify, net):
    np.savez(net / "large.npz", x=normal(*SHAPE) * 8000)
    net.spec(encodings={"precision": "fp16"}, verify={"inputs": "large.npz"}, gates={"min_sqnr_db": 40})
    verified = verify(net)
    worst = verified.checks["tensor-error"].data["tensors"][0]
    assert (verified.statuses["sqnr"], verified.statuses["tensor-error"]) == ("fail", "fail")
    assert (worst["name"], worst["fault"]) == ("y", "clipping")
    assert "65,504" in verified.checks["tensor-error"].message


def test_inputs_and_outputs_of_any_name_and_type_are_bound_by_name(verify, tmp_path):
    model = model_of(
        """(float[1,8] z, float[1,8] unused, float[1,8] a, int64[1] ids)
            => (float[1,8] second, float[1,8] first, int64[1] best) {
            second = Sub(z, a) row = Gather(table, ids) first = Add(row, a)
            best = ArgMax<axis=1, keepdims=0>(z)
        }""",
        table=(20, 8),
    )
    model = renamed(model, z="z/in:0", second="é out:1")
    z, a, ids = (
        normal(3, 1, 8) + 10 * np.eye(8, dtype="f")[[[2], [7], [4]]],
        normal(3, 1, 8, seed=1),
        [[3], [19], [0]],
    )
    samples = {"a": a, "ids": np.array(ids), "unused": a, "z/in:0": z}
    verified = verify(
        save(Project(tmp_path), model, **samples).spec(verify={"inputs": "calib.npz"})
    ).assert_quiet()
    outputs = verified.outputs()
    np.testing.assert_allclose(outputs["é out:1"], z - a, atol=0.1)
    assert outputs["best"].tolist() == [[2], [7], [4]]
    lines = verified.path("input_list.txt").read_text(encoding="utf-8").splitlines()
    files = dict(item.split(":=") for item in lines[1].split())
    assert (len(lines), set(files)) == (3, {"z/in:0", "a", "ids"})
    assert np.fromfile(verified.path(files["ids"]), np.int64).tolist() == [19]


def test_a_name_that_would_break_the_input_list_makes_it_positional():
    declared = [{"name": "a b"}, {"name": "unused"}, {"name": "c"}]
    assert (
        input_list({"inputs": declared}, {"inputs": [{"name": "c"}, {"name": "a b"}]}, 1)
        == b"inputs/0/2.raw inputs/0/0.raw\n"
    )


def qdq_model(integer_edges):
    body = """xf = DequantizeLinear(xq, s, z) w = DequantizeLinear(wq, ws)
        product = MatMul(xf, w) yq = QuantizeLinear(product, s, z)"""
    text = (
        f"(int8[4,8] xq) => (int8[4,8] yq) {{ {body} }}"
        if integer_edges
        else f"""(float[4,8] x) => (float[4,8] y) {{
            xq = QuantizeLinear(x, s, z) {body} y = DequantizeLinear(yq, s, z) }}"""
    )
    return model_of(text, s=0.002, z=np.int8(-20), ws=0.003, wq=(normal(8, 8) * 40).astype(np.int8))


@pytest.mark.parametrize(
    ("integer_edges", "dtype"), [(False, "float"), (True, "native"), (True, "float")], ids=str
)
def test_a_qdq_source_is_fed_inside_its_own_range(verify, tmp_path, integer_edges, dtype):
    onnx.save(qdq_model(integer_edges), tmp_path / "model.onnx")
    verified = verify(Project(tmp_path).spec(encodings=None, io={"dtype": dtype}, gates={"max_lsb": 1}))
    verified.assert_quiet(30)
    assert verified.statuses["tensor-error"] == "skip"
    raw = np.fromfile(verified.path("inputs/0/0.raw"), np.float32 if dtype == "float" else np.uint8)
    assert len(np.unique(raw)) > 20
    assert dtype == "native" or np.abs(raw).max() < 0.3


@pytest.fixture
def colours(tmp_path):
    """A classifier that names the strongest colour, and two images of each."""
    model = model_of("(float[1,3,4,4] x) => (float[1,3] y) { mean = GlobalAveragePool(x) y = Flatten(mean) }")
    for label in range(3):
        (tmp_path / "images" / f"class{label}").mkdir(parents=True)
        for shade in (200, 250):
            colour = tuple(shade if channel == label else 150 for channel in range(3))
            Image.new("RGB", (4, 4), colour).save(tmp_path / "images" / f"class{label}" / f"{shade}.png")
    onnx.save(model, tmp_path / "model.onnx")
    return Project(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "images", "status", "top1"),
    [
        ({}, {}, "pass", (1, 1)),
        ({"mean": {"range": [0, 0.5]}}, {}, "warn", (1, 1 / 3)),
        ({}, {"channels": "bgr"}, "warn", (1 / 3, 1 / 3)),
    ],
    ids=["good", "clipped", "wrong-preprocessing"],
)
def test_labelled_images_give_top_1_and_top_5(verify, colours, overrides, images, status, top1):
    encodings = {"calibration": "images", "overrides": overrides}
    check = verify(colours.spec(encodings=encodings, verify={"inputs": {"path": "images", **images}})).checks[
        "accuracy"
    ]
    assert check.status == status
    assert (check.data["float"], check.data["emulator"]) == tuple({"top1": each, "top5": 1} for each in top1)


def test_a_changed_bound_runs_a_diagnosis_only_when_it_first_fails(built):
    def verify_status(bound):
        spec = yaml.safe_load((built / "net.yaml").read_bytes())
        built.spec(**spec | {"gates": {"min_sqnr_db": bound}})
        outcome = built.run("--stage", "verify")
        return outcome.code, outcome.ran, len(list((built / ".htpflow").glob("*/records/*")))

    code, ran, records = verify_status(11)
    assert (code, ran) == (0, set())
    assert verify_status(90) == (1, set(), records + 1)
    assert verify_status(91) == (1, set(), records + 1)


def test_a_split_model_is_streamed_and_ranked_like_the_whole(verify, net, tmp_path_factory, monkeypatch):
    streamed = []

    def watched(function, **fields):
        streamed.append(fields["extras"]["streamed"])
        return Action(function, **fields)

    monkeypatch.setattr("htpflow.stages.checks.diagnosis.Action", watched)
    whole = verify(net.spec(gates={"min_sqnr_db": 25})).checks["tensor-error"]
    assert not any(streamed)
    # In one store, the two would share a ranking.
    with verifier(tmp_path_factory.mktemp("store")) as afresh:
        parts = afresh(net.spec(gates={"min_sqnr_db": 25}, split={"at": ["first"]})).checks["tensor-error"]
    assert streamed[-1]
    assert (parts.status, parts.data) == ("fail", whole.data)


def test_a_split_model_is_chained_and_has_the_raw_inputs_of_each_part(verify, net):
    verified = verify(net.spec(encodings=MENDED, split={"at": ["first"]})).assert_quiet()
    assert verified.statuses["tensor-error"] == "skip"
    assert verified.path("part2/input_list.txt").read_text().split() == [
        f"first:=inputs/{n}/0.raw" for n in range(4)
    ]
    assert verified.path("part2/inputs/0/0.raw").stat().st_size == np.prod(SHAPE)
