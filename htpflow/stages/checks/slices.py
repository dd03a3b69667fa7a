"""The output-slices check: the encodings keep every channel and every joined piece of each output."""

from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatchcase

from htpflow.accuracy.evidence import Repairs, Slice, Survey
from htpflow.accuracy.usual import decibels
from htpflow.checks import Check, failed, passed, skipped, warned
from htpflow.spec.pipeline import Pipeline
from htpflow.stages.checks.blockers import cpu_yaml
from htpflow.stages.checks.tensor_error import override_entry
from htpflow.text import counted, listing, yaml_scalar

_ID = "output-slices"
_MOST_TOLD = 2


def slices_kept(
    survey: Survey, compiled: Sequence[Slice], whole: Sequence[Slice], pipeline: Pipeline, runner: str
) -> Check:
    """Check for collapsed slices.

    Only the compiled model loses those of `compiled`; `whole` are after a CPU step.
    """

    def judged(slices: Sequence[Slice]) -> list[Slice]:
        patterns = pipeline.gates.allow_collapsed
        return [each for each in slices if not _matches(patterns, (each["output"], each["tensor"]))]

    lost = judged(survey["lost"])
    faults = {label(each): each for each in (*survey["lost"], *compiled, *whole)}
    rows = [*faults.values(), *(each for each in survey["worst_slices"] if label(each) not in faults)]
    certain = [each for each in lost if each["verdict"] == "lost"]
    causes = (
        (
            compiled,
            "The oracle keeps it, so a kernel is at fault: try another precision for the nodes near it.",
        ),
        (whole, "The CPU step magnifies the noise in HTP's outputs. Give those 16 bits, or cut earlier."),
    )
    for slices, cause in () if certain else causes:
        if found := judged(slices):
            message = f"On {runner}, {_loss(found[0])} {cause}"
            return failed(_ID, message, (each["output"] for each in found), slices=rows)
    if told := certain or lost:
        sentences = [*map(_loss, told[:_MOST_TOLD])]
        if more := told[_MOST_TOLD:]:
            sentences.append(f"So it is with {listing(map(label, more))}.")
        outputs = list(dict.fromkeys(each["output"] for each in told))
        sentences += _advice(survey["repairs"], pipeline)
        sentences.append(
            f"If nothing reads those values, set `gates: {{allow_collapsed: {_flow(outputs)}}}`."
        )
        names = (name for each in told for name in (each["concat"], each["tensor"], each["output"]) if name)
        verdict = failed if certain else warned
        return verdict(_ID, " ".join(sentences), dict.fromkeys(names), slices=rows, repairs=survey["repairs"])
    if not survey["samples"]:
        return skipped(_ID, "The model came quantized, and has no float form to compare its channels with.")
    message = (
        f"On {counted(survey['samples'], 'sample')}, no channel or joined piece of an output has collapsed"
    )
    message += ", except those in gates.allow_collapsed." if faults else "."
    if rows and not faults:
        message += (
            f" The worst is {label(rows[0])}, with {decibels(rows[0]['sqnr_db'], survey['precision'])}."
        )
    return passed(_ID, message, slices=rows)


def label(found: Slice) -> str:
    return found["tensor"] + found["index"]


def _loss(found: Slice) -> str:
    (low, high), output, step = found["span"], found["output"], found["step"]
    name = label(found) + (f", a part of {output}," if found["tensor"] != output else "")
    fate = "has collapsed" if found["verdict"] == "lost" else "is very small, and rounds away"
    told = (
        f"{name} {fate}: it runs from {low:.3g} to {high:.3g} in float, and keeps {found['sqnr_db']:.1f} dB."
    )
    if step is None or high - low > 8 * step:
        return told + (f" It is a piece of {found['concat']} (Concat)." if found["concat"] else "")
    if found["concat"]:
        return f"{told} {found['concat']} (Concat) joins it to far larger values, at a step of {step:.3g}."
    return f"{told} It shares a step of {step:.3g} with far larger values."


def _advice(repairs: Repairs | None, pipeline: Pipeline) -> Iterator[str]:
    cpu, wide = (repairs["cpu"], repairs["wide"]) if repairs else (None, None)
    if pipeline.genai is not None:
        cpu = None
    if cpu:
        lines = cpu_yaml(pipeline.cpu.before, list(dict.fromkeys((*pipeline.cpu.after, *cpu["after"]))))
        yield (
            f"To fix it and keep the model's outputs, set `{lines}`: the CPU then runs "
            f"{counted(cpu['nodes'], 'more node' if pipeline.cpu.after else 'node')}, and those values "
            f"keep {cpu['sqnr_db']:.1f} dB."
        )
        if cpu["outputs"] and not pipeline.cpu.after:
            yield f"Or give each piece an output of its own, under model: `outputs: {_flow(cpu['outputs'])}`."
    if wide:
        entries = ", ".join(override_entry(name, rule) for name, rule in wide["overrides"].items())
        yield (
            f"{'Or use' if cpu else 'To fix it, use'} 16 bits, for {wide['sqnr_db']:.1f} dB, under "
            f"encodings: `overrides: {{{entries}}}`."
        )
    if cpu and not wide and cpu["sqnr_db"] < pipeline.gates.min_sqnr_db:
        yield "Earlier layers cost the rest, which needs a higher precision."
    if not (cpu or wide):
        yield (
            "No change to the last few nodes brings it back. Try a higher precision, or rescale the model "
            "so that an output's values are of similar size."
        )


def _matches(patterns: Collection[str], names: Collection[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns for name in names)


def _flow(names: Sequence[str]) -> str:
    return f"[{', '.join(map(yaml_scalar, names))}]"
