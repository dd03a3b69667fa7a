"""The Action that judges the encodings on many samples, with no compiler: by sample, channel and piece."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from htpflow.accuracy.evidence import Survey
from htpflow.accuracy.local_error import screen
from htpflow.accuracy.mixed_precision import Remedies
from htpflow.accuracy.parts import Parts
from htpflow.accuracy.per_sample import SampleErrors, summaries
from htpflow.accuracy.repairs import find_repairs
from htpflow.accuracy.selection import DataSource
from htpflow.accuracy.sensitivity import Study
from htpflow.accuracy.simulator import Arrays, InMemory, Recomputed
from htpflow.accuracy.workload import sample_cost
from htpflow.data.cpu_steps import after_cpu_before
from htpflow.data.samples import Input
from htpflow.errors import InputError
from htpflow.model.runtime import failure_reason
from htpflow.model.sqnr import powers

# A suspected part is studied on this many of the samples.
_MOST_STUDIED = 8


def survey(
    inputs: list[Input],
    kv: Mapping[str, str],
    data: Mapping[str, Any] | None,
    whole_inputs: list[Input],
    wide_weights: bool,
    pinned: list[str],
    screened: bool,
    names: Mapping[str, str],
    streamed: bool = False,
) -> Survey:
    """Action: run the survey.

    Without `data`, it has only verify's first sample, "samples/0/<index in inputs>.raw".

    It writes the worst sample of each output as "worst/<sample>/<index in inputs>.raw".
    """
    study = Study(inputs, kv, [0], weights=Recomputed() if streamed else InMemory())
    result = Survey(
        precision=study.precision,
        screening=screen(study) if screened else None,
        samples=0,
        available=0,
        outputs={},
        worst_slices=[],
        lost=[],
        repairs=None,
    )
    if not study.groups:
        return result
    source = DataSource(data, names, whole_inputs) if data else None
    numbers = source.for_survey(sample_cost(study.graph)) if source else [0]

    def read(wanted: list[int]) -> Iterator[tuple[int, Arrays]]:
        if source is None:
            return iter([(0, study.stored_sample(0))])
        samples = after_cpu_before(source.read(set(wanted)))
        return zip(wanted, (each.arrays for each in samples), strict=True)

    parts, errors = Parts(study, kv.values()), defaultdict[str, SampleErrors](SampleErrors)
    for number, arrays in read(numbers):
        try:
            _observe(study, number, study.fed(arrays), parts, errors)
        except Exception as error:  # ONNX Runtime's errors have no common base but this.
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            reason = failure_reason(error)
            raise InputError(f"the model does not run on sample {number} of {names['']}: {reason}") from None
    outputs = summaries(errors)
    for number, arrays in read(sorted({each["worst"] for each in outputs.values()})):
        Path(f"worst/{number}").mkdir(parents=True)
        for index, each in enumerate(inputs):
            arrays[each["name"]].tofile(f"worst/{number}/{index}.raw")

    studied = [study.fed(arrays) for _, arrays in read(numbers[:: -(-len(numbers) // _MOST_STUDIED)])]
    lost = parts.lost(studied)
    remedies = Remedies(study, wide_weights, pinned)
    worst = [part for part in lost if part.slice["verdict"] == "lost"] or lost
    return {
        **result,
        "samples": len(numbers),
        "available": source.count if source else 1,
        "outputs": outputs,
        "worst_slices": parts.worst(),
        "lost": [part.slice for part in lost],
        "repairs": find_repairs(worst, remedies, partial(parts.run, studied)) if lost else None,
    }


def _observe(
    study: Study, number: int, sample: Arrays, parts: Parts, errors: Mapping[str, SampleErrors]
) -> None:
    """Run the float and the quantized model in step, so that no tensor outlives its last reader."""
    traces = (study.simulator.trace(sample, each) for each in (study.source, study.encodings))
    scores = {pick.scores for pick in study.picks.values()}
    reference = {}
    for (name, exact), (_, actual) in zip(*traces, strict=True):
        parts.observe(name, exact, actual)
        if name in scores:
            reference[name] = exact
        if name in study.picks:
            errors[name].add(number, exact, study.error(name, {**reference, name: exact}, actual))
        elif name in study.graph.outputs and study.graph.is_float(name):
            errors[name].add(number, exact, powers(exact, actual))
