"""Ends a model at `model.outputs`, and cuts off the steps that the spec runs on the CPU."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from htpflow.errors import InputError, SpecError, did_you_mean
from htpflow.model.evidence import CPU_AFTER, CPU_BEFORE, CpuStep
from htpflow.model.graph import own_values
from htpflow.model.proto import pb
from htpflow.model.shapes import remove_dead_code
from htpflow.model.split import Splitter, write_parts
from htpflow.model.topology import replace_all, shape_of
from htpflow.text import listing


def end_at(model: ir.Model, outputs: Sequence[str], where: str) -> None:
    """Make these tensors the model's outputs, and drop the nodes and inputs that they do not need."""
    graph = model.graph
    values = {str(value.name): value for value in own_values(graph)}
    for name in outputs:
        if name not in values:
            raise SpecError.at(
                where, f"model.outputs: no tensor is named {name!r}.{did_you_mean(name, values)}"
            )
        if values[name].producer() is None:
            message = f"model.outputs: {name} is an input or a weight. Name a tensor that a node computes."
            raise SpecError.at(where, message)
    graph.outputs[:] = [values[name] for name in outputs]
    remove_dead_code(model)
    graph.inputs[:] = [value for value in graph.inputs if value.uses()]


def cut_cpu_steps(
    model: pb.ModelProto, before: Sequence[str], after: Sequence[str], where: str
) -> tuple[pb.ModelProto, dict[str, CpuStep]]:
    """Writes each CPU step as a model of its own. Returns what is left for HTP, and each step by its file."""
    splitter = Splitter(model)
    try:
        first, core, last = splitter.parts(splitter.around_cpu(before, after))
    except InputError as error:
        raise SpecError.at(where, str(error)) from None
    if dynamic := [value.name for value in core.graph.input if shape_of(value) is None]:
        raise SpecError.at(
            where,
            f"{listing(dynamic)} would enter HTP with a shape that is not known before the model runs. "
            "Under cpu.before, name a later tensor whose shape is fixed.",
        )
    own = {value.name: index for index, value in enumerate((*model.graph.input, *model.graph.output))}
    for values in (core.graph.input, core.graph.output):
        replace_all(values, sorted(values, key=lambda value: own.get(value.name, len(own))))
    steps = {file: step for file, step in ((CPU_BEFORE, first), (CPU_AFTER, last)) if step.graph.node}
    write_parts(list(steps.values()), list(map(Path, steps)))
    return core, {file: _described(step.graph) for file, step in steps.items()}


def _described(graph: pb.GraphProto) -> CpuStep:
    kinds = {value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    return CpuStep(
        ops=dict(Counter(node.op_type for node in graph.node).most_common()),
        inputs=[value.name for value in graph.input],
        outputs=[value.name for value in graph.output],
        continuous=kinds == {pb.TensorProto.FLOAT},
    )
