"""What made a result: htpflow's own source, and the versions of installed libraries."""

import os
import re
import sys
from functools import cache
from pathlib import Path

import xxhash

NOT_INSTALLED = "not installed"
_PACKAGE = Path(__file__).parent.parent


@cache
def code_digest() -> str:
    """The same in a checkout and in a wheel, which also carries the schemas."""
    hasher = xxhash.xxh3_128()
    for folder, subfolders, names in os.walk(_PACKAGE):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".csv")):
                with open(f"{folder}/{name}", "rb", buffering=0) as source:  # noqa: PTH123 (pathlib is slow)
                    hasher.update(name.encode() + b"\0" + source.read().replace(b"\r\n", b"\n"))
    return hasher.hexdigest()


@cache
def installed() -> dict[str, str]:
    """Every distribution's version, from folder names: importlib.metadata would double an idle run."""
    found: dict[str, str] = {}
    for entry in filter(os.path.isdir, sys.path):
        for folder in os.listdir(entry):  # noqa: PTH208
            if folder.endswith((".dist-info", ".egg-info")):
                name, _, rest = folder.rpartition(".")[0].partition("-")
                found.setdefault(_canonical(name), rest.partition("-")[0] or _version(Path(entry, folder)))
    return found


def versions(*distributions: str) -> dict[str, str]:
    """An Action's `tools`, for the libraries that it runs."""
    return {name: installed().get(name, NOT_INSTALLED) for name in map(_canonical, distributions)}


def _version(metadata: Path) -> str:
    """For metadata with no version in its name, as `setup.py develop` and Debian leave it."""
    from importlib.metadata import PathDistribution

    return PathDistribution(metadata).version or "unknown"


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
