"""`run --dry-run`."""

from collections.abc import Collection

from htpflow.runs.run import Run
from htpflow.stages.dry_run import dry_run
from htpflow.text import printable


def print_dry_run(run: Run, selected: Collection[str]) -> int:
    """As a shell script, with a comment before each task."""
    scripts = [
        each for pipeline in run.pipelines.values() for each in dry_run(pipeline) if each[0] in selected
    ]
    for task, lines in scripts:
        print(f"# {printable(task)}", *lines, "", sep="\n")
    if not scripts:
        print("# No commands: the embedded toolchain calls libraries. `htpflow status` says what would run.")
    return 0
