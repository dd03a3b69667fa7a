"""Build the specs. Only stale stages run."""

import argparse
import json
import os
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from htpflow.cli.arguments import add_jobs, add_selection
from htpflow.errors import InputError, SpecError
from htpflow.report.progress import print_error
from htpflow.runs.workspace import Options, Workspace, default_jobs
from htpflow.text import printable

if TYPE_CHECKING:
    from htpflow.runs.ci import CiOutput
    from htpflow.spec.pipeline import Pipeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)
    add = parser.add_argument
    add("--json", action="store_true", help="print the result as JSON, and the rest on stderr")
    add_jobs(parser)
    add("-a", "--force", action="store_true", help="run the tools even if their results are cached")
    add("--dry-run", action="store_true", help="print the SDK's commands, and run nothing")
    add("--scheduler", metavar="ADDRESS", help="run the tools on this Dask scheduler's workers")
    add = parser.add_argument_group("for CI").add_argument
    add("-k", "--keep-going", action="store_true", help="after a failure, build all that does not need it")
    add("--strict", action="store_true", help="fail on warnings")
    add("--locked", action="store_true", help="fail on any drift from what `htpflow lock` recorded")
    add("--junit", type=Path, metavar="FILE", help="write JUnit XML, with a case for each check")
    add("--summary", type=Path, metavar="FILE", help="write a Markdown summary, with what moved")
    add(
        "--base", metavar="REV", help="the git revision that --summary compares with (default: a GitHub PR's)"
    )
    add(
        "--annotations",
        action=argparse.BooleanOptionalAction,
        default=os.environ.get("GITHUB_ACTIONS") == "true",
        help="print annotations that point at the spec's lines (default: on GitHub Actions)",
    )


def run(args: argparse.Namespace) -> int:
    if args.dry_run and args.json:
        raise InputError("--dry-run prints a shell script. For JSON, use `htpflow status --json`.")
    if args.base and not args.summary:
        raise InputError("--base names what the summary compares with. Add --summary FILE.")
    stream = sys.stderr if args.json else sys.stdout
    try:
        return _run(args, stream)
    except SpecError as error:
        if _wants_ci_output(args):
            from htpflow.runs.ci import CiOutput

            with suppress(InputError):  # Report the first error, not this one.
                _write_ci_output(CiOutput.of_error(error), args, stream)
        raise


def _run(args: argparse.Namespace, stream: TextIO) -> int:
    jobs = args.jobs or default_jobs(args.scheduler)
    options = Options(jobs, args.force, args.keep_going, args.strict, args.scheduler)
    with Workspace(options, stream, eager=not args.dry_run) as workspace:
        pipelines = workspace.load(args.specs)
        # Only now, so that the workers start while doit and the stages are imported.
        from htpflow.runs.run import Run
        from htpflow.runs.summary import print_summary

        build = Run(workspace, pipelines)
        tasks = build.select(args.stage)
        if args.dry_run:
            return _print_commands(pipelines, tasks)
        results, drift = [], []
        if args.base:
            from htpflow.runs.base import check_base

            check_base(build, args.base)
        if args.locked:
            from htpflow.runs.lock import drift_after, drift_before

            drift = drift_before(build)
        if not drift:
            results = build.execute(tasks)
            print_summary(build, results, stream)
            drift = drift_after(build, results, whole=args.stage is None) if args.locked else []
        if args.summary or (build.built and build.session.store.shared):
            from htpflow.runs.base import record_builds

            record_builds(build, {result.task.group for result in results})
        if _wants_ci_output(args):
            from htpflow.runs.ci import CiOutput

            _write_ci_output(CiOutput.of_run(build, results, drift, args.base), args, stream)
    for line in drift:
        print_error(line)
    status = max([int(bool(drift)), *(result.exit_code for result in results)])
    if args.json:
        outcome = {"ok": status == 0, "tasks": [result.to_json() for result in results]}
        print(json.dumps(outcome | ({"drift": drift} if drift else {})))
    return status


def _print_commands(pipelines: list["Pipeline"], selected: Collection[str]) -> int:
    """The SDK's commands as a shell script, with a comment before each task."""
    from htpflow.runs.dry_run import dry_run

    scripts = [each for pipeline in pipelines for each in dry_run(pipeline) if each[0] in selected]
    for task, lines in scripts:
        # A line break can only be inside a quoted word, where the shell also reads it from an escape.
        escaped = (line.replace("\n", r"'$'\n''").replace("\r", r"'$'\r''") for line in lines)
        print(f"# {printable(task)}", *escaped, "", sep="\n")
    if not scripts:
        print("# No commands: the embedded toolchain calls libraries. `htpflow status` says what would run.")
    return 0


def _wants_ci_output(args: argparse.Namespace) -> bool:
    return bool(args.junit or args.summary or args.annotations)


def _write_ci_output(output: "CiOutput", args: argparse.Namespace, stream: TextIO) -> None:
    if args.junit:
        output.write_junit(args.junit)
    if args.summary:
        output.write_summary(args.summary)
    for line in output.annotations() if args.annotations else ():
        print(line, file=stream)
