"""The Job of `run --dry-run`. Stages run their own code on it, and toolchains print in place of running."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from htpflow.engine.action import Action, File, Json, Record
from htpflow.engine.task import E, Made, Task
from htpflow.toolchains.evidence import Io

EMPTY = File("", 0)
ONE_SAMPLE = {"0/0.raw": EMPTY}


@dataclass
class DryJob:
    """Every Action succeeds at once, with one record that predicts what the tools would report.

    Attributes:
        upstream: What the earlier tasks' dry runs gave, by name.
        io: The graph's inputs and outputs, as far as the source model shows them.
        lines: The shell script so far.
    """

    upstream: Mapping[str, Made[Json]]
    io: Io
    record: Record
    lines: list[str] = field(default_factory=list)

    def show(self, lines: Iterable[str]) -> Record:
        self.lines += lines
        return self.record

    def made(self, task: Task[E]) -> Made[E]:
        return self.upstream[task.name]

    def run(self, action: Action) -> Record:
        return self.record

    def source(self, path: Path) -> File:
        return EMPTY

    def put(self, data: bytes) -> File:
        return EMPTY

    def path(self, file: File) -> Path:
        raise NotImplementedError("A dry run has no files.")

    def remember(self, key: Json, compute: Callable[[], Json], preload: tuple[str, ...] = ()) -> Json:
        return ""
