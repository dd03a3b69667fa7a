"""Say what would run, and why. Runs nothing."""

import argparse
import json
import sys
from dataclasses import replace

from htpflow.cli.run import add_selection
from htpflow.engine.store import Store, default_root
from htpflow.profiles.tables import printable
from htpflow.report.progress import Progress, print_error
from htpflow.report.summary import errors, findings
from htpflow.runs.executors import executor_for
from htpflow.runs.run import Options, Run
from htpflow.spec.load import load_specs

_WORDS = {"stale": "would run", "restored": "would restore", "failed": "would fail", "blocked": "blocked"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument("--json", action="store_true", help="print JSON in the form of `run --json`")


def run(args: argparse.Namespace) -> int:
    store = Store(default_root())
    pipelines = load_specs(args.specs, store.remember)
    build = Run(pipelines, store, executor_for(store, pipelines), Options(), Progress(sys.stderr))
    probes = map(build.session.probe, build.select(args.stage).values())
    results = [replace(result, why=build.reasons.why(result)) for result in probes]
    store.close()
    if args.json:
        ok = not any(result.exit_code for result in results)
        print(json.dumps({"ok": ok, "tasks": [result.to_json() for result in results]}))
    else:
        width = max(len(result.task.name) for result in results)
        for result in results:
            word = (
                "may run"
                if result.status == "stale" and result.waits_for
                else _WORDS.get(result.status, "fresh")
            )
            print(printable(f"{word:15}{result.task.name:{width}}  {result.why}").rstrip())
        if found := findings(result for result in results if result.status == "failed"):
            print(f"\n{found}")
    for error in errors(results, build.options.build):
        print_error(error)
    return max((result.exit_code for result in results if result.error), default=0)
