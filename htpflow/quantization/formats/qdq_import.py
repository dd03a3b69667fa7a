"""Imports a QDQ model: takes it apart into a float graph and the encodings of its Q and DQ nodes."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx.helper import make_node

from htpflow.errors import InputError
from htpflow.model.proto import attributes, pb
from htpflow.model.tensors import Array
from htpflow.quantization.encoding import Encoding, affine
from htpflow.quantization.evidence import STORED
from htpflow.quantization.formats.aimet import from_onnx_parameters
from htpflow.quantization.formats.stored import read_stored
from htpflow.quantization.graph import QuantGraph, TensorType, read_graph, renamed

_QUANTIZE, _DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
# Marks a bias. It has no scale to keep, since that follows from its node.
_INT32 = affine(32, 1, 0)
_QUANTIZERS_SUFFIX = re.compile(r"(_quantized|_q)$")


def load(path: Path) -> QuantGraph:
    """The float graph of any model. The encodings of its own Q and DQ nodes are its `source_encodings`."""
    return _Importer(read_graph(path)).run()


def load_encoded() -> QuantGraph:
    """An Action's model.onnx, with the encodings that the encodings stage gave it."""
    graph = load(Path("model.onnx"))
    own = {*graph.activations, *graph.parameters}
    graph.encodings = {name: each for name, each in read_stored(Path(STORED)).items() if name in own}
    return graph


def imported_names(path: Path) -> dict[str, str]:
    """The name that `load` gives to each tensor that it renames, such as the output of a Q or DQ node."""
    importer = _Importer(read_graph(path))
    importer.run()
    outputs = importer.output_names
    return outputs | {name: outputs.get(inner, inner) for name, inner in importer.stands_for.items()}


class _Importer:
    def __init__(self, source: QuantGraph) -> None:
        self.source = source
        self.nodes: list[pb.NodeProto] = []
        self.types = dict(source.types)
        self.constants = dict(source.constants)
        self.encodings: dict[str, Encoding] = {}
        # The float tensor that each output of a Q or DQ node stands for.
        self.stands_for: dict[str, str] = {}
        self.output_names: dict[str, str] = {}

    def run(self) -> QuantGraph:
        if not any(node.op_type == _DEQUANTIZE for node in self.source.nodes):
            return self.source
        for node in self.source.nodes:
            if node.op_type == _QUANTIZE:
                self._quantize(node)
            elif node.op_type == _DEQUANTIZE:
                self._dequantize(node)
            else:
                self._keep(node)
        names = self.output_names = self._output_names()
        source, nodes = self.source, [renamed(node, names) for node in self.nodes]
        types = self.types | {new: self.types[old] for old, new in names.items()}
        graph = QuantGraph(
            source.header, source.folder, nodes, source.inputs, source.outputs, types, self.constants
        )
        live = {*graph.uses, *graph.activations}
        encodings = {names.get(name, name): encoding for name, encoding in self.encodings.items()}
        graph.source_encodings = {name: encoding for name, encoding in encodings.items() if name in live}
        return graph

    def _keep(self, node: pb.NodeProto) -> None:
        """A node that moves quantized integers, such as a Transpose between Q and DQ, moves floats now."""
        first = node.input[0] if node.input else ""
        if node.op_type == "Transpose" and (weight := self.stands_for.get(first, "")) in self.constants:
            self._transpose(node, weight)
            return
        if first in self.stands_for and not self.source.is_float(first):
            for name in node.output:
                if name and self.source.types[name].code == self.source.types[first].code:
                    self._declare(name, name, self.encodings[self.stands_for[first]])
                    self.stands_for[name] = name
        self.nodes.append(renamed(node, self.stands_for))

    def _transpose(self, node: pb.NodeProto, weight: str) -> None:
        """PyTorch transposes a weight after its DQ. Folded, it keeps a scale for each channel."""
        rank, encoding, name = len(self.types[weight].shape), self.encodings[weight], node.output[0]
        order = attributes(node).get("perm", list(range(rank))[::-1])
        self.constants[name] = lambda: np.ascontiguousarray(self._value(weight).transpose(order))
        axis = None if encoding.axis is None else order.index(encoding.axis)
        self.stands_for[name] = self._declare(name, name, replace(encoding, axis=axis))

    def _quantize(self, node: pb.NodeProto) -> None:
        name, output = self.stands_for.get(node.input[0], node.input[0]), node.output[0]
        encoding = self._encoding(node, output)
        if self.encodings.setdefault(name, encoding) != encoding:
            # A second encoding of the same values needs a tensor of its own.
            if name in self.constants:
                self.constants[output] = self.constants[name]
            else:
                self.nodes.append(make_node("Identity", [name], [output], node.name))
            name = self._declare(output, output, encoding)
        self.stands_for[output] = name

    def _dequantize(self, node: pb.NodeProto) -> None:
        stored, output = node.input[0], node.output[0]
        if stored in self.source.constants:
            self.stands_for[output] = self._constant(node)
        elif stored in self.stands_for:
            self.stands_for[output] = self.stands_for[stored]
        else:
            self.stands_for[output] = self._declare(stored, stored, self._encoding(node, stored))

    def _constant(self, node: pb.NodeProto) -> str:
        stored = node.input[0]
        steps = self.source.value(stored)
        encoding = _INT32 if steps.dtype == np.int32 else self._encoding(node, stored)
        name = _QUANTIZERS_SUFFIX.sub("", stored)
        if encoding is not _INT32 and self.encodings.get(name) == encoding and name not in self.source.types:
            return name
        if not name or (name in self.types and name != stored) or name in self.encodings:
            name = node.output[0]
        if encoding is not _INT32:
            # On demand, since all the weights as floats may not fit in memory.
            grid = replace(encoding, signed=steps.dtype.kind == "i")
            self.constants[name] = lambda: grid.dequantize(self.source.value(stored))
        else:
            self.constants[name] = self._bias(node, steps)
        return self._declare(name, stored, encoding)

    def _bias(self, node: pb.NodeProto, steps: Array) -> Array:
        scale = self._setting(node, 1).astype(np.float64)
        axis = attributes(node).get("axis", 1) % max(steps.ndim, 1)
        values: Array = steps * scale.reshape([-1 if own == axis else 1 for own in range(steps.ndim)])
        return values

    def _declare(self, name: str, like: str, encoding: Encoding | None) -> str:
        self.types[name] = TensorType(pb.TensorProto.FLOAT, self.source.types[like].shape)
        if encoding:
            self.encodings[name] = encoding
        return name

    def _encoding(self, node: pb.NodeProto, stored: str) -> Encoding:
        kind = self.source.types[stored]
        has_zero_point = len(node.input) > 2 and node.input[2]
        try:
            return from_onnx_parameters(
                pb.TensorProto.DataType.Name(kind.code).lower(),
                self._setting(node, 1),
                self._setting(node, 2) if has_zero_point else 0,
                attributes(node).get("axis", 1) % max(len(kind.shape), 1),
                attributes(node).get("block_size") or None,
            )
        except ValueError as error:
            raise InputError(f"node {node.name}: {error}") from None

    def _setting(self, node: pb.NodeProto, position: int) -> Array:
        """A scale or zero point. LPBQ's block scales are themselves a dequantized constant."""
        name = self.stands_for.get(node.input[position], node.input[position])
        if name not in self.constants:
            raise InputError(
                f"node {node.name} computes its scale or zero point at run time, which the HTP cannot. "
                "Quantize the model statically, or give the float model."
            )
        return self._value(name)

    def _value(self, name: str) -> Array:
        return replace(self.source, constants=self.constants).value(name)

    def _output_names(self) -> dict[str, str]:
        """Graph outputs keep their names, which their Q or DQ node had."""
        names: dict[str, str] = {}
        fixed = {*self.source.inputs, *self.source.outputs, *self.constants}
        for output in self.source.outputs:
            inner = self.stands_for.get(output, output)
            if inner == output:
                continue
            if inner in fixed or inner in names:
                self.nodes.append(
                    make_node("Identity", [inner], [output], self.source.producers[output].name)
                )
                self._declare(output, output, self.encodings.get(inner))
            else:
                names[inner] = output
        return names
