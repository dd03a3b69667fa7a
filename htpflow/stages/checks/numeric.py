"""The numeric gate, for the emulator and for devices."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from htpflow.accuracy.evidence import Accuracy, Compared, OutputFigures, Ranking, Samples, Survey, TopK
from htpflow.accuracy.usual import decibels
from htpflow.checks import Check, failed, passed, skipped, warned
from htpflow.spec.pipeline import Gates, Pipeline
from htpflow.stages.checks.tensor_error import ranked, screened
from htpflow.text import counted, listing

Outputs = Mapping[str, OutputFigures]

# The oracle this far ahead of the compiled model means that the encodings do not explain the loss.
_COMPILER_LOSS_DB = 10
# Below this, such a loss is worth a warning whatever the spec's bound.
_SUSPECT_DB = 20
# Near ties cost little SQNR. They are worth a warning once they change more than this share of the indices.
_MOST_INDICES = 0.5
# Quantization may cost this share of top-1 without a warning, and always one image.
_USUAL_TOP1_LOSS = 0.05


class Measured(Compared):
    """What verify measured.

    There is a `ranking` only if accuracy is lost: over all samples, or on the bad one.
    """

    samples: int
    seeded: bool
    data: Samples
    survey: Survey
    ranking: Ranking | None


def numeric_checks(evidence: Measured, pipeline: Pipeline, runner: str) -> Iterator[Check]:
    outputs, precision = evidence["outputs"], evidence["survey"]["precision"]
    sqnr = _sqnr(outputs, pipeline.gates.min_sqnr_db, samples_on(evidence, runner), precision)
    yield replace(sqnr, data={**sqnr.data, "samples": evidence["data"]["numbers"]})
    yield _varies(outputs, runner)
    if accuracy := evidence["accuracy"]:
        yield _accuracy(accuracy, runner)
    if ranking := evidence["ranking"]:
        lowest = min(output["sqnr_db"] for output in outputs.values())
        least = pipeline.gates.min_sqnr_db
        bound = max(least, lowest + _COMPILER_LOSS_DB) if loses_accuracy(evidence, pipeline.gates) else least
        yield ranked(ranking, least, to_blame=ranking["sqnr_db"] < bound)
    else:
        yield screened(evidence["survey"]["screening"])


def samples_on(evidence: Measured, runner: str) -> str:
    samples = "a seeded sample" if evidence["seeded"] else counted(evidence["samples"], "sample")
    return f"{samples} on {runner}"


def loses_accuracy(evidence: Compared, gates: Gates) -> bool:
    """Whether a check fails that encodings could explain. Not max_lsb: the oracle has them too."""
    return any(
        each["sqnr_db"] < gates.min_sqnr_db or each["collapsed"] for each in evidence["outputs"].values()
    )


def _sqnr(outputs: Outputs, least: float, where: str, precision: str) -> Check:
    figures = {name: output["sqnr_db"] for name, output in outputs.items()}
    lowest = min(figures, key=figures.__getitem__)
    data: dict[str, Any] = {"sqnr_db": figures[lowest], "outputs": figures}
    if agreement := {name: each["agreement"] for name, each in outputs.items() if each["agreement"]}:
        data["agreement"] = agreement
    if figures[lowest] < least:
        message = (
            f"{lowest} has {decibels(figures[lowest], precision)} against the float model for {where}, "
            f"and gates.min_sqnr_db is {least:g}. {_cause(outputs[lowest])}"
        )
        return failed("sqnr", message, [name for name, figure in figures.items() if figure < least], **data)
    if suspects := [name for name in outputs if _lags_oracle(outputs[name])]:
        name = min(suspects, key=figures.__getitem__)
        message = (
            f"{name} has only {decibels(figures[name], precision)} against the float model for {where}, "
            f"though that meets gates.min_sqnr_db. {_cause(outputs[name])}"
        )
        return warned("sqnr", message, suspects, **data)
    if odd := [n for n in outputs if outputs[n]["unchosen"] > _MOST_INDICES]:
        message = (
            f"{odd[0]} meets gates.min_sqnr_db for {where}, but {outputs[odd[0]]['unchosen']:.1%} of its "
            "indices are not the float model's choice. Its best scores lie too close for their encoding, or "
            "the kernels are at fault. Verify on more inputs, or give the scores 16 bits."
        )
        return warned("sqnr", message, odd, **data)
    message = f"{decibels(figures[lowest], precision)} against the float model, for {where}."
    if agreement:
        name = min(agreement, key=figures.__getitem__)
        message += f" In {name}, {_agrees(agreement[name])}."
    return passed("sqnr", message, **data)


def _lags_oracle(output: OutputFigures) -> bool:
    """Whether an output is far less accurate than the oracle's.

    Integers are skipped: near ties may be all their noise.
    """
    bound = min(_SUSPECT_DB, output["oracle_sqnr_db"] - _COMPILER_LOSS_DB)
    return not output["unequal"] and output["sqnr_db"] < bound


def _agrees(shares: Mapping[str, float]) -> str:
    return (
        f"{shares['float']:.1%} of the indices are the float model's, and {shares['oracle']:.1%} the oracle's"
    )


def _cause(output: OutputFigures) -> str:
    oracle = output["oracle_sqnr_db"]
    if "float" in output["not_finite"]:
        return "The float model itself gives NaN there. Give verify.inputs that the model is meant for."
    if output["not_finite"]:
        return "It holds NaN or infinity, unlike the float model. Try another precision near it."
    if axes := output["transposed"]:
        return f"Its values are right, but its axes are in the order {axes}, unlike in io.json."
    count = "{:,} of its {:,} integers differ. ".format(*output["unequal"]) if output["unequal"] else ""
    if output["agreement"]:
        count = f"That is by the scores that it points to: {_agrees(output['agreement'])}. "
    if oracle - output["sqnr_db"] < _COMPILER_LOSS_DB:
        return f"{count}The encodings cause this: the oracle has {oracle:.1f} dB on the CPU."
    if output["max_lsb"] is None and not count:
        return "Float means fp16 on the HTP. Unless tensor-error blames that, a kernel is at fault."
    return (
        f"{count}The encodings are not the cause: the oracle has {oracle:.1f} dB on the CPU. "
        "The compiled kernels compute something else: try another precision for the nodes near it."
    )


def _varies(outputs: Outputs, runner: str) -> Check:
    if collapsed := [name for name, output in outputs.items() if output["collapsed"]]:
        message = (
            f"On {runner}, every element of {listing(collapsed)} has one value, unlike in the float model. "
            "Most often a range is far too wide or too narrow: see tensor-error."
        )
        return failed("constant-output", message, collapsed)
    return passed("constant-output", "No output has collapsed to one value.")


def _accuracy(accuracy: Accuracy, runner: str) -> Check:
    def scores(run: TopK) -> str:
        return f"top-1 {run['top1']:.1%}, top-5 {run['top5']:.1%}"

    images = counted(accuracy["samples"], "labelled image")
    if accuracy["output"] is None:
        return skipped("accuracy", f"No output holds one score for each class, to judge {images} by.")
    exact, compiled = scores(accuracy["float"]), scores(accuracy["emulator"])
    message = f"On {images}, the float model has {exact}, and {runner} has {compiled}."
    top1 = accuracy["float"]["top1"]
    if top1 <= 1 / accuracy["classes"]:
        advice = "The labels or the preprocessing do not fit this model: check labels, mean and std."
        return warned("accuracy", f"{message} {advice}", **accuracy)
    lost = round((top1 - accuracy["emulator"]["top1"]) * accuracy["samples"])
    if lost > max(1, _USUAL_TOP1_LOSS * accuracy["samples"]):
        advice = "That is a large loss: raise gates.min_sqnr_db, and run `htpflow tune`."
        return warned("accuracy", f"{message} {advice}", **accuracy)
    return passed("accuracy", message, **accuracy)
