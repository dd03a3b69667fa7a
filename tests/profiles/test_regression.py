import json
from dataclasses import replace

import pytest

from htpflow.profiles.profile import Total
from htpflow.profiles.regression import compare_to_baseline, costliest_nodes, regression_check
from tests.support.profiles import (
    estimate,
    llama_line,
    moved_transpose,
    optrace,
    qhas,
    read,
    static,
    viewer_text,
)

BASELINE = estimate(conv=800, add=200)


def judged(profile, baseline=BASELINE, limit=5):
    return regression_check(json.loads(json.dumps(compare_to_baseline(profile, baseline))), limit)


def test_a_regression_fails_and_names_only_the_nodes_that_grew():
    check = judged(estimate(conv=700, add=350, cast=50))
    assert (check.id, check.status, check.subjects) == ("regression", "fail", ("add", "cast"))
    assert "+10.0%" in check.message
    assert "(estimate)" in check.message


def test_blame_adds_up_to_the_regression():
    check = judged(*reversed(moved_transpose()), limit=1)
    assert (
        "The change of +441 in cycles is: head +4,222, q::Transpose (no node) -3,700, (1 other node) +2, "
        "(remainder: overlap and idle time) -83." in check.message
    )
    assert (check.subjects, sum(row["delta"] for row in check.data["blame"])) == (("head",), 441)


@pytest.mark.parametrize(("conv", "limit"), [(800, 0), (850, 5), (100, 0)])
def test_staying_within_the_limit_passes(conv, limit):
    assert judged(estimate(conv=conv, add=200), limit=limit).status == "pass"


def test_a_time_that_rounds_up_is_no_regression():
    before, after = (replace(BASELINE, total=Total(cycles, usec=cycles // 1000)) for cycles in (6990, 7010))
    assert judged(after, before).status == "pass"


def test_without_a_limit_growth_is_a_warning():
    assert judged(estimate(conv=900, add=200), limit=None).status == "warn"
    assert judged(BASELINE, limit=None).status == "pass"


@pytest.mark.parametrize(
    ("baseline", "reason"),
    [
        (estimate("SA8797", conv=1), "SoCs differ (SA8797 and SA8255)"),
        (static("SA8255", conv=1), "routes differ"),
        (replace(BASELINE, measured=True), "measured"),
        (replace(BASELINE, total=Total()), "no figure in common"),
    ],
)
def test_a_baseline_of_another_kind_is_refused(baseline, reason):
    check = judged(BASELINE, baseline)
    assert (check.id, check.status) == ("baseline-mismatch", "fail")
    assert reason in check.message


def test_a_baseline_that_names_no_soc_is_compared_with_a_warning():
    assert judged(BASELINE, replace(BASELINE, soc=None)).status == "warn"
    assert judged(estimate(conv=2000), replace(BASELINE, soc=None)).status == "fail"


def test_the_static_route_is_judged_on_traffic_and_spill():
    baseline = static(conv=1000, fc=1000)
    assert judged(baseline, baseline).status == "pass"
    assert judged(static(conv=1000, fc=2000), baseline).subjects == ("fc",)
    assert "spill" in judged(static(conv=1000, fc=1000, spill=64), baseline).message


def device(cold, *warm):
    return read(viewer_text([(usec * 10, usec) for usec in (cold, *warm)]))


def test_a_device_is_judged_on_warm_inferences_beyond_their_spread():
    steady, noisy = device(500, 100, 100, 100), device(500, 90, 110, 130)
    assert judged(device(900, 100, 100, 100), steady).status == "pass"
    assert judged(noisy, steady).status == "pass"
    assert judged(device(100, 110, 110, 110), steady).subjects == ("a:b, c",)
    assert judged(device(500, 140, 160, 180), steady).status == "fail"


def test_imported_formats_are_baselines():
    assert judged(read(optrace()), read(qhas())).status == "pass"
    assert judged(read(viewer_text()), read(optrace())).status == "fail"
    slower = judged(read(llama_line(usec=20)), read(llama_line(2, usec=10)))
    assert slower.subjects == ("MUL_MAT 64:32 x 64:1 -> 32:1",)


def test_a_blown_budget_names_the_costliest_nodes():
    assert costliest_nodes(BASELINE, limit=1) == {"conv": "conv (800 cycles, 80%)"}
    assert list(costliest_nodes(static(conv=1, idle=0, fc=2), "spill_bytes")) == ["fc", "conv"]
