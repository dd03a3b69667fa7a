"""Show what moved between two profiles, of any format, or between two build folders."""

import argparse
import json
from pathlib import Path

from htpflow.cli.profile import profile_file
from htpflow.engine.digests import digest_file
from htpflow.errors import InputError
from htpflow.profiles.read import read_profile
from htpflow.report.diff import Diff, diff_profiles, diff_snapshots
from htpflow.report.snapshot import Snapshot


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("before", metavar="A", type=Path, help="a profile or a pipeline's build folder")
    parser.add_argument("after", metavar="B", type=Path, help="the one to compare with it")
    formats = parser.add_mutually_exclusive_group()
    formats.add_argument("--format", choices=("text", "markdown", "json"), default="text")
    formats.add_argument("--json", action="store_const", const="json", dest="format", help="--format json")


def run(args: argparse.Namespace) -> int:
    diff = _diff(args.before, args.after)
    if args.format == "json":
        print(json.dumps(diff.to_json(), indent=1))
    else:
        print(diff.markdown() if args.format == "markdown" else diff.text())
    return 0


def _diff(before: Path, after: Path) -> Diff:
    if before.is_dir() and after.is_dir():
        return diff_snapshots(_snapshot(before), _snapshot(after))
    return diff_profiles(read_profile(profile_file(before)), read_profile(profile_file(after)))


def _snapshot(folder: Path) -> Snapshot:
    snapshot = Snapshot.read(folder, digest_file)
    if not snapshot.gates:
        raise InputError(
            f"{folder} holds no gate.json. Name a pipeline's build folder, such as build/resnet50."
        )
    return snapshot
