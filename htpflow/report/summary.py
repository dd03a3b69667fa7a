"""The table and the findings that are printed at the end of a run."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from htpflow.checks import worst
from htpflow.engine.action import named, total_size
from htpflow.engine.result import Result
from htpflow.stages.stage import ARTIFACTS
from htpflow.text import byte_size, printable


def stage_table(pipeline: str, results: Iterable[Result]) -> str:
    heading = f"pipeline {pipeline}" if pipeline in ARTIFACTS else pipeline  # Or it would read as a stage
    rows = [(heading, "status", "time", "size", "key figure"), *map(_row, results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "{:<{}}  {:<{}}  {:>{}}  {:>{}}  {:<{}}"
    cells = ([item for pair in zip(row, widths, strict=True) for item in pair] for row in rows)
    return "\n".join(printable(layout.format(*row)).rstrip() for row in cells)


def status_lines(results: Sequence[Result]) -> str:
    """What a run would do.

    A task that needs a stale one only "may run", since its inputs may come out the same.
    """
    words = {"stale": "would run", "restored": "would restore", "failed": "would fail"}
    width = max(len(result.task.name) for result in results)
    lines = []
    for result in results:
        behind = result.status == "stale" and result.waits_for
        word = "may run" if behind else words.get(result.status, result.status)
        lines.append(printable(f"{word:15}{result.task.name:{width}}  {result.why}").rstrip())
    return "\n".join(lines)


def findings(results: Iterable[Result]) -> str:
    """Every warning and failed check, each said once however many tasks found it."""
    tasks: dict[tuple[str, str, str], list[str]] = {}
    for result in results:
        for check in result.checks:
            if check.status in ("warn", "fail"):
                tasks.setdefault((check.status, check.id, check.message), []).append(result.task.name)
    return "\n".join(
        printable(f"{'FAIL' if status == 'fail' else 'warning'} [{id}] {_first(names)}: {message}")
        for (status, id, message), names in sorted(tasks.items(), key=lambda entry: entry[0][0] == "fail")
    )


def errors(results: Iterable[Result], build: Path) -> list[str]:
    """Every error, each said once, with the log of a tool that broke."""
    said: dict[str, str] = {}
    for result in results:
        if result.error:
            logs = (f" Log: {build / result.task.group / name}" for name in result.contents)
            said.setdefault(str(result.error), f"{result.task.name}: {result.error}{''.join(logs)}")
    return list(said.values())


def _first(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _row(result: Result) -> tuple[str, str, str, str, str]:
    size = total_size(named(result.task.artifact, result.made.files)) if result.made else 0
    return (
        f"  {result.task.name.partition(':')[2]}",
        f"{result.status}, warns" if worst(result.checks) == "warn" else result.status,
        f"{result.seconds:.1f} s" if result.status == "ran" else "",
        byte_size(size) if size else "",
        result.task.figure(result.made) if result.made else "",
    )
