"""The build folder: copies of what the store holds, so that editing one harms nothing."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from htpflow.engine.action import File
from htpflow.engine.cache.locks import locked
from htpflow.engine.digests import digest_bytes
from htpflow.engine.store import Store

GATE = "gate.json"
MANIFEST = "manifest.json"
REPORT = "report.html"
_PARTIAL = ".partial"

Contents = Mapping[str, File | bytes]


class OutputFolder:
    """One pipeline's folder. Names are relative to it."""

    def __init__(self, folder: Path, store: Store) -> None:
        self.folder = folder
        self._store = store

    def lock(self) -> AbstractContextManager[None]:
        """Lock the folder for one change, so that two runs can share it."""
        return locked(self.folder / ".lock")

    def outdated(self, contents: Contents) -> list[str]:
        """The names that are missing or hold other bytes."""
        return [
            name
            for name, content in contents.items()
            if not self._store.digests.holds(self.folder / name, content_digest(content))
        ]

    def show(self, contents: Contents) -> None:
        """Copy a task's files into its folder.

        The manifest and the gate report are absent until all are there.
        """
        if not (outdated := self.outdated(contents)):
            return
        for name in outdated:
            if isinstance(content := contents[name], File):
                self._store.path(content)  # A download is too long to hold the lock for.
        with self.lock():
            outdated = self.outdated(contents)
            if outdated:
                gates = [name for name in contents if name.endswith(f"/{GATE}")]
                for name in (MANIFEST, *gates):
                    self.remove(name)
                for name in (*(name for name in outdated if name not in gates), *gates):
                    self.write(name, contents[name])

    def write(self, name: str, content: File | bytes) -> None:
        path = self.folder / name
        partial = self.folder / _PARTIAL
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                partial.write_bytes(content)
            else:
                shutil.copyfile(self._store.path(content), partial)
            self.remove(name)
            self._store.digests.note(partial.replace(path), content_digest(content))
        finally:
            partial.unlink(missing_ok=True)

    def remove(self, name: str) -> None:
        path = self.folder / name
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def strays(self, subfolders: Collection[str], wanted: Collection[str]) -> list[str]:
        """The files in `subfolders` that are not `wanted`, and temporary files from a killed run."""
        leftovers = [_PARTIAL] if (self.folder / _PARTIAL).exists() else []
        return [name for top in subfolders for name in self._walk(top) if name not in wanted] + leftovers

    def discard(self, names: Iterable[str]) -> None:
        """Remove files, and the folders that this empties."""
        for name in names:
            self.remove(name)
            for parent in Path(name).parents[:-1]:
                if any((self.folder / parent).iterdir()):
                    break
                (self.folder / parent).rmdir()

    def _walk(self, name: str) -> Iterator[str]:
        try:
            entries = list(os.scandir(f"{self.folder}/{name}"))
        except OSError:
            return
        if not entries:  # A kill or a full disk came between making a folder and filling it.
            yield name
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                yield from self._walk(f"{name}/{entry.name}")
            else:
                yield f"{name}/{entry.name}"


def content_digest(content: File | bytes) -> str:
    return digest_bytes(content) if isinstance(content, bytes) else content.digest
