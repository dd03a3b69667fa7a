"""What a run prints when it ends."""

from typing import TextIO

from htpflow.engine.result import Result
from htpflow.report.progress import print_error
from htpflow.report.summary import errors, findings, stage_table
from htpflow.runs.run import Run


def print_closing(run: Run, results: list[Result], stream: TextIO) -> None:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(result.task.group, []).append(result)
    for group, own in groups.items():
        print(f"\n{stage_table(group, own)}", file=stream)
    if found := findings(results):
        print(f"\n{found}", file=stream)
    stream.flush()
    for error in errors(results, run.options.build):
        print_error(error)
