"""Facts about a set of encodings, for the gate to judge. None depends on a target."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from htpflow.errors import nearest
from htpflow.model.masks import is_masked
from htpflow.model.proto import attributes
from htpflow.model.sqnr import sqnr_db
from htpflow.model.tensors import dtype_name
from htpflow.operators.op import Form, Operand, Role, Tie
from htpflow.operators.table import COMMON_LIMITS
from htpflow.quantization.calibration.ranges import Ranges, drift, sketch_weights
from htpflow.quantization.encoding import Encoding
from htpflow.quantization.evidence import BiasOverflow, Coverage, FileNames, PinnedFit, Unsupported
from htpflow.quantization.formats.aimet import ACTIVATIONS, PARAMETERS, EncodingsFile
from htpflow.quantization.graph import QuantGraph, op_of
from htpflow.quantization.lpbq import channel_scale
from htpflow.quantization.op_rules import Encodings, Step, bias_steps
from htpflow.quantization.ties import clipped_inputs, find_owners

_INT32_MAX = 2**31 - 1
# Finding the nearest name takes time in proportion to the model, so only the first few get one.
_MAX_SUGGESTIONS = 5
Steps = Sequence[tuple[QuantGraph, Step]]


def coverage(graphs: Sequence[QuantGraph], encodings: Encodings, given: Collection[str]) -> Coverage:
    kinds: dict[str, str] = {}
    for graph in graphs:
        kinds |= dict.fromkeys(graph.activations, "activation")
        for name, use in graph.parameters.items():
            kinds[name] = "constant" if use.role is Role.OPERAND else "weight"
    gaps = {name: kind for name, kind in kinds.items() if name not in encodings}
    bitwidths = Counter(
        f"{'a' if kinds[name] == 'activation' else 'w'}{'float' if encoding.is_float else encoding.bits}"
        for name, encoding in encodings.items()
        if kinds[name] == "activation" or any(graph.is_weight(name) for graph in graphs)
    )
    return Coverage(
        expected=len(kinds),
        given=len(given),
        missing=[name for name, kind in gaps.items() if kind != "constant"],
        float_constants=[name for name, kind in gaps.items() if kind == "constant"],
        bitwidths=dict(sorted(bitwidths.items())),
    )


def mask_ranges(names: Collection[str], encodings: Encodings) -> list[str]:
    """Those of `names` whose range includes an attention mask's constant, such as -3.4e38."""
    return sorted(name for name in names if not encodings[name].is_float and is_masked(*encodings[name].span))


def grid_costs(graphs: Sequence[QuantGraph]) -> dict[str, float]:
    """The SQNR of each weight whose block scales moved onto the LPBQ grid, against its given form."""
    costs: dict[str, float] = {}
    for graph in graphs:
        for name in graph.parameters.keys() - costs.keys():
            if (encoding := graph.encodings.get(name)) and encoding.rounding_scale is not None:
                steps = encoding.quantize(graph.value(name))
                costs[name] = round(
                    sqnr_db(encoding.as_rounded.dequantize(steps), encoding.dequantize(steps)), 1
                )
    return dict(sorted(costs.items()))


def names_in_file(
    graphs: Sequence[QuantGraph], listed: EncodingsFile, folded: Collection[str], stale: Collection[str]
) -> FileNames:
    """Check an encodings file's names against the model.

    Names that the model stage folded away are accepted.
    """
    names = {name for graph in graphs for name in graph.types}
    unknown = sorted(listed.names - names - set(folded))
    weights = {name for graph in graphs for name in graph.parameters if graph.is_weight(name)}
    activations = {name for graph in graphs for name in graph.activations}
    encodable = activations.union(*(graph.parameters for graph in graphs))
    wrong = {ACTIVATIONS: weights, PARAMETERS: activations}
    unlisted = sorted(names - listed.names)
    return FileNames(
        entries=len(listed.names),
        unknown=unknown,
        nearest={
            name: _nearest(name, unlisted) or _nearest(name, sorted(names))
            for name in unknown[:_MAX_SUGGESTIONS]
        },
        misfiled={name: section for name, section in listed.sections.items() if name in wrong[section]},
        stale=sorted(stale),
        unused=sorted(listed.names - encodable - set(unknown)),
    )


def _nearest(name: str, known: Sequence[str]) -> str | None:
    """The tensor that a name most likely means. Exporters add suffixes, which can outweigh a short name."""
    return nearest(name, known) or max(filter(name.startswith, known), key=len, default=None)


def pinned_fit(graphs: Sequence[QuantGraph], pinned: Ranges, dropped: Collection[str]) -> PinnedFit:
    activations = {name: None for graph in graphs for name in graph.activations}
    moved = {
        name: round(drift(pinned.weights[name], sketch), 3)
        for name, sketch in sketch_weights(graphs[0]).items()
        if name in pinned.weights
    }
    # A tensor that a pass added needs no range if it takes that of a tensor which has one.
    sources: dict[str, str] = {}
    for graph in graphs:
        sources |= find_owners(graph, {}) | {clip: name for name, clip in clipped_inputs(graph).items()}
    return PinnedFit(
        unknown=[name for name in pinned.tensors if name not in activations and name not in dropped],
        missing=[name for name in activations if pinned.tensors.keys().isdisjoint((name, sources.get(name)))],
        drift={name: share for name, share in moved.items() if share},
    )


def weight_bytes(shapes: Mapping[str, Sequence[int]], encodings: Encodings) -> int:
    """The size of these constants as encoded."""
    return sum(math.prod(shapes[name]) * encodings[name].bits for name in shapes if name in encodings) // 8


def unsupported(steps: Steps) -> list[Unsupported]:
    """Each limit of the op table that a node hits."""
    found: dict[str, Unsupported] = {}
    for graph, step in steps:
        form = _form(graph, step)
        for limit in (*COMMON_LIMITS, *op_of(step.node).limits):
            if operand := limit.at_fault(form):
                entry = Unsupported(
                    feature=limit.feature, needs=limit.needs, cause=limit.cause, remedy=limit.remedy, nodes={}
                )
                found.setdefault(limit.feature, entry)["nodes"][step.node.name] = operand.name
    return list(found.values())


def _form(graph: QuantGraph, step: Step) -> Form:
    def operand(name: str, read_as: Encoding | None = None) -> Operand | None:
        if not name:
            return None
        code, shape = graph.types[name]
        encoding = read_as or graph.encodings.get(name)
        return Operand(name, dtype_name(code), shape, name in graph.constants, encoding)

    node, reader = step.node, graph.only_reader(step.node.output[0])
    inputs, outputs = list(map(operand, node.input, step.inputs)), list(map(operand, node.output))
    joined = operand(reader.output[0]) if reader and op_of(reader).tie is Tie.JOINS else None
    return Form(node.op_type, inputs, outputs, attributes(node), step.bits, joined)


def bias_overflow(graph: QuantGraph, step: Step) -> BiasOverflow | None:
    steps = np.abs(bias_steps(graph, step))
    if steps.max(initial=0) <= _INT32_MAX:
        return None
    assert step.inputs[1]
    # Add 1%, so that the figure is still safe after a message rounds it.
    safe = (steps / _INT32_MAX * channel_scale(step.inputs[1]) * 1.01).reshape(-1)
    channels = np.flatnonzero(steps > _INT32_MAX)
    return BiasOverflow(
        weight=step.node.input[1],
        bias=step.node.input[2],
        channels=channels.tolist(),
        largest=float(steps.max()),
        safe_scales=[float(f"{scale:.3g}") for scale in safe[channels]],
    )
