"""Build twice from nothing, in different surroundings, and name the first artifact that differs.

The builds differ in folder, user name, umask, time zone, locale, hash seed and job count. They use neither
the store nor a shared cache. Measurements from a device are not compared.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from htpflow.engine.execution.admission import usable_cores
from htpflow.engine.outputs import MANIFEST
from htpflow.runs.difference import first_difference
from htpflow.runs.signals import exit_on_signals
from htpflow.spec.load import load_specs
from htpflow.text import counted, printable


class _Surroundings(NamedTuple):
    folder: str
    user: str
    umask: int
    zone: str
    locale: str
    hash_seed: int
    jobs: int


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", type=Path, metavar="SPEC")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="build in a new folder in DIR, and keep it")


def run(args: argparse.Namespace) -> int:
    exit_on_signals()
    names = [pipeline.name for pipeline in load_specs([args.spec])]
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
        return _compare_builds(args.spec, names, Path(tempfile.mkdtemp(prefix="repro-", dir=args.keep)))
    with tempfile.TemporaryDirectory(prefix="htpflow-repro-") as root:
        return _compare_builds(args.spec, names, Path(root))


def run_uncached(
    folder: Path, arguments: list[str], environment: dict[str, str], umask: int = -1
) -> subprocess.CompletedProcess[str]:
    """`htpflow run` in another process, with a store of its own in `folder` and no shared cache."""
    caches = {"HTPFLOW_CACHE": str(folder / "store"), "HTPFLOW_REMOTE": "none"}
    env = os.environ | environment | caches | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-m", "htpflow", "run", *arguments]
    return subprocess.run(command, cwd=folder, env=env, umask=umask, capture_output=True, errors="replace")


def _compare_builds(spec: Path, names: list[str], root: Path) -> int:
    both = (
        _Surroundings("first", "first", 0o022, "UTC", "C.UTF-8", 1, max(usable_cores(), 2)),
        _Surroundings("second/and deeper", "second", 0o077, "Pacific/Kiritimati", "POSIX", 2, 1),
    )
    for surroundings in both:
        print(printable(f"Building in {root / surroundings.folder}"), flush=True)
        if status := _build(spec, root.absolute() / surroundings.folder, surroundings):
            return status
    count = 0
    for name in names:
        one, other = (root / surroundings.folder / "build" / name for surroundings in both)
        ours, theirs = _deliverables(one), _deliverables(other)
        for path in {**ours, **theirs}:
            if ours.get(path) != theirs.get(path):
                where = (
                    first_difference(one / path, other / path)
                    if path in ours.keys() & theirs
                    else "in one only"
                )
                print(printable(f"Not reproducible: {name}/{path} is the first that differs, {where}."))
                return 1
        count += len(ours)
    print(f"Reproducible: {counted(count, 'file')} have the same bytes in both builds.")
    return 0


def _build(spec: Path, folder: Path, surroundings: _Surroundings) -> int:
    folder.mkdir(parents=True)
    (folder / "project").symlink_to(spec.absolute().parent, target_is_directory=True)
    environment = {
        "LC_ALL": surroundings.locale,
        "LOGNAME": surroundings.user,
        "PYTHONHASHSEED": str(surroundings.hash_seed),
        "TZ": surroundings.zone,
        "USER": surroundings.user,
    }
    arguments = [f"project/{spec.name}", f"--jobs={surroundings.jobs}"]
    done = run_uncached(folder, arguments, environment, surroundings.umask)
    if done.returncode:
        sys.stderr.write(done.stdout + done.stderr)
    return done.returncode if done.returncode >= 0 else 3


def _deliverables(folder: Path) -> dict[str, str]:
    """The artifacts to compare, in stage order.

    The manifest comes last, unless it lists a device measurement.
    """
    text = (folder / MANIFEST).read_text(encoding="utf-8")
    listed = json.loads(text)["deliverables"]
    exact = {each["path"]: each["sha256"] for each in listed if not each["measured"]}
    return exact | {MANIFEST: text} if len(exact) == len(listed) else exact
