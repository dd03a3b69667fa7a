"""A package's folder, which is written atomically and only ever replaces another package."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from htpflow.engine.cache.locks import locked
from htpflow.engine.outputs import MANIFEST
from htpflow.errors import InputError
from htpflow.text import listing, read_json

# Files that file managers leave in any folder that they show.
_CLUTTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def require_replaceable(folder: Path) -> None:
    """Raises InputError unless `folder` is absent, empty, or a package that nobody has added to."""
    real = folder.resolve()
    if not real.exists():
        return
    if not real.is_dir():
        raise InputError(f"{folder} is a file. Give -o a folder.")
    if os.path.ismount(real) or Path.cwd().is_relative_to(real):
        raise InputError(
            f"{folder} is a mount point or holds the working directory, so it cannot be replaced. "
            f"Give -o a folder inside it, such as {folder / 'package'}."
        )
    if foreign := sorted(set(_files(real)) - _listed(real)):
        raise InputError(
            f"{folder} holds files that `htpflow package` did not write: {listing(foreign)}. "
            "Move them, or give -o another folder."
        )


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """An empty folder to fill, which takes the place of `folder` unless the block raises."""
    real = folder.resolve()
    workshop = real.with_name(f".{real.name}.htpflow-partial")
    new, old = workshop / "new", workshop / "old"
    with locked(real.with_name(f".{real.name}.htpflow-lock")):
        shutil.rmtree(workshop, ignore_errors=True)  # What a killed run left
        try:
            new.mkdir(parents=True)
            yield new
            require_replaceable(folder)
            with suppress(FileNotFoundError):
                real.rename(old)
            new.rename(real)
        finally:
            if old.exists() and not real.exists():
                old.rename(real)
            shutil.rmtree(workshop, ignore_errors=True)


def _files(folder: Path) -> Iterator[str]:
    for path in folder.rglob("*"):
        if (path.is_symlink() or not path.is_dir()) and path.name not in _CLUTTER:
            yield path.relative_to(folder).as_posix()


def _listed(folder: Path) -> set[str]:
    """The files that a package's manifest lists. A build folder's manifest lacks the key `package`."""
    with suppress(InputError, LookupError, TypeError):
        manifest = read_json(folder / MANIFEST)
        if "package" in manifest:
            return {MANIFEST, *(each["path"] for each in manifest["deliverables"])}
    return set()
