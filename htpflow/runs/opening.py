"""A Run for a command, whose workers end with it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from htpflow.engine.execution.executor import LocalExecutor
from htpflow.engine.store import Store, default_root
from htpflow.report.progress import Progress
from htpflow.runs.executors import PRELOAD, executor_for
from htpflow.runs.options import Options
from htpflow.runs.signals import exit_on_signals
from htpflow.spec.load import load_specs
from htpflow.spec.pipeline import Pipeline

if TYPE_CHECKING:
    from htpflow.runs.run import Run


@contextmanager
def open_run(
    specs: Sequence[Path],
    options: Options | None = None,
    stream: TextIO | None = None,
    adapt: Callable[[Pipeline], Pipeline] = lambda pipeline: pipeline,
    *,
    eager: bool = False,
) -> Iterator["Run"]:
    """
    Args:
        adapt: Changes each pipeline for this run alone.
        eager: An edited spec or model nearly always means work, so start the workers while it is read.
    """
    exit_on_signals()
    options, store = options or Options(), Store(default_root())
    local = LocalExecutor(store, PRELOAD)
    if eager and options.scheduler is None:
        store.on_miss = local.processes.warm_up
    with closing(local.processes):
        pipelines = [adapt(pipeline) for pipeline in load_specs(specs, store.remember)]
        # Only now, so that the workers start while doit and the stages load.
        from htpflow.runs.run import Run

        with closing(executor_for(store, pipelines, options.scheduler, local)) as executor:
            yield Run(pipelines, store, executor, options, Progress(stream or sys.stdout))
