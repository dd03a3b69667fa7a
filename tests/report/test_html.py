import os
import shutil
from pathlib import Path

import pytest

from htpflow.checks import failed, passed, skipped, warned
from htpflow.cli import report as report_command
from htpflow.errors import InputError
from htpflow.report.html.page import write_report
from htpflow.report.snapshot import Snapshot
from tests.support.browser import chromium
from tests.support.builds import HOSTILE, write_build, write_crowded_build, write_gate
from tests.support.profiles import command, estimate, hextimate, optrace, read

SHOWN = HOSTILE.replace("\x1b", "\\x1b")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("build") / "net"
    previous = write_build(folder)
    profile = estimate(n10=900, n9=10000, n2=80, **{HOSTILE: 5000})
    write_gate(folder, "profile:SA8255", warned("slow", "Slow."), profile=profile, trace=hextimate(HOSTILE))
    write_gate(
        folder, "context:SM8650", failed("float-fallback", HOSTILE, ["other"]), needs=["model"], size=2000
    )
    write_gate(folder, "bundle", skipped("loads", "It cannot run on x86."), size=3000)
    tensors = passed("tensor-error", "Ranked.", tensors=[{"name": HOSTILE, "sqnr_db": 12.5}])
    write_gate(folder, "verify:SM8550", passed("sqnr", "Close.", sqnr_db=30, outputs={"y": 30}), tensors)
    tasks = [
        {"name": "net:verify:SM8650", "status": "blocked", "needs": ["net:context:SM8650"]},
        {"name": "net:context:SM8650", "status": "failed", "needs": ["net:model"]},
        {"name": "net:context:SM8750", "status": "failed", "needs": [], "error": "The compiler crashed."},
        {"name": "other:model", "status": "failed", "needs": []},
    ]
    return write_report(folder, Snapshot.read(folder), previous, tasks)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = shutil.which("chromium")
    if program is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("chromium is not on PATH")
    with chromium(program, tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


@pytest.fixture
def page(browser, report):
    browser.open(report)
    return browser


def test_the_page_fetches_nothing_and_logs_no_error(page, report):
    assert [event["request"]["url"] for event in page.seen("Network.requestWillBeSent")] == [report.as_uri()]
    assert page.seen("Log.entryAdded") == page.seen("Runtime.exceptionThrown") == []


def test_hostile_names_stay_text_in_every_section(page):
    assert (page.texts("img"), len(page.texts("script")), page.texts("head title")) == (
        [],
        1,
        ["net: htpflow report"],
    )
    for selector in (
        "#findings",
        "#diff",
        "#profiles .bars",
        ".timeline",
        "#profiles .sortable",
        "#accuracy",
    ):
        assert SHOWN in page.texts(selector)[0], selector


def test_the_node_table_sorts_figures_by_value_and_names_naturally(page):
    def order_after_clicking(column):
        page.click(f"#profiles .sortable th:nth-child({column}) button")
        return page.texts("#profiles .sortable td:first-child")

    assert order_after_clicking(3) == ["n9", SHOWN, "n10", "n2"]
    assert order_after_clicking(3) == ["n2", "n10", SHOWN, "n9"]
    assert order_after_clicking(1) == [SHOWN, "n2", "n9", "n10"]


def test_the_stage_graph_has_a_colour_for_each_status(page):
    def stroke(task):
        return page.evaluate(
            f"getComputedStyle(document.querySelector('[data-task=\"net:{task}\"] rect')).stroke"
        )

    assert len({stroke(task) for task in ("model", "profile:SA8255", "context:SM8650", "verify:SM8650")}) == 4
    assert stroke("context:SM8750") == stroke("context:SM8650")
    assert len(page.texts(".graph g")) == 8


def test_each_section_shows_its_facts(page):
    assert page.texts(".timeline .lane") == ["DMA", "FG"]
    assert page.texts("#accuracy .bars .number") == ["12.5 dB", "30.0 dB"]
    facts = {
        "#findings": ["The compiler crashed.", "Slow.", "It is valid.", "other"],
        "#diff": ["+5,980 (+59.8%)", "New: context:SM8650, bundle."],
        "#sizes": ["The FCB is 75%"],
        "#not-verified": [
            "cannot run on x86",
            "Blocked by net:context:SM8650",
            "never run",
            "ran on a device",
        ],
    }
    for selector, expected in facts.items():
        assert [fact for fact in expected if fact not in page.texts(selector)[0]] == []


def test_a_failure_leads_the_page_and_a_passing_build_leads_with_its_figures(page, tmp_path):
    first = "main > :first-child"
    assert page.texts(f"{first} h2, {first} h3") == ["What failed", "broke", "float-fallback", "slow"]
    page.open(write_report(tmp_path / "net", write_build(tmp_path / "net")))
    assert page.texts(f"{first} b")[0] == "3 passed"


def test_a_warning_that_failed_a_strict_run_leads_too(tmp_path):
    write_gate(tmp_path / "net", "model", warned("odd", "Odd."))
    tasks = [{"name": "net:model", "status": "failed", "needs": []}]
    assert (
        "What failed"
        in write_report(tmp_path / "net", Snapshot.read(tmp_path / "net"), None, tasks).read_text()
    )


# Elements whose content is wider than they are, unless they scroll or end in an ellipsis.
OVERFLOWING = """Array.from(document.querySelectorAll("html, body *:not(svg *), foreignObject > div"))
    .filter(e => e.clientWidth && e.scrollWidth > e.clientWidth + 1)
    .filter(e => !e.matches(".scrolls, .table, .clipped, .lane"))
    .map(e => e.outerHTML.slice(0, 80))"""


def test_text_stays_in_its_boxes_in_a_crowded_build(browser, tmp_path):
    previous = write_crowded_build(tmp_path / "net")
    browser.open(write_report(tmp_path / "net", Snapshot.read(tmp_path / "net"), previous))
    browser.evaluate("document.querySelectorAll('details').forEach(e => e.open = true)")
    for width in (360, 1280):
        browser.resize(width)
        assert browser.evaluate(OVERFLOWING) == []
    assert browser.evaluate(OVERFLOWING.replace(".scrolls, .table, ", "")) == []
    assert browser.texts(".finding h3") == ["regression", "spill"]
    assert "13 tasks" in browser.texts(".graph")[0]


def test_the_same_build_gives_the_same_bytes_anywhere(tmp_path):
    folders = tmp_path / "a" / "net", tmp_path / "b" / "net"
    assert len({write_report(folder, write_build(folder)).read_bytes() for folder in folders}) == 1


def test_a_device_profile_has_its_lanes_and_lifts_the_caveat(tmp_path):
    write_gate(tmp_path, "profile:SM8550", profile=read(optrace()), trace=optrace())
    text = write_report(tmp_path, Snapshot.read(tmp_path)).read_text()
    assert all(lane in text for lane in ("HMX 256", "HVX 512", "HVX 513"))
    assert "ran on a device" not in text


def test_a_long_trace_draws_a_bounded_timeline(tmp_path):
    trace = hextimate()
    trace["traceEvents"] = [{**trace["traceEvents"][0], "ts": 200 * index} for index in range(5000)]
    write_gate(tmp_path, "profile:SA8255", profile=estimate(conv=1), trace=trace)
    assert 300 < write_report(tmp_path, Snapshot.read(tmp_path)).read_text().count("<rect") < 600


def test_an_empty_build_and_a_damaged_trace_still_give_a_report(tmp_path):
    assert "No profile was built." in write_report(tmp_path / "net", Snapshot("net")).read_text()
    write_gate(tmp_path, "profile:SA8255", profile=estimate(conv=1), trace=["no trace"])
    assert "cannot be read" in write_report(tmp_path, Snapshot.read(tmp_path)).read_text()


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ([], ["net@a", "net@b", "network"]),
        (["specs/net.yaml"], ["net@a", "net@b"]),
        (["build/net@b"], ["net@b"]),
    ],
)
def test_the_command_rewrites_the_reports_and_prints_their_paths(
    tmp_path, monkeypatch, capsys, arguments, names
):
    monkeypatch.chdir(tmp_path)
    for name in ("net@a", "net@b", "network"):
        write_build(Path("build", name))
    assert command(report_command, *arguments) == 0
    written = [str(path) for path in sorted(Path("build").rglob("report.html"))]
    assert capsys.readouterr().out.split() == written == [f"build/{name}/report.html" for name in names]


def test_the_command_does_not_take_a_pipeline_called_model_for_a_stage(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_build(Path("build/model"))
    command(report_command)
    assert capsys.readouterr().out == "build/model/report.html\n"


def test_the_command_keeps_a_runs_diff_until_the_folder_changes(tmp_path):
    previous = write_build(tmp_path, size=1000)
    report = write_report(tmp_path, write_build(tmp_path, size=1500), previous)
    command(report_command, tmp_path)
    assert "+500 B" in report.read_text()
    write_build(tmp_path, size=3000)
    command(report_command, tmp_path)
    assert ("+500 B" in report.read_text(), "3.0 kB" in report.read_text()) == (False, True)


def test_the_command_says_when_nothing_is_built(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="Nothing is built"):
        command(report_command, "net.yaml")
