from xml.etree.ElementTree import fromstring

import pytest

from htpflow.checks import failed, passed, skipped, warned
from htpflow.report.ci import Comparison, annotations, junit_xml, summary_markdown
from htpflow.report.diff import diff_snapshots
from htpflow.report.snapshot import Snapshot
from tests.support.builds import HOSTILE, write_build, write_gate
from tests.support.profiles import estimate

TASKS = [
    {"name": "net:model", "status": "failed", "needs": []},
    {"name": "net:calibrate", "status": "blocked", "needs": ["net:model"]},
    {"name": "net:profile", "status": "failed", "needs": [], "error": "The device\ndropped."},
]


@pytest.fixture
def snapshot(tmp_path):
    checks = passed("a", "Fine."), failed("a", HOSTILE), warned("b", "Odd."), skipped("c", "No device.")
    write_gate(tmp_path / "net", "model", *checks)
    return Snapshot.read(tmp_path / "net")


def test_junit_has_a_case_for_each_check_and_each_unfinished_task(snapshot):
    root = fromstring(junit_xml([snapshot], TASKS))
    assert [(case.get("classname"), case.get("name"), case[0].tag) for case in root.iter("testcase")] == [
        ("net:model", "a", "system-out"),
        ("net:model", "a (2)", "failure"),
        ("net:model", "b", "system-out"),
        ("net:model", "c", "skipped"),
        ("net:calibrate", "build", "skipped"),
        ("net:profile", "build", "error"),
    ]
    assert [root.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["6", "1", "1", "2"]
    assert root.find(".//failure").text == HOSTILE.replace("\x1b", "\\x1b")


def test_strict_turns_a_warning_into_a_failure_in_every_format(tmp_path):
    write_gate(tmp_path, "model", warned("b", "Odd."))
    warning = Snapshot.read(tmp_path)
    for strict, failures, verdict, level in (
        (False, "0", "passed", "::warning"),
        (True, "1", "failed", "::error"),
    ):
        assert fromstring(junit_xml([warning], strict=strict)).get("failures") == failures
        assert summary_markdown([(warning, Comparison())], strict=strict).startswith(f"## htpflow: {verdict}")
        assert annotations([warning], lambda *_: "", strict=strict)[0].startswith(level)


def test_annotations_point_at_the_spec_and_stay_on_one_line(snapshot):
    error, warning, broken = annotations(
        [snapshot], lambda gate, check: f"a,b:c.yaml:{len(gate.stage)}", TASKS
    )
    assert warning == "::warning file=a%2Cb%3Ac.yaml,line=5,title=net%3Amodel b::Odd."
    assert broken == "::error title=net%3Aprofile::The device%0Adropped."
    assert error.endswith("\\x1b[2J%0A::error::%250A")


def test_the_summary_lists_findings_and_unfinished_tasks_as_text(snapshot):
    text = summary_markdown([(snapshot, Comparison())], TASKS)
    assert all(
        part in text for part in ("Blocked by net:model.", "No device.", "&lt;img", "1 failed, 1 warned")
    )
    assert "<img" not in text


def test_the_summary_has_the_profile_diff_or_else_the_totals(tmp_path):
    before, after = (write_build(tmp_path / "net", profile=estimate(conv=n)) for n in (1000, 1500))
    assert "+500 (+50.0%)" in summary_markdown([(after, Comparison("", diff_snapshots(before, after)))])
    assert "Cycles, elapsed: 1,500" in summary_markdown([(after, Comparison())])
