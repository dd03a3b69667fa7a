"""A pipeline's report.html, and what moved since its previous build. An idle run never imports this."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from htpflow.engine.action import Json
from htpflow.engine.history import note_name
from htpflow.engine.outputs import REPORT
from htpflow.engine.result import Result
from htpflow.engine.store import Store
from htpflow.report.diff import diff_snapshots
from htpflow.report.html import write_report
from htpflow.report.snapshot import Snapshot
from htpflow.runs.builds import BuildLog, Builds


def report_on(folder: Path, store: Store, planned: list[str], results: Sequence[Result]) -> str:
    """Record a rebuild and write its report. Returns what moved, for the terminal."""
    log, now = _log(folder, store), Snapshot.read(folder)
    # A run that only fails again is no new build, and its report still shows what led to the failure.
    repeated = not any(result.status in ("ran", "restored") for result in results) and log.is_latest(now)
    builds = log.read(now) if repeated else log.add(now, planned)
    try:
        write_report(folder, builds.latest, builds.previous, task_rows(results))
    except OSError:
        (folder / REPORT).unlink(missing_ok=True)  # It shows another build.
        raise
    diff = diff_snapshots(builds.previous, builds.latest) if builds.previous and not repeated else None
    return diff.brief() if diff and diff.changed else ""


def builds_of(folder: Path, store: Store) -> Builds:
    """The folder as it is, and the build before its last rebuild."""
    return _log(folder, store).read(Snapshot.read(folder))


def task_rows(results: Iterable[Result]) -> list[Json]:
    return [
        result.to_json()
        | {"needs": [need.name for need in result.task.needs()], "place": result.error and result.error.place}
        for result in results
    ]


def _log(folder: Path, store: Store) -> BuildLog:
    return BuildLog(store.notes, note_name("builds", folder, store.root))
