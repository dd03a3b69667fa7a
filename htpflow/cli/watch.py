"""Rebuild on every save, with warm workers, and print what moved. Ctrl-C ends it."""

import argparse
import sys
from pathlib import Path

from htpflow.cli.run import add_selection
from htpflow.engine.execution.executor import Executor
from htpflow.engine.store import Store, default_root
from htpflow.errors import HtpflowError, explain
from htpflow.report.progress import Progress, print_error
from htpflow.runs.closing import print_closing
from htpflow.runs.executors import executor_for
from htpflow.runs.options import Options
from htpflow.runs.run import Run
from htpflow.runs.signals import exit_on_signals
from htpflow.runs.watching import marks, wait_for_change
from htpflow.spec.load import load_specs, spec_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)


def run(args: argparse.Namespace) -> int:
    exit_on_signals()
    watcher = _Watcher(args.specs, args.stage)
    try:
        while True:
            # Marked before the run, so that a save during it is not missed.
            before = marks(watcher.files)
            watcher.rebuild()
            wait_for_change(marks(watcher.files) | before | watcher.hashed)
    finally:
        watcher.close()


class _Watcher:
    def __init__(self, specs: list[Path], stage: str | None) -> None:
        self.files = {*specs, *spec_files(specs)}
        self.hashed: dict[Path, str] = {}
        self._specs, self._stage = specs, stage
        self._store = Store(default_root())
        self._executor: Executor | None = None
        self._last: object = None

    def rebuild(self) -> None:
        self.hashed = {}
        try:
            self.files |= set(spec_files(self._specs))
            pipelines = load_specs(self._specs, self._store.remember)
            self._executor = self._executor or executor_for(self._store, pipelines)
            build = Run(pipelines, self._store, self._executor, Options(), Progress(sys.stdout))
            self._report(build)
        except (HtpflowError, OSError) as exception:
            if isinstance(exception, OSError):  # It may have stopped the run, and so the workers.
                self.close()
            if self._is_news(str(exception)):
                print_error(explain(exception))
                print("Watching for changes.", flush=True)

    def close(self) -> None:
        if self._executor:
            self._executor.close()
        self._executor = None

    def _report(self, build: Run) -> None:
        first = self._last is None
        results = build.execute(build.select(self._stage))
        self.files |= build.session.sources.asked
        self.hashed = build.session.sources.signatures
        if self._is_news([(result.task.name, result.checks, str(result.error)) for result in results]) or any(
            result.status in ("ran", "restored") for result in results
        ):
            print_closing(build, results, sys.stdout, tables=first)
            print("\nWatching for changes.", flush=True)

    def _is_news(self, state: object) -> bool:
        """An unrelated file beside the spec wakes us too, and then there is nothing to say."""
        last, self._last = self._last, state
        return state != last
