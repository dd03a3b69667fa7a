"""The model stage's Action: from any ONNX export to the one form that later stages read."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from htpflow.model.dims import bind_dims
from htpflow.model.equivalence import compare
from htpflow.model.external_data import Spill
from htpflow.model.float32 import make_float32
from htpflow.model.kv_cache import cache_pairs
from htpflow.model.normalize import lift_constants, load, name_nodes
from htpflow.model.opset import (
    QDQ_OPS,
    claim_contrib_ops,
    declare_opsets,
    is_standard,
    limit_opset,
    opset_of,
    replace_old_group_norms,
    upgrade,
)
from htpflow.model.passes.driver import run_rules
from htpflow.model.passes.outcome import Outcome
from htpflow.model.proto import pb
from htpflow.model.ranks import rank_findings
from htpflow.model.shapes import Findings, make_static
from htpflow.model.tensors import raw_bytes, write_model
from htpflow.model.topology import all_graphs, shape_of, tensor_names
from htpflow.passes import Selected
from htpflow.text import counted


def prepare(
    *, dims: Mapping[str, int], rewrites: list[Selected], label: str, dims_key: str = "model.dims"
) -> dict[str, Any]:
    """Reads source/model.onnx and writes model.onnx. `rewrites` names the rules that are on."""
    Path("scratch").mkdir(exist_ok=True)
    spill = Spill(Path("scratch/weights"))
    source = load(Path("source/model.onnx"), label, spill)
    bind_dims(source.graph, dims, label, dims_key)
    exported_opset = opset_of(source)
    limit_opset(source, label)

    model = pb.ModelProto()
    model.CopyFrom(source)
    float_types = make_float32(model.graph, spill)
    claim_contrib_ops(model)
    replace_old_group_norms(model)
    passes = [_settle(model, spill)]
    # The converter needs the shapes, or it wraps each old Softmax in Reshapes.
    if not passes[-1].invalid and upgrade(model, label):
        passes.append(_settle(model, spill))
    outcome = Outcome() if passes[-1].invalid else run_rules(model, rewrites, spill)
    if outcome.counts:
        passes.append(_settle(model, spill))
    findings, folded = passes[-1], sum(each.folded for each in passes)

    changed = float_types or outcome.counts or _computation(source) != _computation(model)
    runnable = not findings.invalid
    evidence = {
        **_describe(model),
        **_changes(source, model, outcome, folded),
        "opsets": [exported_opset, opset_of(model)],
        "float_types": float_types,
        "invalid": findings.invalid,
        "dynamic": findings.dynamic,
        "ranks": rank_findings(model.graph),
        # With padding, a fixed-size cache is laid out differently from the source's growing one.
        "comparison": compare(source, model, padded=not outcome.kv) if changed and runnable else {},
    }
    write_model(model, Path("model.onnx"))
    print(f"{counted(len(source.graph.node), 'node')} in the source, {len(model.graph.node):,} in model.onnx")
    return evidence


def _settle(model: pb.ModelProto, spill: Spill) -> Findings:
    declare_opsets(model, opset_of(model))
    lift_constants(model.graph, spill)
    name_nodes(model.graph)
    findings = make_static(model, spill)
    name_nodes(model.graph)
    declare_opsets(model, opset_of(model))
    return findings


def _computation(model: pb.ModelProto) -> list[object]:
    def attributes(node: pb.NodeProto) -> dict[str, object]:
        return {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}

    return [(n.domain, n.op_type, list(n.input), list(n.output), attributes(n)) for n in model.graph.node]


def _describe(model: pb.ModelProto) -> dict[str, Any]:
    graph, opset = model.graph, opset_of(model)
    nodes = [node for each in all_graphs(graph) for node in each.node]
    return {
        "inputs": [_port(value) for value in graph.input],
        "outputs": [_port(value) for value in graph.output],
        "quantized": any(node.op_type in QDQ_OPS for node in nodes),
        "weight_bytes": sum(len(raw_bytes(tensor)) for tensor in graph.initializer),
        "node_count": len(graph.node),
        "nonstandard": {
            node.name: f"{node.domain or 'ai.onnx'}.{node.op_type}"
            for node in nodes
            if not is_standard(node, opset)
        },
    }


def _port(value: pb.ValueInfoProto) -> dict[str, Any]:
    code, shape = value.type.tensor_type.elem_type, shape_of(value)
    return {
        "name": value.name,
        "dtype": onnx.helper.tensor_dtype_to_np_dtype(code).name if code else None,
        "shape": None if shape is None else list(shape),
    }


def _changes(source: pb.ModelProto, model: pb.ModelProto, outcome: Outcome, folded: int) -> dict[str, Any]:
    before, after = set(tensor_names(source.graph)), set(tensor_names(model.graph))
    return {
        "rewrites": dict(outcome.counts),
        "declined": outcome.declined,
        "constant_nodes": folded,
        "folded": sorted(before - after),
        "changed_weights": sorted(outcome.changed_weights & before & after),
        "clamped": sorted(outcome.clamped),
        "kv": cache_pairs(model.graph) | outcome.kv,
    }
