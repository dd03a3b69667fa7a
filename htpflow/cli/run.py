"""Build the specs. Only stale stages run."""

import argparse
import json
import sys
from pathlib import Path

from htpflow.engine.admission import usable_cores
from htpflow.engine.store import Store, default_root
from htpflow.report.progress import Progress
from htpflow.runs.closing import print_closing
from htpflow.runs.executors import executor_for
from htpflow.runs.run import Options, Run
from htpflow.runs.signals import exit_on_signals
from htpflow.spec.load import load_specs


def add_selection(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("specs", nargs="+", type=Path, metavar="SPEC", help="a spec, or a folder of specs")
    parser.add_argument(
        "--stage", help="only this stage, such as profile or context:SM8650, and what it needs"
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    parser.add_argument(
        "--json", action="store_true", help="print the result as JSON, and the rest on stderr"
    )
    parser.add_argument("-j", "-n", "--jobs", type=_count, default=usable_cores(), help="default: all cores")
    parser.add_argument("-a", "--force", action="store_true", help="run the tools despite the store")
    parser.add_argument(
        "-k", "--keep-going", action="store_true", help="after a failure, build all that can be"
    )
    parser.add_argument("--strict", action="store_true", help="fail on warnings")
    parser.add_argument(
        "--scheduler", metavar="ADDRESS", help="run the tools on this Dask scheduler's workers"
    )


def run(args: argparse.Namespace) -> int:
    exit_on_signals()
    stream = sys.stderr if args.json else sys.stdout
    store = Store(default_root())
    options = Options(args.jobs, args.force, args.keep_going, args.strict)
    pipelines = load_specs(args.specs, store.remember)
    executor = executor_for(store, pipelines, args.scheduler)
    try:
        build = Run(pipelines, store, executor, options, Progress(stream))
        results = build.execute(build.select(args.stage))
    finally:
        executor.close()
    print_closing(build, results, stream)
    status = max(result.exit_code for result in results)
    if args.json:
        print(json.dumps({"ok": status == 0, "tasks": [result.to_json() for result in results]}))
    return status


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("give a whole number from 1 up")
    return int(text)
