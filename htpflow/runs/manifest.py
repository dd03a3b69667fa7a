"""manifest.json: every deliverable of a pipeline, with its SHA-256, its inputs and the tools that made it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from htpflow import __version__
from htpflow.engine.action import File, Json
from htpflow.engine.digests import sha256_of
from htpflow.engine.identity import code_digest
from htpflow.engine.result import Result
from htpflow.engine.session import Session
from htpflow.engine.store import Store
from htpflow.spec.pipeline import Pipeline
from htpflow.stages.inputs.model import DOWNLOAD


def manifest(pipeline: Pipeline, results: list[Result], session: Session) -> Json:
    """The same on every machine: it holds no absolute path and no time."""
    actions = [action for result in results for action in result.actions]
    sources = {_name(pipeline, f.source): f for action in actions for f in action.inputs.values() if f.source}
    downloads = {action.key: action for action in actions if action.function == DOWNLOAD}
    tools = {name: version for result in results for name, version in result.tools.items()}
    return {
        "schema": 1,
        "pipeline": pipeline.name,
        "htpflow": {"version": __version__, "source": code_digest()},
        "tools": dict(sorted(tools.items())),
        "inputs": [{"path": name, **_entry(file, session.store)} for name, file in sorted(sources.items())],
        "hub": [
            {**action.params, **record.evidence, **_entry(record.files["file"], session.store)}
            for action in downloads.values()
            if (record := session.job().run(action))
        ],
        "deliverables": list(_deliverables(results, session.store)),
    }


def content_sha256(file: File, store: Store) -> str:
    return file.sha256 or str(store.remember(["sha256", file.digest], lambda: sha256_of(store.path(file))))


def _deliverables(results: Iterable[Result], store: Store) -> Iterator[Json]:
    for result in results:
        origin = {
            "task": result.task.name,
            "inputs": [need.name for need in result.task.needs()],
            "tools": result.tools,
            "measured": any(action.devices for action in result.actions),
        }
        for path, file in sorted(result.contents.items()):
            # Logs and schematics hold times and addresses, and nobody ships them.
            if isinstance(file, File) and not path.endswith((".log", "_schematic.bin")):
                yield {"path": path, **_entry(file, store), **origin}


def _name(pipeline: Pipeline, path: Path) -> str:
    """As the spec writes it, except for an absolute path, which belongs to one machine."""
    folder = pipeline.spec.parent
    return path.relative_to(folder).as_posix() if path.is_relative_to(folder) else path.name


def _entry(file: File, store: Store) -> Json:
    return {"sha256": content_sha256(file, store), "size": file.size}
