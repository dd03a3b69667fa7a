"""The worst-sample check: no single sample is far below the bound, whatever the pooled SQNR is."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from htpflow.accuracy.evidence import Compared, PerSample, Survey
from htpflow.accuracy.usual import decibels
from htpflow.checks import Check, failed, passed, skipped, warned
from htpflow.engine.action import within
from htpflow.engine.task import Made
from htpflow.spec.pipeline import Data
from htpflow.stages.checks.diagnosis import Diagnosis, surveyed_data
from htpflow.stages.inputs.verify_samples import sample_data, sample_names

_ID = "worst-sample"
# Correct builds have samples this far below their pooled SQNR, and so below a bound that they just meet.
_USUAL_SPREAD_DB = 10
# A sample still fails if its noise is nearly as large as its signal, or if it lies this far below the median.
_NOISE_DB, _OUTLIER_DB = 5, 15
# The bound is for the pooled figure, so one sample that just misses it is only worth a warning.
_GRACE_DB = 3
# With fewer values than this in an output, one sample's figure is mostly chance.
_FEWEST_VALUES = 4


class SampleSet(NamedTuple):
    """Some samples, and how they ran.

    Attributes:
        extent: Such as "32 of the 200 calibration samples, on the CPU".
        names: What to call each sample that `outputs` mentions, by its number.
    """

    outputs: Mapping[str, PerSample]
    extent: str
    names: Mapping[int, str]


def sample_sets(diagnosis: Diagnosis, compiled: Compared, survey: Survey, runner: str) -> list[SampleSet]:
    """The samples that verify ran, and those of the survey. A set of one sample is left to the sqnr check."""
    job, pipeline, graph = diagnosis.job, diagnosis.pipeline, diagnosis.graph

    def names(outputs: Mapping[str, PerSample], data: Data | None, numbers: Sequence[int]) -> dict[int, str]:
        told = {number for each in outputs.values() for number in (each["worst"], each["faint"])}
        named = sample_names(job, pipeline, data) if told and data else str
        return {number: named(numbers[number]) for number in told if number is not None}

    ran, outputs = diagnosis.samples.evidence["numbers"], compiled["per_sample"]
    sets = [SampleSet(outputs, f"{len(ran)} samples on {runner}", names(outputs, sample_data(graph), ran))]
    if survey["samples"] > 1:
        count, available, data = survey["samples"], survey["available"], surveyed_data(pipeline, graph)
        share = f"all {count:,}" if count == available else f"{count:,} of the {available:,}"
        extent = f"{share} {'calibration ' if data is graph.calibration else ''}samples on the CPU"
        sets.append(SampleSet(survey["outputs"], extent, names(survey["outputs"], data, range(available))))
    return sets


def bad_sample(diagnosis: Diagnosis, compiled: Compared, survey: Made[Survey]) -> Diagnosis | None:
    """The diagnosis of the sample that fails the check, if one does."""
    least = diagnosis.pipeline.gates.min_sqnr_db
    sources = (
        (compiled["per_sample"], within("float", diagnosis.samples.files)),
        (survey.evidence["outputs"] if survey.evidence["samples"] > 1 else {}, within("worst", survey.files)),
    )
    bad = [(outputs[name], files) for outputs, files in sources for name in _bad_outputs(outputs, least)]
    if not bad:
        return None
    figures, files = min(bad, key=lambda each: each[0]["worst_db"])
    return diagnosis.of_one_sample(within(str(figures["worst"]), files))


def _bad_outputs(outputs: Mapping[str, PerSample], least_db: float) -> list[str]:
    """The outputs for which some sample fails."""

    def is_bad(found: PerSample) -> bool:
        floor = max(least_db - _USUAL_SPREAD_DB, _NOISE_DB)
        if not found["probabilities"]:  # On a single sample, a near tie can change probabilities a lot.
            floor = max(floor, found["median_db"] - _OUTLIER_DB)
        return found["size"] >= _FEWEST_VALUES and found["worst_db"] < min(least_db - _GRACE_DB, floor)

    return [name for name in outputs if is_bad(outputs[name])]


def every_sample(sets: Sequence[SampleSet], least_db: float, precision: str) -> Check:
    found = [(each, name, figures) for each in sets for name, figures in each.outputs.items()]
    if not found:
        return skipped(_ID, "There is one sample, or no output that can be judged sample by sample.")
    found.sort(key=lambda row: row[2]["worst_db"])
    data: dict[str, Any] = {
        "sqnr_db": found[0][2]["worst_db"],
        "sets": [{"extent": each.extent, "outputs": each.outputs} for each in sets],
    }
    bound = f"gates.min_sqnr_db is {least_db:g}"

    def told(samples: SampleSet, name: str, figures: PerSample) -> str:
        return (
            f"Of {samples.extent}, the worst is {samples.names[figures['worst']]}: {name} has "
            f"{decibels(figures['worst_db'], precision)}. The median is {figures['median_db']:.1f} dB"
        )

    if bad := [row for row in found if row[1] in _bad_outputs(row[0].outputs, least_db)]:
        advice = (
            "If such inputs are not meant for the model, take them out. Otherwise follow tensor-error, "
            "which studies that sample."
        )
        return failed(
            _ID, f"{told(*bad[0])}, and {bound}. {advice}", dict.fromkeys(row[1] for row in bad), **data
        )
    if low := next((row for row in found if row[2]["median_db"] < least_db), None):
        advice = "Most samples miss the bound. Give them as verify.inputs, and run `htpflow tune`."
        return warned(_ID, f"{told(*low)}, and {bound}. {advice}", [low[1]], **data)
    for samples, name, figures in found:
        is_outlier = figures["worst_db"] < min(least_db, figures["median_db"] - _OUTLIER_DB)
        if is_outlier and not figures["probabilities"] and figures["size"] >= _FEWEST_VALUES:
            advice = "If such inputs matter, give them as verify.inputs, and run `htpflow debug`."
            return warned(_ID, f"{told(samples, name, figures)}, and {bound}. {advice}", [name], **data)
        if figures["faint"] is not None:
            message = (
                f"For {samples.names[figures['faint']]}, {name} is far smaller than for the others, and "
                "is lost in rounding. If such faint inputs matter, use 16-bit activations or normalise them."
            )
            return warned(_ID, message, [name], **data)
    return passed(_ID, f"{told(*found[0])}.", **data)
