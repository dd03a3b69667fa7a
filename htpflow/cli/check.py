"""Verify a build folder or a package against its manifest. Needs no compiler."""

import argparse
import os
import re
from collections.abc import Iterator
from pathlib import Path

from htpflow.engine.digests import sha256_of
from htpflow.engine.outputs import MANIFEST, REPORT
from htpflow.runs.manifest import document
from htpflow.text import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, metavar="DIR", help="a package, build/<pipeline>, or build/ itself"
    )


def run(args: argparse.Namespace) -> int:
    faulty = False
    for folder in _folders(args.folder):
        listed = _listed(folder / MANIFEST)
        faults = list(_faults(folder, listed))
        faulty |= bool(faults)
        for line in faults or [f"{folder}: {counted(len(listed), 'file')} as in the manifest."]:
            print(printable(line))
    return int(faulty)


def _folders(folder: Path) -> list[Path]:
    """The pipeline folders to check.

    A pipeline is known by its report too, so that a missing manifest is an error and not passed over.
    """
    pipelines = {file.parent for name in (MANIFEST, REPORT) for file in folder.glob(f"*/{name}")}
    return sorted(pipelines) if pipelines and not (folder / MANIFEST).is_file() else [folder]


def _listed(path: Path) -> dict[str, str]:
    with document(path, "Build or package again, with no gate failing.") as manifest:
        listed = {each["path"]: each["sha256"] for each in manifest["deliverables"]}
        outside = any(Path(name).is_absolute() or ".." in Path(name).parts for name in listed)
        if not listed or outside or not all(re.fullmatch("[0-9a-f]{64}", it) for it in listed.values()):
            raise ValueError
        return listed


def _faults(folder: Path, listed: dict[str, str]) -> Iterator[str]:
    for name, sha256 in listed.items():
        if not os.path.isfile(folder / name):  # noqa: PTH113 (a name that is too long must not raise)
            yield f"{folder / name} is missing."
        elif sha256_of(folder / name) != sha256:
            yield f"{folder / name} differs from the manifest."
