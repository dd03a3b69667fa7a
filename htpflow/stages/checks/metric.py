"""The metric check: the user's own measure, of the float model and of the compiled one."""

from collections.abc import Mapping
from typing import Any, cast

from htpflow.accuracy.evidence import Samples, Scores
from htpflow.checks import Check, failed, passed, warned
from htpflow.engine.action import Action, File, Files, Json, named, total_size, under
from htpflow.engine.identity import versions
from htpflow.engine.task import Cause, Causes, Job, Made
from htpflow.spec.pipeline import Gates, Metric, Pipeline
from htpflow.stages.inputs.scripts import add_matches, library_versions, placed, with_local_modules
from htpflow.text import score_text

_ID = "metric"


def score(
    job: Job,
    pipeline: Pipeline,
    files: Files,
    runs: Mapping[str, Json],
    inputs: list[str],
    samples: Made[Samples],
) -> Scores | None:
    """Run the metric.

    `files` and `runs` are what `whole_model.WholeRuns` takes. `inputs` are the whole model's.
    """
    if (metric := pipeline.verify.metric) is None:
        return None
    given = _files(job, pipeline, metric)
    action = Action(
        "htpflow.accuracy.metric:score",
        inputs={**files, **named("labels.npy", samples.files), **under("given", given)},
        params={
            "runs": runs,
            "inputs": inputs,
            "labels": samples.evidence["labels"],
            "file": metric.file and placed(metric.file),
            "function": metric.function,
            "top": metric.top,
        },
        tools={**versions("numpy", "onnxruntime"), **(library_versions(job, given) if given else {})},
        extras={"label": f"{pipeline.where('verify.metric')}: {metric.name}"},
        memory_bytes=8 * total_size(files),
    )
    return cast(Scores, job.run(action).evidence)


def metric_causes(job: Job, pipeline: Pipeline) -> Causes:
    if (metric := pipeline.verify.metric) is None:
        return {}
    files = {name: Cause(file.digest, shown=False) for name, file in _files(job, pipeline, metric).items()}
    return {"verify.metric": Cause(metric.name), **files}


def misses_bound(scores: Scores, gates: Gates) -> str | None:
    """The bound that the compiled model's score misses, in words."""
    exact, compiled = scores["exact"], scores["compiled"]
    if gates.min_metric is not None and compiled < gates.min_metric:
        return f"gates.min_metric is {gates.min_metric:g}"
    # Rounded, since 1 - 0.95 is a little over 0.05.
    if gates.max_metric_drop is not None and (
        exact is None or round(exact - compiled, 12) > gates.max_metric_drop
    ):
        return f"gates.max_metric_drop is {gates.max_metric_drop:g}"
    return None


def metric_kept(scores: Scores, pipeline: Pipeline, where: str) -> Check:
    """Check the metric's bounds. `where` is such as "8 samples on the emulator"."""
    assert pipeline.verify.metric
    name, exact, compiled = pipeline.verify.metric.name, scores["exact"], scores["compiled"]
    drop = None if exact is None else round(exact - compiled, 12)
    data: dict[str, Any] = {"name": name, "float": exact, "compiled": compiled, "drop": drop}
    message = f"{name} is {score_text(compiled)} for {where}, and "
    if drop is None:
        message += "infinite for the float model."
    else:
        change = f"a {'drop' if drop > 0 else 'gain'} of {score_text(abs(drop))}" if drop else "no drop"
        message += f"{score_text(exact)} for the float model: {change}."
    if drop is None and pipeline.gates.max_metric_drop is not None:
        advice = "So there is no drop for gates.max_metric_drop to bound. Use gates.min_metric."
        return failed(_ID, f"{message} {advice}", [name], **data)
    if bound := misses_bound(scores, pipeline.gates):
        advice = "`htpflow tune` searches for the 16-bit tensors that meet it."
        return failed(_ID, f"{message} But {bound}. {advice}", [name], **data)
    if drop is not None and drop < 0 and scores["self_scored"]:
        advice = "The compiled model outscores the float one. Higher must be better, so negate an error."
        return warned(_ID, f"{message} {advice}", [name], **data)
    return passed(_ID, message, **data)


def _files(job: Job, pipeline: Pipeline, metric: Metric) -> dict[str, File]:
    files = with_local_modules(job, pipeline, metric.file) if metric.file else {}
    for index, pattern in enumerate(metric.inputs):
        add_matches(job, pipeline, files, pattern, pipeline.where(f"verify.metric.inputs.{index}"))
    return files
