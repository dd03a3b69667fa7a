"""What a command can choose about a run."""

from dataclasses import dataclass, field
from pathlib import Path

from htpflow.engine.execution.admission import usable_cores

BUILD = Path("build")


@dataclass(frozen=True)
class Options:
    jobs: int = field(default_factory=usable_cores)
    force: bool = False
    keep_going: bool = False
    strict: bool = False
    scheduler: str | None = None
    build: Path = BUILD
