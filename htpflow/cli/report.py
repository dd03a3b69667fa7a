"""Bring report.html up to date with its build folder, and print its path."""

import argparse
from pathlib import Path

from htpflow.errors import InputError
from htpflow.report.html.page import refresh_report
from htpflow.report.snapshot import Snapshot
from htpflow.runs.workspace import BUILD
from htpflow.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SPEC",
        type=Path,
        nargs="?",
        default=BUILD,
        help="a spec, or a pipeline's build folder (default: every pipeline in build/)",
    )


def run(args: argparse.Namespace) -> int:
    folders = _folders(args.source)
    if not folders:
        raise InputError(f"Nothing is built for {args.source}. Build it first, with `htpflow run SPEC`.")
    for folder in folders:
        print(printable(str(refresh_report(folder))))
    return 0


def _folders(source: Path) -> list[Path]:
    """The build folders that the arguments name. A spec names those of all its variants."""
    if _is_pipeline(source):
        return [source]
    if source.is_dir():
        return sorted(filter(_is_pipeline, source.iterdir()))
    named = (
        folder for folder in BUILD.glob("*") if source.stem in (folder.name, folder.name.partition("@")[0])
    )
    return sorted(filter(_is_pipeline, named))


def _is_pipeline(folder: Path) -> bool:
    """Whether this is a pipeline's build folder.

    Its gates lie in the folders that their tasks name. A pipeline may itself be called `model`.
    """
    gates = Snapshot.read(folder).gates.values() if folder.is_dir() else ()
    return any(gate.name == gate.task.partition(":")[2] for gate in gates)
