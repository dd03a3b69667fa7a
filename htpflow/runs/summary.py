"""What a run prints when it ends."""

import sys
from collections.abc import Iterator
from typing import TextIO

from htpflow.checks import worst
from htpflow.engine.outputs import content_digest
from htpflow.engine.result import Result
from htpflow.report.progress import print_error
from htpflow.report.summary import errors, findings, stage_table
from htpflow.runs.run import NOT_STARTED, Run
from htpflow.text import printable


def print_summary(run: Run, results: list[Result], stream: TextIO, *, tables: bool = True) -> None:
    moved = (
        f"{printable(group)}, since its previous build:\n{text}" for group, text in run.moved.items() if text
    )
    for block in filter(None, (*(_tables(run, results) if tables else ()), *moved, findings(results))):
        print(f"\n{block}", file=stream)
    if run.options.strict and any(worst(result.checks) == "warn" for result in results):
        print("With --strict, a warning fails its gate.", file=stream)
    if not run.options.keep_going and any(result.why == NOT_STARTED for result in results):
        print("The run stopped at the first failure. --keep-going (doit: --continue) does not.", file=stream)
    stream.flush()
    for error in errors(results, run.options.build):
        print_error(error)


def failure_status(run: Run, results: list[Result], consequence: str) -> int:
    """Print the findings and return the exit code, for a command that needs a passing build."""
    print_summary(run, results, sys.stdout, tables=False)
    if status := max(result.exit_code for result in results):
        print(f"{consequence}, because the build failed.", file=sys.stderr)
    return status


def _tables(run: Run, results: list[Result]) -> Iterator[str]:
    """A table of stages for each pipeline, and one of variants for each matrix."""
    by_spec: dict[str, list[Result]] = {}
    for result in results:
        by_spec.setdefault(run.pipelines[result.task.group].spec.stem, []).append(result)
    for stem, own in by_spec.items():
        is_plain = len({result.task.group for result in own}) == 1
        yield stage_table(own[0].task.group, own) if is_plain else f"{printable(stem)}\n{_sweep(run, own)}"


def _sweep(run: Run, results: list[Result]) -> str:
    stopped = [{"name": it.task.name, "status": it.status} for it in results if not it.usable]

    def read() -> str:
        from htpflow.report.snapshot import Snapshot
        from htpflow.report.sweep import sweep_text

        groups = dict.fromkeys(result.task.group for result in results)
        return sweep_text((Snapshot.read(run.options.build / group) for group in groups), stopped)

    groups = {result.task.group for result in results}
    shown = [
        [
            result.task.name,
            result.status == "blocked",
            result.artifacts_in_place or result.task.name in run.built,
        ]
        + [content_digest(each) for each in result.contents.values()]
        for result in run.session.results.values()
        if result.task.group in groups
    ]
    return str(run.session.store.remember(["sweep", sorted(shown), stopped], read))
