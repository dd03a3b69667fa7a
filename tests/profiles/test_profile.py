import json
import subprocess
import sys
from dataclasses import replace

import pytest

from htpflow.errors import InputError
from htpflow.profiles.markdown import profile_markdown
from htpflow.profiles.profile import Profile, Run, Runs, combined
from tests.support.profiles import ROOT, estimate, read, static, validate, viewer_text


def test_json_round_trips_and_follows_its_schema():
    for profile in (estimate(conv=5), static(conv=5), read(viewer_text())):
        document = json.loads(json.dumps(profile.to_json()))
        validate(document, "profile")
        assert Profile.from_json(document) == profile


def test_a_figure_that_the_source_lacks_is_null():
    assert static(conv=5).to_json()["total"]["cycles"] is None


def test_unknown_fields_are_ignored_and_missing_ones_are_none():
    document = {
        "route": "static",
        "later": 1,
        "total": {"cycles": 3, "x": 1},
        "ops": [{"node": "a", "x": []}],
    }
    profile = Profile.from_json(document)
    assert (profile.total.cycles, profile.total.usec, profile.ops[0].node) == (3, None, "a")


@pytest.mark.parametrize(
    "damage",
    [
        {"total": []},
        {"total": {"cycles": "3"}},
        {"total": {"usec": float("nan")}},
        {"ops": [3]},
        {"schema": 2},
    ],
)
def test_a_damaged_or_newer_profile_is_refused(damage):
    with pytest.raises(InputError):
        Profile.from_json(estimate(conv=5).to_json() | damage)


def test_one_interrupted_inference_moves_neither_the_latency_nor_the_spread():
    runs = Runs(Run(900), tuple(Run(usec) for usec in (99, 100, 100, 101, 5000)))
    assert (replace(estimate(conv=5), runs=runs).latency_usec, runs.spread_percent("usec")) == (100, 1)


def test_parts_are_summed_inference_by_inference():
    part = read(viewer_text())
    whole = combined({"part1": part, "part2": part})
    assert (whole.total.usec, whole.latency_usec, whole.total.cycles, len(whole.ops)) == (180, 64, None, 6)


def test_a_total_that_one_part_lacks_is_unknown():
    assert combined({"a": static(conv=1), "b": static(conv=2, spill=None)}).total.spill_bytes is None


def test_parts_of_different_socs_are_not_summed():
    with pytest.raises(InputError, match="one SoC"):
        combined({"a": estimate(conv=1), "b": estimate("SA8797", conv=1)})


def test_markdown_labels_estimates_and_ranks_nodes():
    text = profile_markdown(estimate(add=100, conv=300))
    assert "not a measurement" in text
    assert text.index("| conv |") < text.index("| add  |")
    assert "75.0%" in text


def test_markdown_keeps_the_cold_inference_apart():
    rows = [" ".join(line.split()) for line in profile_markdown(read(viewer_text())).splitlines()]
    assert "| Cold, the first | 90 us | 3,010 |" in rows
    assert "| Warm, median of 3 | 32 us | 1,110 |" in rows


def test_profiles_and_reports_import_no_heavy_library():
    modules = "profiles.read", "profiles.regression", "report.html", "report.sweep", "report.ci"
    code = f"import sys, {', '.join(f'htpflow.{name}' for name in modules)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"numpy", "onnx", "rich", "jinja2", "jsonschema"} & set(loaded)
