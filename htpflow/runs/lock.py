"""The lock file beside a spec: what went into a build and what came out, and any drift from that."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from htpflow.engine.identity import installed
from htpflow.engine.result import Result
from htpflow.runs.manifest import content_sha256, document, input_names, inputs, manifest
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
    """What is known to differ before any tool runs: variants, installed versions, and the user's files."""
    drift, sources, store = [], run.session.sources, run.session.store
    for pipeline in {each.spec: each for each in run.pipelines.values()}.values():
        dropped = (name for name in _read(pipeline.spec) if name not in run.pipelines)
        drift += _sentences(pipeline, (f"variant {name} is gone" for name in dropped))
    for pipeline in run.pipelines.values():
        if (lock := _read(pipeline.spec).get(pipeline.name)) is None:
            drift += _sentences(pipeline, ["this variant is not in the lock"])
            continue
        tools = {it: installed()[it] for it in lock["tools"] if it != "htpflow" and it in installed()}
        files = {it: sources.file(path) for it in lock["inputs"] if (path := pipeline.resolve(it)).is_file()}
        now = {"tools": tools, "inputs": {name: content_sha256(file, store) for name, file in files.items()}}
        drift += _sentences(pipeline, _differences(lock, now, whole=False))
    return drift


def drift_after(run: Run, results: list[Result], *, whole: bool) -> list[str]:
    """What differs among the things that were built. After a `whole` build, what is missing does too."""
    whole = whole and all(result.usable for result in results)
    drift = []
    for pipeline in run.pipelines.values():
        lock = _read(pipeline.spec)[pipeline.name]
        drift += _sentences(pipeline, _differences(lock, _locked(pipeline, run, results, lock), whole=whole))
    return drift


def _locked(pipeline: Pipeline, run: Run, results: list[Result], lock: Locked | None = None) -> Locked:
    """What a lock would hold now. Given a `lock` to compare with, inputs have their names from there."""
    own = [result for result in results if result.task.group == pipeline.name and result.made]
    listed, before = manifest(pipeline, own, run.session), lock["inputs"] if lock else {}
    found: dict[str, str] = {}
    for names, file in inputs(pipeline, own):
        # A bare name would be taken for a file beside the spec. Older locks have one, for several files even.
        known = [name for name in input_names(pipeline, file.source or Path()) if name in before]
        name = known[-1] if known else next((it for it in names if "/" in it), names[0])
        if found.get(name, "") != before.get(name):
            found[name] = content_sha256(file, run.session.store)
    return {
        "tools": {"htpflow": listed["htpflow"]["version"], **listed["tools"]},
        "inputs": found,
        "hub": {f"{each['repo']}/{each['file']}": each["commit"] for each in listed["hub"]},
        "artifacts": {it["path"]: it["sha256"] for it in listed["deliverables"] if not it["measured"]},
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


def _sentences(pipeline: Pipeline, differences: Iterable[str]) -> list[str]:
    drifted = f"{pipeline.name} has drifted from {lock_path(pipeline.spec)}"
    listed = listing(differences, _SHOWN)
    return [f"{drifted}: {listed}. If that is meant, run `htpflow lock {pipeline.spec}`."] if listed else []


def _read(spec: Path) -> dict[str, Locked]:
    with document(lock_path(spec), f"`htpflow lock {spec}` writes it.") as lock:
        return {name: {kind: dict(it[kind]) for kind in _KINDS} for name, it in lock["pipelines"].items()}
