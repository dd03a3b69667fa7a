"""Build, and record the inputs, hub revisions, tool versions and artifacts in <spec>.lock.

`htpflow run --locked` then fails on any drift from it.
"""

import argparse
import sys

from htpflow.cli.run import add_specs
from htpflow.runs.closing import print_closing
from htpflow.runs.lock import write_locks
from htpflow.runs.opening import open_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_specs(parser)


def run(args: argparse.Namespace) -> int:
    with open_run(args.specs) as build:
        results = build.execute(build.tasks)
        print_closing(build, results, sys.stdout, tables=False)
        if status := max(result.exit_code for result in results):
            print("Nothing was locked, because the build failed.", file=sys.stderr)
            return status
        for path in write_locks(build, results):
            print(f"Wrote {path}. Commit it, and build with `htpflow run --locked`.")
    return 0
