"""Class maps and top-k lists, on the real emulator."""

import numpy as np
import pytest

from htpflow.model.sqnr import sqnr_db
from tests.support.accuracy import normal, save, spoiling, verifier
from tests.support.onnx_text import model_of
from tests.support.project import Project

CLASSES = 64


@pytest.fixture(scope="module")
def verify(tmp_path_factory):
    with verifier(tmp_path_factory.mktemp("store")) as function:
        yield function


def class_map(folder, leaders, **encodings):
    """Two classes lead everywhere, and the input's noise decides between them. Also gives the right map."""
    x = normal(1, 1, CLASSES, 8, 8) / 50
    x[:, :, leaders] += 4
    text = f"(float[1,{CLASSES},8,8] x) => (int64[1,1,8,8] y) {{ s = Add(x, x)  y = ArgMax<axis=1>(s) }}"
    project = save(Project(folder), model_of(text), x=x)
    return project.spec(encodings={"calibration": "calib.npz", **encodings}), x.argmax(2)


def test_near_ties_between_classes_of_distant_numbers_pass(verify, tmp_path):
    project, expected = class_map(tmp_path, [0, CLASSES - 1])
    verified = verify(project).assert_quiet(30)
    found = verified.outputs()["y"][0]
    assert sqnr_db(expected, found) < 10
    assert verified.checks["sqnr"].data["agreement"]["y"]["float"] == (found == expected).mean() < 1


def test_wrong_classes_of_neighbouring_numbers_fail_and_the_encodings_are_not_blamed(verify, tmp_path):
    project, expected = class_map(tmp_path, [CLASSES - 2, CLASSES - 1])
    verified = verify(project, spoiling(lambda classes: classes - 2))
    assert sqnr_db(expected, verified.outputs()["y"][0]) > 20
    assert (verified.statuses["sqnr"], verified.statuses["tensor-error"]) == ("fail", "pass")
    assert "0.0% the oracle's. The encodings are not the cause" in verified.checks["sqnr"].message


def test_scores_that_saturate_alike_are_no_tie(verify, tmp_path):
    text = "(float[1,16,8,8] x) => (int64[1,1,8,8] y) { a = Add(x, b) s = Sigmoid(a) y = ArgMax<axis=1>(s) }"
    project = save(Project(tmp_path), model_of(text, b=9.0), x=normal(1, 1, 16, 8, 8))
    assert verify(project.spec()).statuses["sqnr"] == "fail"


def test_the_runner_up_everywhere_is_a_warning(verify, tmp_path):
    project, _ = class_map(tmp_path, [0, 1], precision="w8a16")
    check = verify(project, spoiling(lambda classes: 1 - classes)).checks["sqnr"]
    assert (check.status, check.subjects) == ("warn", ("y",))
    assert "are not the float model's choice" in check.message


def test_clipped_scores_are_blamed_by_the_same_figure(verify, tmp_path):
    project, _ = class_map(tmp_path, [CLASSES - 2, CLASSES - 1], overrides={"s": {"range": [-1, 0.05]}})
    checks = verify(project).checks
    assert (checks["sqnr"].status, checks["tensor-error"].subjects[0]) == ("fail", "s")
    assert checks["tensor-error"].data["sqnr_db"] == pytest.approx(checks["sqnr"].data["sqnr_db"], abs=1)


def test_a_top_k_passes_though_close_scores_change_places(verify, tmp_path):
    text = "(float[4,1000] x) => (float[4,50] v, int64[4,50] i) { [top] v, i = TopK(x, k) }"
    project = save(Project(tmp_path), model_of(text, k=np.array([50])), x=normal(1, 4, 1000))
    verified = verify(project.spec(gates={"allow_float": ["top"]})).assert_quiet(30)
    assert verified.checks["sqnr"].data["agreement"]["i"]["float"] < 0.8
