"""manifest.json: every deliverable of a pipeline, with its SHA-256, its inputs and the tools that made it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from htpflow import __version__
from htpflow.engine.action import File, Json
from htpflow.engine.identity import code_digest
from htpflow.engine.result import Result
from htpflow.engine.store import Store
from htpflow.spec.pipeline import Pipeline


def manifest(pipeline: Pipeline, results: Iterable[Result], store: Store) -> Json:
    """The same on every machine: it holds no absolute path and no time."""
    deliverables: list[Json] = []
    sources: dict[str, File] = {}
    tools: dict[str, str] = {}
    for result in results:
        given = [entry for action in result.actions for entry in action.inputs.items()]
        sources |= {_name(pipeline, file.source): file for _, file in given if file.source}
        tools |= result.tools
        inputs = {name: _sha256(file, store) for name, file in given}
        deliverables += [
            {
                "path": path,
                **_entry(file, store),
                "task": result.task.name,
                "inputs": inputs,
                "tools": result.tools,
            }
            for path, file in sorted(result.contents.items())
            if isinstance(file, File) and not path.endswith(".log")
        ]
    return {
        "schema": 1,
        "pipeline": pipeline.name,
        "htpflow": {"version": __version__, "source": code_digest()},
        "tools": dict(sorted(tools.items())),
        "inputs": [{"path": name, **_entry(file, store)} for name, file in sorted(sources.items())],
        "deliverables": deliverables,
    }


def _name(pipeline: Pipeline, path: Path) -> str:
    """As the spec writes it, except for an absolute path, which belongs to one machine."""
    folder = pipeline.spec.parent
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else path.name


def _entry(file: File, store: Store) -> Json:
    return {"sha256": _sha256(file, store), "size": file.size}


def _sha256(file: File, store: Store) -> str:
    def compute() -> str:
        with store.path(file).open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()

    return file.sha256 or str(store.remember(["sha256", file.digest], compute))
