"""The lock file beside a spec: what went into a build and what came out, and any drift from that."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

from htpflow.engine.action import Json
from htpflow.engine.identity import installed
from htpflow.engine.result import Result
from htpflow.errors import InputError
from htpflow.runs.manifest import content_sha256, manifest
from htpflow.runs.run import Run
from htpflow.spec.pipeline import Pipeline
from htpflow.text import json_bytes, listing

# Each kind is a flat mapping, so that a drift is one changed line in a diff.
Locked = dict[str, dict[str, str]]
_KINDS = {"tools": "tool", "inputs": "input", "hub": "hub file", "artifacts": "artifact"}
_SHOWN = 8


def lock_path(spec: Path) -> Path:
    return spec.with_suffix(".lock")


def write_locks(run: Run, results: list[Result]) -> list[Path]:
    specs: dict[Path, dict[str, Locked]] = {}
    for pipeline in run.pipelines.values():
        specs.setdefault(lock_path(pipeline.spec), {})[pipeline.name] = _locked(pipeline, run, results)
    for path, pipelines in specs.items():
        path.write_bytes(json_bytes({"schema": 1, "pipelines": pipelines}, levels=4))
    return list(specs)


def drift_before(run: Run) -> list[str]:
    """What is known to differ before any tool runs: installed versions, and the users' files."""
    drift = []
    for pipeline in {each.spec: each for each in run.pipelines.values()}.values():
        dropped = (name for name in _read(lock_path(pipeline.spec)) if name not in run.pipelines)
        drift += _sentences(pipeline, [f"variant {name} is gone" for name in dropped])
    for pipeline in run.pipelines.values():
        locks = _read(lock_path(pipeline.spec))
        if pipeline.name not in locks:
            drift += _sentences(pipeline, ["this variant is not in the lock"])
            continue
        lock = locks[pipeline.name]
        files = {name: path for name in lock["inputs"] if (path := pipeline.resolve(name)).is_file()}
        sources, store = run.session.sources, run.session.store
        now = {
            "tools": {
                name: installed()[name] for name in lock["tools"] if name != "htpflow" and name in installed()
            },
            "inputs": {name: content_sha256(sources.file(path), store) for name, path in files.items()},
        }
        drift += _sentences(pipeline, list(_differences(lock, now, whole=False)))
    return drift


def drift_after(run: Run, results: list[Result], *, whole: bool) -> list[str]:
    """What differs among the things that were built. After a `whole` build, what is missing does too."""
    whole = whole and all(result.usable for result in results)
    drift = []
    for pipeline in run.pipelines.values():
        lock = _read(lock_path(pipeline.spec))[pipeline.name]
        drift += _sentences(pipeline, list(_differences(lock, _locked(pipeline, run, results), whole=whole)))
    return drift


def _locked(pipeline: Pipeline, run: Run, results: list[Result]) -> Locked:
    listed = manifest(pipeline, [r for r in results if r.task.group == pipeline.name and r.made], run.session)
    return {
        "tools": {"htpflow": listed["htpflow"]["version"], **listed["tools"]},
        "inputs": {each["path"]: each["sha256"] for each in listed["inputs"]},
        "hub": {f"{each['repo']}/{each['file']}": each["commit"] for each in listed["hub"]},
        "artifacts": {
            each["path"]: each["sha256"] for each in listed["deliverables"] if not each["measured"]
        },
    }


def _differences(lock: Locked, now: Mapping[str, Mapping[str, str]], *, whole: bool) -> Iterator[str]:
    for kind, found in now.items():
        for name in {**found, **(lock[kind] if whole else {})}:
            before, after = lock[kind].get(name), found.get(name)
            if before is None or after is None:
                yield f"{_KINDS[kind]} {name} is {'gone' if before else 'not in the lock'}"
            elif before != after:
                change = f"is {after}, locked at {before}" if kind in ("tools", "hub") else "changed"
                yield f"{_KINDS[kind]} {name} {change}"


def _sentences(pipeline: Pipeline, differences: list[str]) -> list[str]:
    if not differences:
        return []
    return [
        f"{pipeline.name} has drifted from {lock_path(pipeline.spec)}: {listing(differences, _SHOWN)}. "
        f"If that is meant, run `htpflow lock {pipeline.spec}`."
    ]


def _read(path: Path) -> dict[str, Locked]:
    try:
        document: Json = json.loads(path.read_bytes())
        if document["schema"] != 1:
            raise InputError(
                f"{path} has schema {document['schema']}, from a newer htpflow. Upgrade htpflow."
            )
        return {name: {kind: dict(it[kind]) for kind in _KINDS} for name, it in document["pipelines"].items()}
    except FileNotFoundError:
        raise InputError(f"{path} does not exist. `htpflow lock SPEC` writes it.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(
            f"{path} is damaged, perhaps by a merge. `htpflow lock SPEC` writes it again."
        ) from None
