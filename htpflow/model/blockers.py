"""Finds the blockers, the nodes that HTP cannot run, from the op table and without a compiler.

It runs after the import passes. Where the table cannot decide, the compiler judges the node later.
"""

import math
from collections.abc import Iterator, Mapping

import onnx_ir as ir

from htpflow.model.evidence import Blocker, BlockerKind
from htpflow.model.graph import attributes_of, highest_rank_shape, reads, static_shape, subgraphs
from htpflow.model.opset import is_standard, opset_of
from htpflow.model.ranks import MAX_RANK
from htpflow.model.shapes import random_nodes
from htpflow.operators.op import Form, Op, Operand
from htpflow.operators.table import OPS, PLAIN

# The size of their output depends on the values of their input, whatever else is known.
_SELECTIONS = ("Compress", "NonMaxSuppression", "NonZero", "Unique")
# They have no kernel, but the toolchain may remove them.
_REMOVABLE = ("Dropout", "Shape", "Size")
# These take their output's size from an input. They block only if that input is computed and the size is
# known.
_GENERATORS = ("ConstantOfShape", "EyeLike", "Range")
_FOREIGN_TYPES = (ir.DataType.STRING, ir.DataType.COMPLEX64, ir.DataType.COMPLEX128)
# A computed tensor with more elements than this holds data, not a shape.
_LONGEST_SHAPE = 8
_BITWIDTHS = (8, 16, None)


def find_blockers(
    model: ir.Model, invalid: Mapping[str, str], declined: Mapping[str, str], quantized: bool
) -> list[Blocker]:
    """The blockers, in graph order.

    `declined` says why a pass left a node alone. If any node is `invalid`, no pass has run.
    """
    graph, random = model.graph, random_nodes(model.graph)
    sources, constants = _dynamic_sources(model, invalid), constant_values(graph)
    found = []
    for node in graph.all_nodes():
        name = str(node.name)
        if not is_standard(node, opset_of(model)):
            found.append(_blocker(node, "nonstandard", declined.get(name, "")))
        elif name in random:
            found.append(_blocker(node, "random"))
        elif node.graph is not graph or name in invalid:
            continue
        elif subgraphs(node) and node.op_type in ("If", "Loop", "Scan"):
            found.append(_blocker(node, "control-flow", declined.get(name, "")))
        elif node in sources:
            found.append(_blocker(node, "dynamic-layers" if sources[node] else "dynamic"))
        elif not constants.issuperset(reads(node)):
            is_settled = not (invalid or is_dynamic(node))
            found += _kernel_blockers(node, constants, is_settled, declined.get(name, ""))
        if node.graph is graph and len(highest_rank_shape(node)) > MAX_RANK and not quantized:
            found.append(_blocker(node, "rank"))
    return found


def is_dynamic(node: ir.Node) -> bool:
    return any(static_shape(value) is None for value in (*reads(node), *node.outputs) if value.name)


def constant_values(graph: ir.Graph) -> set[ir.Value]:
    """The weights, and all that is computed from them alone, such as their DequantizeLinear."""
    constants, random = set(graph.initializers.values()), random_nodes(graph)
    for node in graph:
        if constants.issuperset(reads(node)) and node.name not in random:
            constants.update(node.outputs)
    return constants


def _kernel_blockers(
    node: ir.Node, constants: set[ir.Value], is_settled: bool, declined: str
) -> Iterator[Blocker]:
    """The nodes without a kernel.

    Unless `is_settled`, a pass or constant folding might still remove a node once its shapes are known.
    """
    attributes = attributes_of(node)
    row = OPS.get(node.op_type, PLAIN)
    row = (row.variant(attributes) if row.variant else None) or row
    values = [value for value in (*node.inputs, *node.outputs) if value and value.name]
    may_go = row.decomposition or node.op_type in _GENERATORS
    if (may_go and not is_settled) or node.op_type in _REMOVABLE:
        return
    if row.kernel == "none":
        yield _blocker(node, "no-kernel", declined)
    elif foreign := next((value.dtype for value in values if value.dtype in _FOREIGN_TYPES), None):
        yield _blocker(node, "no-kernel", f"HTP has no {foreign.name.lower()} tensors")
    else:
        if row.kernel == "fp16" and any(_is_float(value) and value not in constants for value in values):
            yield _blocker(node, "fp16-only", declined)
        if is_settled:
            yield from _limits_met(node, row, attributes, constants)


def _limits_met(
    node: ir.Node, row: Op, attributes: Mapping[str, object], constants: set[ir.Value]
) -> Iterator[Blocker]:
    """The op table's limits that a node hits whatever its encodings."""

    def operand(value: ir.Value | None) -> Operand | None:
        if not (value and value.name):
            return None
        return Operand(value.name, _dtype(value), static_shape(value) or (), value in constants)

    for limit in (each for each in row.limits if not each.needs):
        form = Form(node.op_type, [*map(operand, node.inputs)], [*map(operand, node.outputs)], attributes)
        met = [bits for bits in _BITWIDTHS if limit.at_fault(form._replace(bits=bits))]
        if len(met) == len(_BITWIDTHS):
            yield _blocker(node, "no-kernel", limit.cause)
        elif met:
            yield {**_blocker(node, "limit", limit.cause), "bitwidths": met, "remedy": limit.remedy}


def _dynamic_sources(model: ir.Model, invalid: Mapping[str, str]) -> dict[ir.Node, bool]:
    """The nodes at which a shape starts to depend on the data, each with whether a layer has that shape.

    A node that only copies such a shape, through Shape and arithmetic, is not listed.
    """
    sources: dict[ir.Node, bool] = {}
    origins: dict[ir.Value, set[ir.Node]] = {}
    for node in model.graph:
        inherited = set[ir.Node]().union(*(origins.get(value, ()) for value in reads(node)))
        shapes = {value: static_shape(value) for value in node.outputs if value.name}
        if None in shapes.values():
            is_opaque = subgraphs(node) or node.name in invalid or not is_standard(node, opset_of(model))
            if not is_opaque and (node.op_type in _SELECTIONS or not inherited):
                sources[node] = False
            if node in sources or not inherited:
                inherited.add(node)
            if OPS.get(node.op_type, PLAIN).is_linear:
                sources |= dict.fromkeys(inherited & sources.keys(), True)
        for value, shape in shapes.items():
            if shape is None or math.prod(shape) <= _LONGEST_SHAPE:
                origins[value] = inherited
    return sources


def _blocker(node: ir.Node, kind: BlockerKind, reason: str = "") -> Blocker:
    inputs, outputs = ([each for each in side if each and each.name] for side in (node.inputs, node.outputs))
    domain = f"{node.domain or 'ai.onnx'}." if kind == "nonstandard" else ""
    return Blocker(
        kind=kind,
        node=str(node.name),
        op=domain + node.op_type,
        signature=f"{', '.join(map(_typed, inputs))} -> {', '.join(map(_typed, outputs))}".strip(),
        inputs=[str(value.name) for value in inputs],
        outputs=[str(value.name) for value in outputs],
        reason=reason,
    )


def _typed(value: ir.Value) -> str:
    """A value's type and shape, as in "float32[1,?,4]"."""
    if value.shape is None:
        return _dtype(value)
    return f"{_dtype(value)}[{','.join(str(dim) if isinstance(dim, int) else '?' for dim in value.shape)}]"


def _dtype(value: ir.Value) -> str:
    if value.dtype is None:
        return "unknown"
    return "string" if value.dtype == ir.DataType.STRING else value.dtype.numpy().name


def _is_float(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.FLOAT
