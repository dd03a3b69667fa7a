"""The wrapper of a model with CPU steps: one ONNX model with the source's own inputs and outputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from htpflow.engine.action import File, Files, named
from htpflow.engine.task import Job
from htpflow.model.evidence import CPU_AFTER, CPU_BEFORE, Port
from htpflow.model.proto import all_tensors, pb, read_model
from htpflow.model.tensors import CODES
from htpflow.model.topology import fresh_name, tensor_names
from htpflow.package.graphs import Choice, ShippedGraph
from htpflow.package.wrappers import DOMAIN, context_node, serialized, value
from htpflow.quantization.evidence import Tensor
from htpflow.spec.pipeline import Graph
from htpflow.stages.inputs.verify_samples import raw_samples
from htpflow.stages.model import Model
from htpflow.toolchains.names import graph_name


def whole_models(job: Job, choice: Choice, shipped: Sequence[ShippedGraph]) -> dict[str, Files]:
    """For each graph with CPU steps, its wrapper's name, and the files that go with that."""
    wrappers = {}
    for graph in choice.pipeline.graphs:
        if job.made(Model(choice.pipeline, graph=graph)).evidence["cpu_steps"]:
            name, parts = graph_name(graph), [each for each in shipped if each.name == graph_name(graph)]
            wrappers[f"{name}_ctx.onnx"] = _files(job, choice, graph, parts)
    return wrappers


def cpu_prefix(graph: Graph) -> str:
    """What the names of a graph's CPU steps start with in a package."""
    return "" if (name := graph_name(graph)) == "model" else f"{name}."


def _files(job: Job, choice: Choice, graph: Graph, parts: Sequence[ShippedGraph]) -> Files:
    model, name = job.made(Model(choice.pipeline, graph=graph)), graph_name(graph)
    prefix = cpu_prefix(graph)
    files: dict[str, File] = {prefix + own: file for own, file in named("cpu_", model.files).items()}
    steps = {own: read_model(job.path(model.files[own])) for own in model.evidence["cpu_steps"]}
    for own, step in steps.items():
        for entry in (entry for tensor in all_tensors(step.graph) for entry in tensor.external_data):
            entry.value = prefix + entry.value if entry.key == "location" else entry.value
        files[prefix + own] = job.put(step.SerializeToString(deterministic=True))

    ports = [*model.evidence["inputs"], *model.evidence["outputs"]]
    quantized_io = raw_samples(job, choice.pipeline, graph).evidence["quantized_io"]
    whole = _WholeModel(list(steps.values()), ports, quantized_io)
    whole.add_cpu_step(steps.get(CPU_BEFORE))
    for part in parts:
        whole.add_part(part, multi_soc=choice.fcb)
        files[part.artifact.name] = part.artifact.file
    whole.add_cpu_step(steps.get(CPU_AFTER))
    wrapper = whole.serialized(model.evidence["whole_inputs"], model.evidence["whole_outputs"])
    return files | {f"{name}_ctx.onnx": job.put(wrapper)}


class _WholeModel:
    """Builds the wrapper.

    Add the steps in the order in which they run. ONNX Runtime gives HTP only the EPContext nodes.

    `ports` are the tensors that enter or leave HTP, as the source has them. `quantized_io` has the scale and
    zero point of those that a QDQ source has as integers.
    """

    def __init__(
        self,
        steps: Sequence[pb.ModelProto],
        ports: Sequence[Port],
        quantized_io: Mapping[str, Sequence[float]],
    ) -> None:
        self._ports, self._quantized_io = {each["name"]: each for each in ports}, quantized_io
        self._taken = {*self._ports, *(name for step in steps for name in tensor_names(step.graph))}
        self._taken |= {node.name for step in steps for node in step.graph.node}
        self._opsets = {DOMAIN: 1} | {o.domain: o.version for step in steps for o in step.opset_import}
        # Both steps may hold the same weight, with the nodes that dequantize it.
        self._nodes: dict[str, pb.NodeProto] = {}
        self._weights: dict[str, pb.TensorProto] = {}
        self._native: dict[str, str] = {}
        self._typed: list[pb.ValueInfoProto] = []

    def add_cpu_step(self, step: pb.ModelProto | None) -> None:
        if step:
            self._nodes |= {node.name: node for node in step.graph.node}
            self._weights |= {tensor.name: tensor for tensor in step.graph.initializer}

    def add_part(self, part: ShippedGraph, *, multi_soc: bool) -> None:
        names = {}
        for entry in part.io["inputs"]:
            source = part.source_names[entry["name"]]
            if source not in self._native:
                self._native[source] = self._to_native(source, entry)
            names[entry["name"]] = self._native[source]
        for entry in part.io["outputs"]:
            names[entry["name"]] = self._native[part.source_names[entry["name"]]] = self._fresh("native")
            self._typed.append(value(names[entry["name"]], entry["dtype"], entry["shape"]))
        node = context_node(part.io, part.name, part.artifact.name, multi_soc=multi_soc, names=names)
        node.name = fresh_name(part.stem, self._taken)
        self._nodes[node.name] = node
        for entry in part.io["outputs"]:
            if (source := part.source_names[entry["name"]]) in self._ports:
                self._from_native(source, entry)

    def serialized(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> bytes:
        def values(ports: Sequence[Port]) -> list[pb.ValueInfoProto]:
            return [
                value(**each) if each["dtype"] else pb.ValueInfoProto(name=each["name"]) for each in ports
            ]

        nodes, weights = list(self._nodes.values()), list(self._weights.values())
        graph = helper.make_graph(nodes, "model", values(inputs), values(outputs), weights)
        graph.value_info.extend(self._typed)
        return serialized(graph, self._opsets)

    def _to_native(self, name: str, entry: Tensor) -> str:
        x, dtype = name, self._ports[name]["dtype"]
        if grid := self._quantized_io.get(name):
            x = self._add("DequantizeLinear", x, np.float32(grid[0]), np.array(grid[1], dtype))
        if entry["scale"] is not None:
            x = self._add("QuantizeLinear", x, *_quantizer(entry))
        else:
            x = self._add("Cast", x, to=CODES[np.dtype(entry["dtype"])])
        # After the QuantizeLinear. ONNX Runtime would move that past it and round a shared tensor.
        if entry.get("layout") == "channel_last":
            x = self._add("Transpose", x, perm=[0, 2, 3, 1])
        # QNN has no scalars: it gives them the shape [1].
        return self._add("Reshape", x, np.array(entry["shape"], np.int64))

    def _from_native(self, name: str, entry: Tensor) -> None:
        x, port = self._native[name], self._ports[name]
        if entry["scale"] is not None:
            x = self._add("DequantizeLinear", x, *_quantizer(entry))
        if entry.get("layout") == "channel_last":
            x = self._add("Transpose", x, perm=[0, 3, 1, 2])
        if grid := self._quantized_io.get(name):
            x = self._add("QuantizeLinear", x, np.float32(grid[0]), np.array(grid[1], port["dtype"]))
        else:
            x = self._add("Cast", x, to=CODES[np.dtype(port["dtype"])])
        self._add("Reshape", x, np.array(port["shape"], np.int64), result=name)

    def _add(self, op: str, x: str, *constants: Any, result: str = "", **attributes: Any) -> str:
        name = self._fresh(op)
        tensors = [numpy_helper.from_array(np.asarray(each), self._fresh("constant")) for each in constants]
        self._weights |= {tensor.name: tensor for tensor in tensors}
        inputs = [x, *(tensor.name for tensor in tensors)]
        self._nodes[name] = helper.make_node(op, inputs, [result or name], name, **attributes)
        return result or name

    def _fresh(self, label: str) -> str:
        return fresh_name(f"htp/{label}", self._taken)


def _quantizer(entry: Tensor) -> tuple[Any, Any]:
    return np.float32(entry["scale"]), np.array(-(entry["offset"] or 0), entry["dtype"])
