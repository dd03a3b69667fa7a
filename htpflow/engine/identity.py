"""The versions of installed libraries, which are part of an Action's key."""

import os
import re
import sys
from functools import cache
from pathlib import Path

NOT_INSTALLED = "not installed"


@cache
def installed() -> dict[str, str]:
    """The version of every installed distribution.

    They are read from folder names, because importlib.metadata would double the time of an idle run.
    """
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
    """The version in a metadata folder whose name has none, as `setup.py develop` and Debian write it."""
    from importlib.metadata import PathDistribution

    return PathDistribution(metadata).version or "unknown"


def _canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()
