"""A Run for a command, whose workers end with it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TextIO

from htpflow.engine.store import Store, default_root
from htpflow.report.progress import Progress
from htpflow.runs.executors import executor_for
from htpflow.runs.run import Options, Run
from htpflow.runs.signals import exit_on_signals
from htpflow.spec.load import load_specs
from htpflow.spec.pipeline import Pipeline


@contextmanager
def open_run(
    specs: Sequence[Path],
    options: Options | None = None,
    stream: TextIO | None = None,
    adapt: Callable[[Pipeline], Pipeline] = lambda pipeline: pipeline,
) -> Iterator[Run]:
    """`adapt` changes each pipeline for this run alone."""
    exit_on_signals()
    options, store = options or Options(), Store(default_root())
    pipelines = [adapt(pipeline) for pipeline in load_specs(specs, store.remember)]
    with closing(executor_for(store, pipelines, options.scheduler)) as executor:
        yield Run(pipelines, store, executor, options, Progress(stream or sys.stdout))
