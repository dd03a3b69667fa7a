"""Tasks made in the store alone, for commands that must leave build/ and its history as they are."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from htpflow.checks import worst
from htpflow.engine.action import Action, Failure, Record
from htpflow.engine.executor import Executor
from htpflow.engine.job import TaskJob
from htpflow.engine.result import Result
from htpflow.engine.sources import Sources
from htpflow.engine.store import Store, default_root
from htpflow.engine.task import Made, Task, with_needs
from htpflow.errors import InputError
from htpflow.profiles.tables import printable
from htpflow.runs.executors import executor_for
from htpflow.spec.load import load_specs
from htpflow.spec.pipeline import Pipeline


class Offstage:
    """`job` sees what the latest `build` made. Bad input and broken tools raise."""

    def __init__(self, store: Store, executor: Executor, announce: Callable[[str], None]) -> None:
        self._store, self._executor, self._announce = store, executor, announce
        self._sources = Sources(store.hashes)
        self._made: dict[str, Made] = {}

    def build(self, tasks: Iterable[Task]) -> dict[str, Result]:
        """By name, with all that they need. Those that a failed gate blocks are left out."""
        self._made = {}
        results: dict[str, Result] = {}
        for task in with_needs(tasks).values():
            if all(need.name in results and results[need.name].usable for need in task.needs()):
                results[task.name] = self._make(task)
        return results

    def job(self, name: str) -> TaskJob:
        """`name` is announced when the first of its Actions runs."""
        made, ran = self._made, False

        def obtain(action: Action) -> Record | Failure:
            nonlocal ran
            if record := self._store.find(action.key):
                return record
            if not ran:
                self._announce(name)
            ran = True
            inputs = action.inputs.values()
            return self._executor.execute(
                action, force=False, confirm_inputs=lambda: self._sources.confirm(inputs)
            ).outcome

        return TaskJob(self._store, self._sources, lambda task: made.get(task.name), obtain)

    def _make(self, task: Task) -> Result:
        made = self._made[task.name] = task.make(self.job(task.name))
        checks = tuple(task.check(made))
        return Result(task, "failed" if worst(checks) == "fail" else "fresh", made, checks)


@contextmanager
def offstage(spec: Path) -> Iterator[tuple[Offstage, list[Pipeline]]]:
    """With the spec's variants, which must have a model."""
    store = Store(default_root())
    pipelines = list(load_specs([spec], store.remember))
    for pipeline in pipelines:
        if pipeline.command:
            raise InputError(f"{pipeline.where('command')}: this spec runs a command, so it has no tensors.")
    executor = executor_for(store, pipelines)
    try:
        yield Offstage(store, executor, _announce), pipelines
    finally:
        executor.close()
        store.close()


def _announce(name: str) -> None:
    print(printable(f"{'running':9}{name}"), file=sys.stderr, flush=True)
