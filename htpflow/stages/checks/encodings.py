"""The checks of the encodings stage: coverage, names, biases, and what each target supports."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from htpflow.checks import Check, failed, passed, warned
from htpflow.quantization.evidence import BiasOverflow, Coverage, Encoded, FileNames, PinnedFit, Unsupported
from htpflow.spec.pipeline import EncodingOptions, Pipeline
from htpflow.text import counted, listing

# Saving weights as float16 moves them by far less, and fine-tuning by more.
_MATERIAL_DRIFT = 0.05


def encoding_checks(evidence: Encoded, options: EncodingOptions) -> Iterator[Check]:
    yield _coverage(evidence["coverage"], options)
    yield _bias_fits(evidence)
    if evidence["file"]:
        yield _names(evidence["file"], options.file)
        yield _rewritten_weights(evidence["file"]["stale"], options.file)
    if evidence["coverage"]["given"]:
        yield _mask_ranges(evidence["mask_ranges"])
    if evidence["coverage"]["given"] and options.precision:
        yield _precision(evidence["coverage"]["bitwidths"], options.precision)
    if evidence["pinned"]:
        yield _pinned(evidence["pinned"], options.ranges)
    if evidence["kv_pairs"]:
        yield _kv(evidence)


def _coverage(evidence: Coverage, options: EncodingOptions) -> Check:
    missing, constants, expected = evidence["missing"], evidence["float_constants"], evidence["expected"]
    present = expected - len(missing) - len(constants)
    counts: dict[str, Any] = {
        "expected": expected,
        "present": present,
        "missing": expected - present,
        "given": evidence["given"],
    }
    if missing:
        if options.ranges:
            remedy = "Run `htpflow freeze` again, or give each a range under encodings.overrides."
        else:
            remedy = (
                "Add the entries to the export, give encodings.calibration to fill them, or give each a "
                "range or float: true under encodings.overrides."
            )
        message = f"No encoding for {listing(missing)}: {present:,} of {expected:,} are present. {remedy}"
        return failed("encoding-coverage", message, missing, **counts)
    if constants:
        message = (
            f"The QDQ model leaves {listing(constants)} in float, so the op that reads it may run in float. "
            "Give it bits under encodings.overrides."
        )
        return warned("encoding-coverage", message, constants, **counts)
    return passed("encoding-coverage", f"{present:,} of {expected:,} encodings are present.", **counts)


def _bias_fits(evidence: Encoded) -> Check:
    overflows = evidence["overflows"]
    if not overflows:
        return passed("bias-fits-int32", f"Every bias fits int32, in {counted(evidence['biases'], 'node')}.")
    faults = (_overflow(node, found) for node, found in overflows.items())
    message = (
        f"A bias overflows int32: {listing(faults, 3)}. Raise those scales, or let calibration choose them."
    )
    subjects = [name for node, found in overflows.items() for name in (node, found["weight"], found["bias"])]
    return failed("bias-fits-int32", message, subjects, nodes=overflows)


def _overflow(node: str, found: BiasOverflow) -> str:
    scales = map("{:g} in channel {}".format, found["safe_scales"], found["channels"])
    needs = f"{found['bias']} of {node} needs {found['largest']:.2g} steps"
    return f"{needs}; the smallest safe scale of {found['weight']} is {listing(scales, 3)}"


def _names(file: FileNames, label: str | None) -> Check:
    unknown, misfiled = file["unknown"], file["misfiled"]
    sentences = [
        f"{label} names {name!r}, which is no tensor of the model."
        + (f" Did you mean {near!r}?" if near else "")
        for name, near in file["nearest"].items()
    ]
    if more := len(unknown) - len(sentences):
        sentences.append(f"{more:,} more are unknown. Export the encodings again from this model.")
    for wrong, right in (("param", "activation"), ("activation", "param")):
        if names := [name for name, section in misfiled.items() if section == f"{wrong}_encodings"]:
            sentences.append(
                f"{label} lists {listing(names)} under {wrong}_encodings. Move to {right}_encodings."
            )
    if sentences:
        return failed("encoding-names", " ".join(sentences), [*unknown, *misfiled])
    return passed("encoding-names", f"All {file['entries']:,} names in {label} are the model's.")


def _rewritten_weights(stale: list[str], label: str | None) -> Check:
    if not stale:
        return passed("rewritten-weights", f"The weights are those that {label} encodes.")
    message = (
        f"The model stage changed the values of {listing(stale)}, so the scales in {label} were chosen anew. "
        "To keep them, fold the model before its export, or switch that pass off under model.rewrites."
    )
    return warned("rewritten-weights", message, stale)


def _mask_ranges(stretched: list[str]) -> Check:
    if not stretched:
        return passed("mask-encoding", "No given encoding reaches down to a mask's constant.")
    message = (
        f"The given encodings of {listing(stretched)} reach down to a mask's constant, which leaves few or "
        "no steps for real values. Export with a mask of about -100, or override them with range: [-100, "
        "max]."
    )
    return warned("mask-encoding", message, stretched)


def _precision(widths: Mapping[str, int], precision: str) -> Check:
    kinds = "".join(widths)
    absent = [asked for asked in (precision[:2], precision[2:]) if asked not in widths and asked[0] in kinds]
    if not absent:
        return passed("precision-applied", f"The given encodings agree with {precision}.", widths=widths)
    message = (
        f"encodings.precision is {precision}, but no tensor is {' or '.join(absent)}: given encodings win, "
        "and the precision only fills gaps. Remove it, or change bits under encodings.overrides."
    )
    return warned("precision-applied", message, widths=widths)


def _pinned(fit: PinnedFit, label: str | None) -> Check:
    drift = fit["drift"]
    moved = sorted((name for name in drift if drift[name] > _MATERIAL_DRIFT), key=lambda name: -drift[name])
    faults = {
        "it lacks": fit["missing"],
        "the model no longer has": fit["unknown"],
        "these weights moved since:": moved,
    }
    if found := [f"{what} {listing(names, 3)}" for what, names in faults.items() if names]:
        message = f"{label} no longer fits the model: {'; '.join(found)}. Run `htpflow freeze` again."
        return warned("pinned-ranges", message, [name for names in faults.values() for name in names])
    return passed("pinned-ranges", f"{label} has the model's tensors, and no weight has moved materially.")


def _kv(evidence: Encoded) -> Check:
    if unequal := evidence["kv_unequal"]:
        message = (
            f"{listing(unequal)} and the present output that becomes it have different encodings, so the "
            "cache would be misread. Give both the same, in the file or under encodings.overrides."
        )
        return failed("kv-encodings", message, unequal)
    return passed(
        "kv-encodings", f"Past and present agree in {counted(evidence['kv_pairs'], 'cache tensor')}."
    )


def support_checks(limits: Sequence[Unsupported], pipeline: Pipeline) -> Iterator[Check]:
    socs = dict.fromkeys(target.soc for target in pipeline.targets)
    refusals = []
    for limit in limits:
        if unable := [soc for soc in socs if not (limit["needs"] and getattr(soc, limit["needs"]))]:
            where = ", ".join(f"{soc.name} (v{soc.arch})" for soc in unable)
            what = listing(f"{node} ({tensor})" for node, tensor in limit["nodes"].items())
            message = f"{where} cannot run {what}: {limit['cause']}. {limit['remedy']}"
            subjects = [*limit["nodes"], *(soc.name for soc in unable)]
            refusals.append(failed("target-support", message, subjects, feature=limit["feature"]))
    yield from refusals or [
        passed("target-support", f"Every precision runs on {listing(s.name for s in socs)}.")
    ]
