"""A run's results as the files and annotations that a CI system reads."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from htpflow.checks import Check
from htpflow.engine.result import Result
from htpflow.errors import InputError, SpecError
from htpflow.report.ci import Locate, annotations, junit_xml, summary_markdown
from htpflow.report.snapshot import Gate
from htpflow.report.tasks import Tasks
from htpflow.runs.builds import Builds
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


@dataclass(frozen=True)
class CiOutput:
    tasks: Tasks
    builds: Sequence[Builds] = ()
    strict: bool = False
    locate: Locate = lambda gate, check: None

    @classmethod
    def of_run(cls, run: Run, results: list[Result], drift: list[str]) -> "CiOutput":
        tasks = task_rows(results) + ([_failure("lock", "\n".join(drift))] if drift else [])
        groups = dict.fromkeys(result.task.group for result in results)
        builds = [builds_of(run.options.build / group, run.session.store) for group in groups]
        return cls(tasks, builds, run.options.strict, partial(_locate, run))

    @classmethod
    def of_error(cls, error: SpecError) -> "CiOutput":
        return cls([_failure("spec", str(error))])

    def write_junit(self, path: Path) -> None:
        _write(path, junit_xml([each.latest for each in self.builds], self.tasks, self.strict))

    def write_summary(self, path: Path) -> None:
        pairs = [(each.latest, each.previous) for each in self.builds]
        _write(path, summary_markdown(pairs, self.tasks, self.strict))

    def annotations(self) -> list[str]:
        return annotations([each.latest for each in self.builds], self.locate, self.tasks, self.strict)


def _failure(name: str, message: str) -> dict[str, str]:
    return {"name": name, "status": "failed", "error": message}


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
