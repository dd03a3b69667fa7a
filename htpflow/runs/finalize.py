"""After a run: take out of a pipeline's folder all that is not current, and vouch for it if it is whole."""

import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from htpflow.engine.outputs import GATE, MANIFEST, REPORT, OutputFolder
from htpflow.engine.result import Result
from htpflow.engine.session import Session
from htpflow.runs.manifest import manifest
from htpflow.spec.pipeline import Pipeline
from htpflow.stages.stage import ARTIFACTS
from htpflow.text import json_bytes

_PARTIAL_REPORTS = ".report.*"


@contextmanager
def holding(outputs: OutputFolder) -> Iterator[None]:
    """The folder's lock, where it can be had. A read-only folder that is right already needs none."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(outputs.lock())
        yield


def settle(pipeline: Pipeline, session: Session, broken: Iterable[Result] = ()) -> bool:
    """Returns whether the folder changed. The `broken` tasks keep their logs. The caller holds the folder."""
    outputs = session.outputs[pipeline.name]
    results = [session.probe(task) for task in session.groups[pipeline.name]]
    in_place = [result for result in results if result.made and result.artifacts_in_place]
    wanted = {name for result in (*in_place, *broken) for name in result.contents}
    whole = len(in_place) == len(results) and all(result.usable for result in results)
    bookkeeping = {name: result.contents[name] for result in in_place for name in result.outdated}
    strays = outputs.strays(ARTIFACTS, wanted) + [path.name for path in outputs.folder.glob(_PARTIAL_REPORTS)]
    if whole:
        listed = {MANIFEST: json_bytes(manifest(pipeline, results, session))}
        bookkeeping |= {name: listed[name] for name in outputs.outdated(listed)}
    elif (outputs.folder / MANIFEST).exists():
        strays.insert(0, MANIFEST)
    outputs.discard(strays)
    for name, content in bookkeeping.items():
        outputs.write(name, content)
    return bool(strays or bookkeeping)


def remove_dropped_variants(build: Path, stem: str, current: Collection[str]) -> None:
    """Remove the folders of variants that the spec no longer has."""
    for folder in build.iterdir() if build.is_dir() else ():
        if folder.name.partition("@")[0] == stem and folder.name not in current and _is_ours(folder):
            shutil.rmtree(folder)


def _is_ours(folder: Path) -> bool:
    """Other tools write to build/ too."""
    from htpflow.report.html.page import has_report

    return (any(folder.glob(f"model/**/{GATE}")) or has_report(folder)) and all(
        entry.name in (*ARTIFACTS, MANIFEST, REPORT) for entry in folder.iterdir()
    )
