"""A spec's data as an Action's inputs. `data.samples` reads them in the worker."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from htpflow.data.labels import folder_classes, label, label_table
from htpflow.engine.action import File, Files, within
from htpflow.engine.task import Cause, Causes, Job
from htpflow.errors import InputError
from htpflow.spec.pipeline import Data, Pipeline
from htpflow.stages.inputs.model import generated
from htpflow.text import decode

T = TypeVar("T")

_KINDS = {
    "arrays": (".npz", ".npy"),
    "images": (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".gif"),
    "raw": (".raw", ".bin"),
}
_LISTS = (".txt", ".list", ".lst", "")


@dataclass(frozen=True)
class DataSet:
    """Give an Action `files` as inputs, `params` among its params and `names` among its extras.

    Files are numbered, so that renaming the user's runs nothing. `names` has their own names, and that of the
    whole under "".
    """

    files: Files
    params: Mapping[str, Any]
    names: Mapping[str, str]


def find_file(job: Job, pipeline: Pipeline, path: str) -> File:
    """A file that the generator script made, or else one beside the spec."""
    return generated(job, pipeline).get(posixpath.normpath(path)) or job.source(pipeline.resolve(path))


def data_set(job: Job, pipeline: Pipeline, data: Data) -> DataSet:
    return _Finder(job, pipeline, generated(job, pipeline)).data_set(data)


def data_causes(job: Job, pipeline: Pipeline, data: Data, key: str) -> Causes:
    """What a script makes is left out: the model's own causes name the script."""
    causes = {f"{key}: {name}": Cause(value) for name, value in {**data.images, "limit": data.limit}.items()}
    if pipeline.resolve(data.path).exists():
        found = _Finder(job, pipeline, {}).data_set(data)
        causes |= {found.names[name]: Cause(file.digest, shown=False) for name, file in found.files.items()}
    return causes


def file_causes(job: Job, pipeline: Pipeline, path: str | None) -> Causes:
    if not (path and pipeline.resolve(path).is_file()):
        return {}
    return {path: Cause(job.source(pipeline.resolve(path)).digest, shown=False)}


class _Finder:
    def __init__(self, job: Job, pipeline: Pipeline, made: Files) -> None:
        self.job, self.pipeline, self.made = job, pipeline, made
        self.files: dict[str, File] = {}
        self.names: dict[str, str] = {}

    def data_set(self, data: Data) -> DataSet:
        path = self.names[""] = posixpath.normpath(data.path)
        params: dict[str, Any] = {"limit": data.limit}
        members = self._members(path)
        if members is None and _suffix(path) in _LISTS:
            rows = self._input_list(path)[: data.limit]
            params |= {
                "kind": "raw",
                "samples": [[[name, self._take(file)] for name, file in row] for row in rows],
            }
            return DataSet(self.files, params, self.names)

        kind, paths = self._of_one_kind(path, members)
        if kind == "images":
            classes = _spread(self._classes(path, paths, data.labels), data.limit)
            params |= {"images": dict(data.images), "classes": classes}
        taken = [
            self._take(file)
            for file in (_spread(paths, data.limit) if kind == "images" else paths[: data.limit])
        ]
        params |= {"kind": kind, "samples": [[[None, file]] for file in taken] if kind == "raw" else taken}
        return DataSet(self.files, params, self.names)

    def _file(self, path: str) -> File:
        return self.made.get(path) or self.job.source(self.pipeline.resolve(path))

    def _take(self, path: str) -> str:
        name = f"data/{len(self.files):06}"
        self.files[name], self.names[name] = self._file(path), path
        return name

    def _members(self, path: str) -> list[str] | None:
        """The files below a folder, without hidden ones. None for a file."""
        names, root = list(within(path, self.made)), self.pipeline.resolve(path)
        if not names and (path in self.made or not root.is_dir()):
            return None
        if not names:
            for folder, _, files in os.walk(root, followlinks=True):
                inside = Path(folder).relative_to(root).as_posix()
                names += [name if inside == "." else f"{inside}/{name}" for name in files]
        return sorted(f"{path}/{name}" for name in names if not re.search(r"(^|/)(\.|__MACOSX/)", name))

    def _of_one_kind(self, path: str, members: list[str] | None) -> tuple[str, list[str]]:
        for kind, suffixes in _KINDS.items():
            if found := [
                name for name in ([path] if members is None else members) if _suffix(name) in suffixes
            ]:
                return kind, found
        if members is None:
            self._file(path)
        raise InputError(
            f"{self.pipeline.resolve(path)} holds no samples. Give an .npz, an .npy, a folder of those, "
            "a folder of images, or a qnn-net-run input list."
        )

    def _lines(self, path: str) -> list[str]:
        file = self._file(path)
        text = self.job.remember(["text", file.digest], lambda: decode(self.job.path(file).read_bytes()))
        return [line for line in map(str.strip, text.splitlines()) if line and line[0] not in "#%"]

    def _input_list(self, path: str) -> list[list[tuple[str | None, str]]]:
        rows: list[list[tuple[str | None, str]]] = []
        for line in self._lines(path):
            if ":=" in line:
                parts = re.split(r"(?:^|\s+)(\S+):=", line)[1:]
                pairs = zip(parts[::2], parts[1::2], strict=True)
                rows.append([(name, self._listed(path, file)) for name, file in pairs])
            else:
                files = [line] if self._exists(self._listed(path, line)) else line.split()
                rows.append([(None, self._listed(path, file)) for file in files])
        if not rows or not all(rows):
            raise InputError(f"{path} lists no samples. Write one line for each, such as `input:=0.raw`.")
        return rows

    def _listed(self, listing: str, entry: str) -> str:
        """qnn-net-run reads paths from where it runs. That is most often the list's folder, or the spec's."""
        entry = entry.replace("\\", "/").replace("\0", "")
        beside = posixpath.normpath(posixpath.join(posixpath.dirname(listing), entry))
        return posixpath.normpath(entry) if self._exists(entry) and not self._exists(beside) else beside

    def _exists(self, path: str) -> bool:
        return posixpath.normpath(path) in self.made or os.path.isfile(self.pipeline.resolve(path))  # noqa: PTH113

    def _classes(self, root: str, images: Sequence[str], labels: str | None) -> list[int | None]:
        inside = [image.removeprefix(f"{root}/") for image in images]
        folders = [name.partition("/")[0] if "/" in name and root not in images else "" for name in inside]
        if not labels:
            return folder_classes(folders)
        table = label_table(self._lines(posixpath.normpath(labels)))
        return [label(table, labels, name, folder) for name, folder in zip(inside, folders, strict=True)]


def _spread(items: Sequence[T], limit: int | None) -> list[T]:
    """Evenly spaced, since the first few images of a folder of classes are all of one class."""
    count = min(limit or len(items), len(items))
    return [items[number * len(items) // count] for number in range(count)]


def _suffix(path: str) -> str:
    return PurePosixPath(path).suffix.lower()
