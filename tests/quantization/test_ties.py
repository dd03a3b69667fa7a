"""Kernels that need equal encodings: Pad and the scatters."""

import numpy as np
import pytest

from htpflow.model.sqnr import sqnr_db
from tests.support import accuracy
from tests.support.quantizing import Build, entry, model, save, save_encodings

PADS = np.array([0, 0, 1, 1, 0, 0, 1, 1])
PAD = "(float[1,2,4,4] x) => (float[1,2,6,6] y) { y = Pad(x, pads, value) }"
SCATTER = """(float[1,64,8] cache, float[1,1,8] row) => (float[1,64,8] y) {
    y = ScatterElements<axis=1>(cache, at, row)
}"""
RANDOM = np.random.default_rng(0)
UNIT = RANDOM.random((2, 1, 2, 4, 4), np.float32)


def grid(build, name):
    return build.entries[name]["scale"], build.entries[name]["offset"]


@pytest.mark.parametrize("method", ["minmax", "percentile"])
def test_a_pad_and_its_input_share_a_range_that_holds_the_pad_value(project, method):
    save(project, model(PAD, pads=PADS, value=np.float32(-0.5)), x=UNIT)
    build = Build(project, encodings={"calibration": "calib.npz", "method": method})
    assert grid(build, "x") == grid(build, "y")
    assert build.oracle(x=UNIT[0])[0, 0, 0, 0] == pytest.approx(-0.5, abs=0.004)


def test_a_file_may_leave_out_a_pads_output(project):
    save(project, model(PAD, pads=PADS, value=np.float32(-0.5)))
    build = Build(project, encodings=save_encodings(project, [entry("x", 1 / 255, 0)]))
    assert build.oracle(x=UNIT[0])[0, 0, 0, 0] == pytest.approx(-0.5, abs=0.004)
    [change] = build.checks(build.encodings)["encodings-changed"].data["changes"]
    assert (change["tensor"], change["node"], change["cause"]) == ("x", "pad_y", "tie")


@pytest.mark.parametrize("value", [-np.inf, -3.4e38, 1e9])
def test_an_infinite_pad_value_saturates(project, value):
    save(project, model(PAD, pads=PADS, value=np.float32(value)), x=UNIT - 0.5)
    build = Build(project)
    assert {check.status for check in build.checks(build.calibrate).values()} == {"pass"}
    y = build.oracle(x=UNIT[0] - 0.5)
    assert sqnr_db(UNIT[0] - 0.5, y[..., 1:-1, 1:-1]) > 40
    assert y[0, 0, 0, 0] == pytest.approx(np.sign(value) / 2, abs=0.05)


def test_a_scatters_operands_and_output_share_the_union_of_their_ranges(project):
    cache, row = np.zeros((1, 1, 64, 8), np.float32), np.full((1, 1, 1, 8), -3, np.float32)
    cache[0, 0, 5] = 48  # The row that is overwritten.
    save(project, model(SCATTER, at=np.full((1, 1, 8), 5)), cache=cache, row=row)
    build = Build(project)
    assert grid(build, "cache") == grid(build, "row") == grid(build, "y") == ([np.float32(0.2)], [-15])
    assert not build.facts["conversions"]


@pytest.mark.parametrize("overrides", [{}, {"cache": {"range": [0, 1]}, "s": {"range": [0, 1]}}])
def test_the_emulator_keeps_a_scattered_row_and_a_pad_value(project, tmp_path, overrides):
    """Overrides that break the ties cost a conversion each, and no accuracy."""
    source = model(
        """(float[1,1024,64] cache, float[1,1,64] row, int64[1,1,64] at, float[1,2,4,4] x)
            => (float[1,1024,64] y, float[1,2,6,6] padded) {
            y = ScatterElements<axis=1>(cache, at, row)  s = Mul(x, x)  padded = Pad(s, pads, value)
        }""",
        pads=PADS,
        value=np.float32(-0.5),
    )
    arrays = {
        "cache": RANDOM.random((1, 1, 1024, 64), np.float32),
        "row": RANDOM.normal(0, 9, (1, 1, 1, 64)).astype(np.float32),
        "at": np.full((1, 1, 1, 64), 7),
        "x": UNIT[:1],
    }
    save(project, source, **arrays)
    project.spec(encodings={"calibration": "calib.npz", "precision": "w8a16", "overrides": overrides})
    with accuracy.verifier(tmp_path / "store") as verify:
        checks = verify(project).checks
    assert checks["oracle-lsb"].data["max_lsb"] <= 2
    assert checks["sqnr"].data["outputs"]["padded"] > 80
