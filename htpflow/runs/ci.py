"""A run's results as the files and annotations that a CI system reads."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from htpflow.checks import Check
from htpflow.engine.result import Result
from htpflow.errors import InputError
from htpflow.report.ci import annotations, junit_xml, summary_markdown
from htpflow.report.snapshot import Gate
from htpflow.runs.reporting import builds_of, task_rows
from htpflow.runs.run import Run
from htpflow.spec.pipeline import Pipeline

_SECTIONS = {
    "model": "model",
    "calibrate": "encodings.calibration",
    "split": "split",
    "verify": "gates",
    "bundle": "bundle",
    "profile": "profile",
}


class CiOutput:
    def __init__(self, run: Run, results: list[Result], drift: list[str]) -> None:
        self._run, self._tasks = run, task_rows(results)
        if drift:
            self._tasks.append({"name": "lock", "status": "failed", "error": "\n".join(drift)})
        groups = dict.fromkeys(result.task.group for result in results)
        self._builds = [builds_of(run.options.build / group, run.session.store) for group in groups]
        self._snapshots = [builds.latest for builds in self._builds]

    def write_junit(self, path: Path) -> None:
        _write(path, junit_xml(self._snapshots, self._tasks, self._run.options.strict))

    def write_summary(self, path: Path) -> None:
        pairs = [(builds.latest, builds.previous) for builds in self._builds]
        _write(path, summary_markdown(pairs, self._tasks, self._run.options.strict))

    def annotations(self) -> list[str]:
        return annotations(
            self._snapshots, partial(_locate, self._run), self._tasks, self._run.options.strict
        )


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Name another file.") from None


def _locate(run: Run, gate: Gate, check: Check) -> tuple[str, int]:
    pipeline = run.pipelines[gate.task.partition(":")[0]]
    key = next(key for key in _keys(pipeline, gate, check) if key in pipeline.lines)
    spec = pipeline.spec
    return (
        spec.relative_to(Path.cwd()) if spec.is_relative_to(Path.cwd()) else spec
    ).as_posix(), pipeline.lines[key]


def _keys(pipeline: Pipeline, gate: Gate, check: Check) -> Iterator[str]:
    """The spec's keys that a finding may be about, the most exact first."""
    for subject in check.subjects:
        yield (
            f"gates.kernels.{subject}" if check.id == "expected-kernels" else f"encodings.overrides.{subject}"
        )
    yield from re.findall(r"\b(?:gates|encodings|model|verify|io)\.[a-z_]+", check.message)
    if gate.stage == "context":
        socs = [target.soc.name for target in pipeline.targets]
        yield from (f"targets.{index}" for index, soc in enumerate(socs) if soc == gate.target)
        yield "targets"
    yield from (_SECTIONS.get(gate.stage, "encodings"), "model", "")
