"""Say what would run, and why. Runs nothing."""

import argparse
import json
from dataclasses import replace

from htpflow.cli.arguments import add_selection
from htpflow.report.progress import print_error
from htpflow.report.summary import errors, findings, status_lines
from htpflow.runs.run import Run
from htpflow.runs.workspace import Workspace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in the form of `run --json`")


def run(args: argparse.Namespace) -> int:
    with Workspace() as workspace:
        build = Run(workspace, workspace.load(args.specs))
        build.session.ask_shared_caches()
        probes = map(build.session.probe, build.select(args.stage).values())
        results = [replace(result, why=build.reasons.why(result)) for result in probes]
    if args.json:
        ok = not any(result.exit_code for result in results)
        print(json.dumps({"ok": ok, "tasks": [result.to_json() for result in results]}))
    else:
        print(status_lines(results))
        if found := findings(result for result in results if result.status == "failed"):
            print(f"\n{found}")
    for error in errors(results, build.options.build):
        print_error(error)
    return max((result.exit_code for result in results if result.error), default=0)
