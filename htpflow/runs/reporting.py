"""A pipeline's report.html, and its latest two builds, which the store keeps for the diff.

A run with nothing to do never imports this.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from htpflow.engine.action import Json
from htpflow.engine.history import note_name
from htpflow.engine.outputs import REPORT
from htpflow.engine.result import Result
from htpflow.engine.store import Store
from htpflow.report.diff import diff_snapshots
from htpflow.report.html.page import write_report
from htpflow.report.snapshot import Snapshot


def report_on(folder: Path, store: Store, planned: list[str], results: Sequence[Result]) -> str:
    """Record a rebuild and write its report. Returns what moved, for the terminal."""
    now, previous = Snapshot.read(folder, store.digests.digest), saved_build(folder, store, "latest")
    rebuilt = any(result.status in ("ran", "restored") for result in results)
    # A run that only fails again is no new build, and its report still shows what led to the failure.
    if repeated := not rebuilt and previous and previous.current() == now.current():
        previous = saved_build(folder, store, "previous")
    else:
        now, name = now.carried_over(previous, planned), note_name("builds", folder, store.root)
        store.notes.put(f"{name} previous", store.notes.get(f"{name} latest") or b"")
        store.notes.put(f"{name} latest", json.dumps(now.to_json()).encode())
    try:
        write_report(folder, now, previous, task_rows(results))
    except OSError:
        (folder / REPORT).unlink(missing_ok=True)  # It shows another build.
        raise
    diff = diff_snapshots(previous, now) if previous and not repeated else None
    return diff.brief() if diff and diff.changed else ""


def saved_build(folder: Path, store: Store, which: Literal["latest", "previous"]) -> Snapshot | None:
    saved = store.notes.get(f"{note_name('builds', folder, store.root)} {which}")
    return Snapshot.from_json(json.loads(saved)) if saved else None


def task_rows(results: Iterable[Result]) -> list[Json]:
    return [
        result.to_json()
        | {"needs": [need.name for need in result.task.needs()], "place": result.error and result.error.place}
        for result in results
    ]
