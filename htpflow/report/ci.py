"""A run's results for a CI system: JUnit XML, a Markdown summary, and GitHub annotations."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from htpflow.checks import Check
from htpflow.profiles.markdown import title, total_rows
from htpflow.report.diff import Diff
from htpflow.report.snapshot import Gate, Snapshot, Tasks, unfinished
from htpflow.report.sweep import sweep_markdown
from htpflow.text import Table, counted, markdown_text, one_line

# The "file:line" in the spec that a finding should point at, or "".
Locate = Callable[[Gate, Check], str]
_MOST_ROWS = 40  # a pull request's comment holds 65,536 characters


class Comparison(NamedTuple):
    """`note` says what a build was compared with, or why it was not."""

    note: str = ""
    diff: Diff | None = None


def junit_xml(snapshots: Sequence[Snapshot], tasks: Tasks | None = None, strict: bool = False) -> str:
    """A suite for each task and a case for each check. With `strict`, a warning is a failure."""
    root = Element("testsuites", name="htpflow")
    for gate in _gates(snapshots):
        suite, seen = SubElement(root, "testsuite", name=one_line(gate.task)), Counter[str]()
        for check in gate.checks:
            seen[check.id] += 1  # CI systems fold cases of one name into one
            name = check.id if seen[check.id] == 1 else f"{check.id} ({seen[check.id]})"
            outcome = "failure" if _fails(check, strict) else "skipped" if check.status == "skip" else None
            _case(suite, name, outcome, ("Warning: " if check.status == "warn" else "") + check.message)
    for task in unfinished(snapshots, tasks):
        suite = SubElement(root, "testsuite", name=one_line(task.task))
        _case(suite, "build", "skipped" if task.blocked else "error", task.reason)
    for element in (*root, root):
        tags = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}
        element.attrib.update({name: str(len(element.findall(f".//{tag}"))) for name, tag in tags.items()})
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, "unicode")}\n'


def summary_markdown(
    builds: Sequence[tuple[Snapshot, Comparison]], tasks: Tasks | None = None, strict: bool = False
) -> str:
    """For a pull request. The verdict and the findings, what moved, and what was not verified."""
    snapshots = [snapshot for snapshot, _ in builds]
    stopped = unfinished(snapshots, tasks)
    bad = stopped or any(_fails(check, strict) for gate in _gates(snapshots) for check in gate.checks)
    blocks = [f"## htpflow: {'failed' if bad else 'passed'}"]
    rows = [(task.task, "blocked" if task.blocked else "broke", task.reason) for task in stopped]
    blocks += _capped(("Task", "Status", "Reason"), rows)
    for stem in dict.fromkeys(each.name.partition("@")[0] for each in snapshots if "@" in each.name):
        variants = (each for each in snapshots if each.name.startswith(f"{stem}@"))
        blocks += [f"### {markdown_text(stem)}", sweep_markdown(variants, tasks)]
    for snapshot, comparison in builds:
        blocks += _pipeline_blocks(snapshot, comparison)
    return "\n\n".join(blocks) + "\n"


def annotations(
    snapshots: Sequence[Snapshot], locate: Locate, tasks: Tasks | None = None, strict: bool = False
) -> list[str]:
    """A GitHub workflow command for each finding, and for each task that broke. Print one a line."""
    lines = [
        _command(
            "error" if _fails(check, strict) else "warning",
            locate(gate, check),
            f"{gate.task} {check.id}",
            check.message,
        )
        for gate in _gates(snapshots)
        for check in gate.checks
        if check.status in ("fail", "warn")
    ]
    broken = (task for task in unfinished(snapshots, tasks) if not task.blocked)
    return lines + [_command("error", task.place, task.task, task.reason) for task in broken]


def _gates(snapshots: Sequence[Snapshot]) -> Iterator[Gate]:
    return (gate for snapshot in snapshots for gate in snapshot.current())


def _fails(check: Check, strict: bool) -> bool:
    return check.status == "fail" or (strict and check.status == "warn")


def _lines(text: str) -> list[str]:
    return [one_line(line) for line in text.replace("\r\n", "\n").split("\n")]


def _case(suite: Element, name: str, outcome: str | None, message: str) -> None:
    case = SubElement(suite, "testcase", classname=suite.attrib["name"], name=one_line(name))
    lines = _lines(message)
    detail = SubElement(case, outcome, message=lines[0]) if outcome else SubElement(case, "system-out")
    detail.text = "\n".join(lines)


def _command(level: str, place: str, heading: str, message: str) -> str:
    def data(text: str) -> str:
        return "%0A".join(line.replace("%", "%25") for line in _lines(text))

    file, _, line = place.rpartition(":")
    properties = ({"file": file, "line": line} if place else {}) | {"title": heading}
    escaped = (
        f"{key}={data(text).replace(':', '%3A').replace(',', '%2C')}" for key, text in properties.items()
    )
    return f"::{level} {','.join(escaped)}::{data(message)}"


def _pipeline_blocks(snapshot: Snapshot, comparison: Comparison) -> list[str]:
    checks = [(gate, check) for gate in snapshot.current() for check in gate.checks]
    count = Counter(check.status for _, check in checks)
    blocks = [
        f"### {markdown_text(snapshot.name)}",
        f"{counted(len(checks), 'check')}: {count['fail']} failed, {count['warn']} warned, "
        f"{count['skip']} skipped, {count['pass']} passed.",
    ]
    findings = [
        (gate.name, check.id, status, check.message)
        for status in ("fail", "warn", "pass")
        for gate, check in checks
        if check.status == status and (status != "pass" or check.id == "regression")
    ]
    blocks += _capped(("Task", "Check", "Status", "Message"), findings) + _figures(snapshot, comparison)
    if skips := [(gate.name, check.id, check.message) for gate, check in checks if check.status == "skip"]:
        table = _capped(("Task", "Check", "Reason"), skips)
        blocks += ["<details><summary>Not verified</summary>", *table, "</details>"]
    return blocks


def _figures(snapshot: Snapshot, comparison: Comparison) -> list[str]:
    note = [markdown_text(comparison.note)] if comparison.note else []
    if comparison.diff:
        return ["#### What moved", *note, comparison.diff.markdown(top=5)]
    profiles = [
        (title(gate.profile), "; ".join(map(": ".join, total_rows(gate.profile)[:2])))
        for gate in snapshot.current()
        if gate.profile
    ]
    return note + _capped(("Profile", "Totals"), profiles)


def _capped(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    more = [f"And {len(rows) - _MOST_ROWS} more in report.html."] if len(rows) > _MOST_ROWS else []
    return [Table(header, rows[:_MOST_ROWS]).markdown(), *more] if rows else []
