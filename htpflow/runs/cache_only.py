"""Tasks made in the store alone, for commands that must leave build/ and its history as they are."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from htpflow.engine.execution.executor import Executor
from htpflow.engine.outputs import Contents, OutputFolder
from htpflow.engine.result import Result
from htpflow.engine.session import Session
from htpflow.engine.store import Store, default_root
from htpflow.engine.task import Task
from htpflow.errors import InputError
from htpflow.report.progress import Progress
from htpflow.runs.executors import executor_for
from htpflow.runs.signals import exit_on_signals
from htpflow.spec.load import load_specs
from htpflow.spec.pipeline import Pipeline


class _NoOutputs(OutputFolder):
    def outdated(self, contents: Contents) -> list[str]:
        return []

    def show(self, contents: Contents) -> None:
        pass


@dataclass(frozen=True)
class Offstage:
    store: Store
    executor: Executor
    progress: Progress

    def build(self, tasks: Iterable[Task]) -> dict[str, Result]:
        """By name, with all that they need, less those that a failed gate blocks. An error is raised."""
        session = Session(tasks, self.store, Path())
        session.outputs = {group: _NoOutputs(Path(), self.store) for group in session.groups}
        results = {}
        for name, task in session.tasks.items():
            result = session.probe(task)
            if result.status == "stale":
                self.progress.started(name)
                result = session.build(task, self.executor)
                self.progress.finished(result)
            if result.error:
                raise result.error
            if result.made:
                results[name] = result
        return results


@contextmanager
def offstage(spec: Path) -> Iterator[tuple[Offstage, list[Pipeline]]]:
    """With the spec's variants, which must have a model. Progress goes to stderr."""
    exit_on_signals()
    with closing(Store(default_root())) as store, closing(Progress(sys.stderr)) as progress:
        pipelines = list(load_specs([spec], store.remember))
        for pipeline in pipelines:
            if pipeline.command:
                raise InputError(f"{pipeline.where('command')}: this spec runs a command. It has no tensors.")
        with closing(executor_for(store, pipelines)) as executor:
            yield Offstage(store, executor, progress), pipelines
