"""Build, and record the inputs, hub revisions, tool versions and artifacts in <spec>.lock.

`htpflow run --locked` then fails on any drift from it.
"""

import argparse

from htpflow.cli.arguments import add_specs
from htpflow.runs.lock import write_locks
from htpflow.runs.run import Run
from htpflow.runs.summary import failure_status
from htpflow.runs.workspace import Workspace
from htpflow.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_specs(parser)


def run(args: argparse.Namespace) -> int:
    with Workspace() as workspace:
        build = Run(workspace, workspace.load(args.specs))
        results = build.execute(build.tasks)
        if status := failure_status(build, results, "Nothing was locked"):
            return status
        for path in write_locks(build, results):
            print(printable(f"Wrote {path}. Commit it, and build with `htpflow run --locked`."))
    return 0
