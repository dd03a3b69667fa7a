"""Verify a build folder or a package against its manifest. Needs no compiler."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path

from htpflow.engine.digests import sha256_of
from htpflow.engine.outputs import MANIFEST, REPORT
from htpflow.errors import InputError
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
    if (folder / MANIFEST).is_file():
        return [folder]
    # A pipeline without a manifest must be an error, not passed over.
    pipelines = [each for each in sorted(folder.glob("*")) if {MANIFEST, REPORT} & set(_names(each))]
    return pipelines or [folder]


def _names(folder: Path) -> Iterator[str]:
    return (entry.name for entry in folder.glob("*"))


def _listed(path: Path) -> dict[str, str]:
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["schema"] != 1:
            raise InputError(
                f"{path} has schema {manifest['schema']}, from a newer htpflow. Upgrade htpflow."
            )
        listed = {str(each["path"]): str(each["sha256"]) for each in manifest["deliverables"]}
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path} does not exist. Only a whole build with no failed gate has one.") from None
    except (ValueError, LookupError, TypeError):
        listed = {}
    if not listed or any(Path(name).is_absolute() or ".." in Path(name).parts for name in listed):
        raise InputError(f"{path} is damaged, or is not htpflow's. Build or package again.")
    return listed


def _faults(folder: Path, listed: dict[str, str]) -> Iterator[str]:
    for name, sha256 in listed.items():
        if not (folder / name).is_file():
            yield f"{folder / name} is missing."
        elif sha256_of(folder / name) != sha256:
            yield f"{folder / name} differs from the manifest."
