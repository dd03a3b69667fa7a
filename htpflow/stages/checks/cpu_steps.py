"""What runs on the CPU, and what the whole model gives once those steps have run."""

from collections.abc import Mapping

from htpflow.accuracy.evidence import WholeOutput
from htpflow.accuracy.usual import decibels
from htpflow.checks import Check, failed, passed
from htpflow.model.evidence import CPU_BEFORE, Prepared
from htpflow.text import counted, listing


def placement(evidence: Prepared) -> Check:
    """Says what runs where. Its data has a row for each step, in order."""
    inputs, outputs = (
        [each["name"] for each in ports] for ports in (evidence["inputs"], evidence["outputs"])
    )
    nodes = evidence["node_count"]
    rows = [{"backend": "HTP", "file": "model.onnx", "nodes": nodes, "inputs": inputs, "outputs": outputs}]
    message = f"HTP runs {counted(nodes, 'node')}, from {listing(inputs, 3)} to {listing(outputs, 3)}."
    for file, step in evidence["cpu_steps"].items():
        nodes, first = sum(step["ops"].values()), file == CPU_BEFORE
        ends = {"inputs": step["inputs"], "outputs": step["outputs"]}
        rows.insert(0 if first else len(rows), {"backend": "CPU", "file": file, "nodes": nodes, **ends})
        when = "before" if first else "after"
        message += f" The CPU runs {counted(nodes, 'node')} {when} it: {listing(step['ops'])}."
    return passed("cpu-steps", f"{message} Profiles count only HTP's time.", steps=rows)


def whole_model(
    outputs: Mapping[str, WholeOutput], least_db: float | None, runner: str, precision: str
) -> Check:
    """Check the whole model's outputs.

    There is no `least_db` after a step that sorts or selects, since a swap of near ties would ruin the SQNR.
    """
    figures = {name: each["sqnr_db"] for name, each in outputs.items()}
    told = listing(_figure(name, each, precision) for name, each in outputs.items())
    message = f"With the CPU steps around {runner}, against the float model: {told}."
    if least_db is None:
        message += " The last step sorts or selects, so only its inputs are judged, by the sqnr check."
    elif low := [name for name, db in figures.items() if db is not None and db < least_db]:
        advice = f"gates.min_sqnr_db is {least_db:g}. Give HTP's outputs 16 bits, or cut earlier."
        return failed("whole-model", f"{message} {advice}", low, outputs=figures)
    return passed("whole-model", message, outputs=figures)


def _figure(name: str, output: WholeOutput, precision: str) -> str:
    if output["sqnr_db"] is not None:
        return f"{name} has {decibels(output['sqnr_db'], precision)}"
    exact, compiled = next(pair for pair in output["shapes"] if pair[0] != pair[1])
    return f"{name} has shape {compiled}, not {exact}"
