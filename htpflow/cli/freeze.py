"""Pin the activation ranges in a file, so that an edited weight recalibrates nothing.

The file is the one that encodings.ranges names, or else <spec>.ranges.json. Run it again to pin anew.
"""

import argparse
import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from htpflow.checks import counted
from htpflow.engine.task import with_needs
from htpflow.errors import InputError
from htpflow.runs.closing import print_closing
from htpflow.runs.opening import open_run
from htpflow.spec.load import load_specs
from htpflow.spec.pipeline import Pipeline
from htpflow.stages.calibrate import Calibrate


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("spec", type=Path, metavar="SPEC")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write this file instead")


def run(args: argparse.Namespace) -> int:
    pipeline = load_specs([args.spec])[0]
    with open_run([args.spec], adapt=_unpinned) as build:
        every = [task for task in build.tasks.values() if isinstance(task, Calibrate)]
        if not every:
            raise InputError(
                f"{pipeline.where('encodings')}: nothing is calibrated here. "
                "Ranges come from encodings.calibration, at a precision other than fp16."
            )
        stages = [
            stage for stage in every if stage.group == every[0].group
        ]  # All variants share their ranges.
        results = build.execute(with_needs(stages))
        print_closing(build, results, sys.stdout, tables=False)
        if status := max(result.exit_code for result in results):
            return status
        job = build.session.job()
        target = args.output or pipeline.resolve(
            pipeline.encodings.ranges or f"{pipeline.spec.stem}.ranges.json"
        )
        count = _write(target, [job.path(job.made(stage).files["ranges.json"]) for stage in stages])
    print(f"Pinned {counted(count, 'range')} in {target}.")
    if not pipeline.encodings.ranges or pipeline.resolve(pipeline.encodings.ranges) != target:
        name = Path(os.path.relpath(target, pipeline.spec.parent)).as_posix()
        print(f"Commit it, and add this under `encodings` in {pipeline.spec}:\n  ranges: {name}")
    return 0


def _unpinned(pipeline: Pipeline) -> Pipeline:
    return replace(pipeline, encodings=replace(pipeline.encodings, ranges=None))


def _write(target: Path, sources: list[Path]) -> int:
    """One file for all graphs."""
    from htpflow.encodings.ranges import Range, Ranges, read_ranges, union, write_ranges

    tensors: dict[str, Range] = {}
    weights: dict[str, list[float]] = {}
    for ranges in (read_ranges(path, "ranges.json") for path in sources):
        tensors |= {name: union(tensors.get(name, found), found) for name, found in ranges.tensors.items()}
        weights |= ranges.weights
    headers = [json.loads(path.read_bytes()) for path in sources]
    target.parent.mkdir(parents=True, exist_ok=True)
    write_ranges(
        target, Ranges(tensors, weights), headers[0]["method"], sum(each["samples"] for each in headers)
    )
    return len(tensors)
