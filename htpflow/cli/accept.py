"""Make the present profiles the baselines that the spec names."""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path

from htpflow.cli.arguments import add_specs
from htpflow.engine.task import with_needs
from htpflow.errors import InputError
from htpflow.runs.run import Run
from htpflow.runs.summary import failure_status
from htpflow.runs.workspace import Workspace
from htpflow.spec.pipeline import Pipeline
from htpflow.stages.profile import ProfileStage
from htpflow.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_specs(parser)


def run(args: argparse.Namespace) -> int:
    with Workspace() as workspace:
        pipelines = workspace.load(args.specs)
        baselines = _baselines(Run(workspace, pipelines))
        build = Run(workspace, [_without_baselines(pipeline) for pipeline in pipelines])
        results = build.execute(with_needs(build.tasks[name] for name in baselines))
        if status := failure_status(build, results, "No baseline was changed"):
            return status
        job = build.session.job()
        for name, path in baselines.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(job.path(job.made(build.tasks[name]).files["profile.json"]), path)
            print(printable(f"Wrote {path}. Commit it."))
        build = Run(workspace, pipelines)  # So that the gate reports compare with the new baselines
        results = build.execute(with_needs(build.tasks[name] for name in baselines))
    return max(result.exit_code for result in results)


def _baselines(build: Run) -> dict[str, Path]:
    profiles = (task for task in build.tasks.values() if isinstance(task, ProfileStage))
    if baselines := {task.name: task.baseline_path for task in profiles if task.baseline_path}:
        owners: dict[Path, str] = {}
        for name, path in baselines.items():
            if (owner := owners.setdefault(path.resolve(), name)) != name:
                raise InputError(f"{owner} and {name} both have {path} as their baseline. Rename one.")
        return baselines
    where = next(iter(build.pipelines.values())).where("profile")
    raise InputError(f"{where}: no profile names a baseline. Add `baseline: baseline.json` to an entry.")


def _without_baselines(pipeline: Pipeline) -> Pipeline:
    return replace(
        pipeline,
        profiles=tuple(replace(entry, baseline=None) for entry in pipeline.profiles),
        gates=replace(pipeline.gates, max_regression_percent=None),
    )
