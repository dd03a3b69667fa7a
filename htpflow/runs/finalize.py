"""After a run: remove outdated files from a pipeline's folder, and write its manifest and its report."""

import shutil
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from htpflow.engine.code import package_digest
from htpflow.engine.digests import digest_json
from htpflow.engine.history import note_name
from htpflow.engine.outputs import GATE, MANIFEST, REPORT, content_digest
from htpflow.engine.result import Result
from htpflow.engine.session import Session
from htpflow.runs.manifest import manifest
from htpflow.spec.pipeline import Pipeline
from htpflow.stages.stage import ARTIFACTS
from htpflow.text import json_bytes

_PARTIAL_REPORTS = ".report.*"


def finalize(pipeline: Pipeline, session: Session, results: Sequence[Result], *, worked: bool) -> str:
    """Finalize one pipeline's folder, and return its diff for the terminal.

    `results` are those of this run.
    """
    outputs, store, tasks = session.outputs[pipeline.name], session.store, session.groups[pipeline.name]
    if not outputs.folder.is_dir():
        return ""
    with ExitStack() as stack:
        with suppress(OSError):  # A read-only folder that is already right needs no lock.
            stack.enter_context(outputs.lock())
        changed = _sync(pipeline, session, [result for result in results if result.error])
        name, stamp = note_name("report", outputs.folder, store.root), _report_stamp(pipeline, session)
        if not (worked or changed) and stamp and stamp == store.notes.get(name):
            return ""
        from htpflow.runs.reporting import report_on

        moved = report_on(outputs.folder, store, [task.name for task in tasks], results)
        store.notes.put(name, _report_stamp(pipeline, session))
        return moved


def _sync(pipeline: Pipeline, session: Session, broken: Sequence[Result]) -> bool:
    """Keep only current files and the `broken` tasks' logs. Returns whether the folder changed."""
    outputs = session.outputs[pipeline.name]
    results = [session.probe(task) for task in session.groups[pipeline.name]]
    in_place = [result for result in results if result.made and result.artifacts_in_place]
    wanted = {name for result in (*in_place, *broken) for name in result.contents}
    complete = len(in_place) == len(results) and all(result.usable for result in results)
    to_write = {name: result.contents[name] for result in in_place for name in result.outdated}
    strays = outputs.strays(ARTIFACTS, wanted) + [path.name for path in outputs.folder.glob(_PARTIAL_REPORTS)]
    if complete:
        listed = {MANIFEST: json_bytes(manifest(pipeline, results, session))}
        to_write |= {name: listed[name] for name in outputs.outdated(listed)}
    elif (outputs.folder / MANIFEST).exists():
        strays.insert(0, MANIFEST)
    outputs.discard(strays)
    for name, content in to_write.items():
        outputs.write(name, content)
    return bool(strays or to_write)


def _report_stamp(pipeline: Pipeline, session: Session) -> bytes:
    """A digest of report.html, the build that it shows and the report code.

    It lets an idle run skip importing that code. The report is written last, so a killed run can leave an old
    one in a folder that is otherwise right.
    """
    report = session.outputs[pipeline.name].folder / REPORT
    shown = [
        [name, content_digest(content)]
        for result in map(session.probe, session.groups[pipeline.name])
        if result.artifacts_in_place
        for name, content in result.contents.items()
    ]
    if not report.is_file():
        return b""
    return digest_json([session.store.digests.digest(report), shown, package_digest()]).encode()


def remove_dropped_variants(build: Path, stem: str, current: Collection[str]) -> None:
    """Remove the folders of variants that the spec no longer has."""
    for folder in build.iterdir() if build.is_dir() else ():
        if folder.name.partition("@")[0] == stem and folder.name not in current and _is_ours(folder):
            shutil.rmtree(folder)


def _is_ours(folder: Path) -> bool:
    """Whether htpflow wrote this folder. Other tools write to build/ too."""
    from htpflow.report.html.page import has_report

    return (any(folder.glob(f"model/**/{GATE}")) or has_report(folder)) and all(
        entry.name in (*ARTIFACTS, MANIFEST, REPORT) for entry in folder.iterdir()
    )
