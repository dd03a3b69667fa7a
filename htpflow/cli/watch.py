"""Rebuild on every save, with warm workers, and print what moved. Ctrl-C ends it."""

import argparse
import sys
import time
from collections.abc import Iterable
from pathlib import Path

from htpflow.cli.arguments import add_selection
from htpflow.engine.cache.digest_cache import signature_now
from htpflow.engine.code import confirm_package
from htpflow.errors import HtpflowError, explain
from htpflow.report.progress import print_error
from htpflow.runs.run import Run
from htpflow.runs.summary import print_summary
from htpflow.runs.workspace import Workspace
from htpflow.spec.load import spec_files

_POLL_S = 0.02
# With a great many files, polling may take this share of a core at most.
_LOAD = 0.1

_Signatures = dict[Path, str | None]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_selection(parser)


def run(args: argparse.Namespace) -> int:
    watcher = _Watcher(args.specs, args.stage)
    while True:
        with Workspace() as workspace:
            while watcher.rebuild(workspace):
                watcher.wait_for_change()
        watcher.wait_for_change()


class _Watcher:
    def __init__(self, specs: list[Path], stage: str | None) -> None:
        self._specs, self._stage = specs, stage
        self._files = {*specs, *spec_files(specs)}
        self._seen: _Signatures = {}
        self._last: object = None

    def rebuild(self, workspace: Workspace) -> bool:
        """Build once. Returns False after an OSError, which may have stopped the workspace's workers."""
        self._seen = _signatures(self._files)  # Before the run, so that a save during it is not missed
        confirm_package()
        try:
            self._files |= set(spec_files(self._specs))
            self._build(Run(workspace, workspace.load(self._specs)))
        except (HtpflowError, OSError) as exception:
            if self._is_new(str(exception)):
                print_error(explain(exception))
                print("Watching for changes.", flush=True)
            return not isinstance(exception, OSError)
        return True

    def wait_for_change(self) -> None:
        """Block until a file has changed and is no longer being written.

        It polls, which works on network drives too.
        """
        last = since = _signatures(self._files) | self._seen
        while True:
            started = time.perf_counter()
            now = {path: signature_now(path) for path in since}
            if now == last != since:
                return
            last = now
            time.sleep(max(_POLL_S, (time.perf_counter() - started) / _LOAD))

    def _build(self, build: Run) -> None:
        first = self._last is None
        results = build.execute(build.select(self._stage))
        self._files |= build.session.sources.asked
        self._seen |= build.session.sources.signatures
        worked = any(result.status in ("ran", "restored") for result in results)
        if self._is_new([(each.task.name, each.checks, str(each.error)) for each in results]) or worked:
            print_summary(build, results, sys.stdout, tables=first)
            print("\nWatching for changes.", flush=True)

    def _is_new(self, state: object) -> bool:
        """Whether a run has anything to report.

        Saving an unrelated file beside the spec wakes the watcher too.
        """
        last, self._last = self._last, state
        return state != last


def _signatures(files: Iterable[Path]) -> _Signatures:
    """The signatures of the files, and of their folders, which change when a file is added."""
    return {path: signature_now(path) for file in files for path in (file, file.parent)}
