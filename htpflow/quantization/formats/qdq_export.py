"""The writer of the QDQ model, which is both the compiler's input and the oracle.

A quantized tensor keeps its source name, so inputs and outputs are native integers. Every node reads through
DQ nodes of its own. The bytes depend only on the graph and the encodings, not on the format they came in.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from htpflow.model.proto import pb
from htpflow.model.sqnr import sqnr_db
from htpflow.model.stream import stream_model
from htpflow.model.tensors import CODES, MIN_EXTERNAL_BYTES, Array, without_data
from htpflow.quantization.encoding import Encoding
from htpflow.quantization.graph import Network, rewired
from htpflow.quantization.lpbq import moved_to_grid
from htpflow.quantization.op_rules import Step, bias_steps, plan_step
from htpflow.quantization.ops import make_node

_IR_VERSION = 10


class QdqWriter:
    """Writes the model, and notes what it did.

    Attributes:
        added: The source node that each added node serves.
        conversions: Each change of encoding at a node's edge, as [tensor, node, bits before, bits after].
        narrowed: The operand that each node reads with fewer bits than it has.
        four_bit: The size of each node's 4-bit weight.
        moved: For each weight whose block scales were moved onto the LPBQ grid, the SQNR of that in dB.
    """

    def __init__(
        self, network: Network, encodings: Mapping[str, Encoding], added: Mapping[str, str], to_grid: bool
    ) -> None:
        self.network, self.encodings, self.added = network, encodings, dict(added)
        self.conversions: list[list[str | int | None]] = []
        self.narrowed: dict[str, str] = {}
        self.four_bit: dict[str, int] = {}
        self.moved: dict[str, float] = {}
        self.steps: list[Step] = []
        self._model = pb.ModelProto(ir_version=max(_IR_VERSION, network.model.ir_version))
        self._graph = self._model.graph
        self._weights: dict[str, Array] = {}
        self._on_grid = {
            name: moved_to_grid(encoding)
            for name, encoding in encodings.items()
            if encoding.block_size and to_grid
        }
        self._names = {
            *network.inputs,
            *network.uses,
            *network.producers,
            *(node.name for node in network.nodes),
        }
        self._stored: dict[tuple[str, Encoding | None], list[str]] = {}
        self._converted: dict[tuple[str, Encoding], str] = {}
        self._repeats: Counter[str] = Counter()
        self._serving = ""

    def write(self, path: Path) -> None:
        network, compiled = self.network, {**self.encodings, **self._on_grid}
        self._graph.name = "model"
        domains = {"", *(node.domain for node in network.nodes)}
        versions = {opset.domain: opset.version for opset in network.model.opset_import}
        for domain in sorted(domains & versions.keys()):
            self._model.opset_import.add(domain=domain, version=versions[domain])
        for node in network.nodes:
            self.steps.append(plan_step(network, compiled, node))
            self._node(self.steps[-1])
        for values, names in ((self._graph.input, network.inputs), (self._graph.output, network.outputs)):
            for name in names:
                kind = values.add(name=name).type.tensor_type
                kind.elem_type = self.stored_type(name)
                kind.shape.dim.extend(
                    pb.TensorShapeProto.Dimension(dim_value=n) for n in network.types[name].shape
                )
                kind.shape.SetInParent()
        for name in network.outputs:
            if name in network.constants:
                self._plain(name, None)
        stream_model(self._model, self._weights, path)

    def quantized(self, name: str) -> Encoding | None:
        """The encoding of an activation that is stored as integers."""
        encoding = self.encodings.get(name)
        return encoding if encoding and not encoding.is_float and name not in self.network.constants else None

    def stored_type(self, name: str) -> int:
        encoding = self.quantized(name)
        return CODES[np.dtype(encoding.dtype)] if encoding else self.network.types[name].code

    def _node(self, step: Step) -> None:
        node = step.node
        self._serving = self.added.get(node.name, node.name)
        if node.op_type == "Identity" and self._only_converts(node.input[0], node.output[0]):
            return
        inputs = [self._input(step, position) if name else "" for position, name in enumerate(node.input)]
        outputs = [
            self._fresh(f"{name}/float") if encoding else name
            for name, encoding in zip(node.output, step.outputs, strict=True)
        ]
        self._graph.node.append(rewired(node, inputs, outputs))
        for name, written, encoding in zip(node.output, outputs, step.outputs, strict=True):
            if encoding and step.bits is None:
                self.conversions.append([name, self._serving, None, encoding.bits])
            if encoding and encoding == self.encodings[name]:
                self._quantize(name, written, encoding, name)
            elif encoding:
                wide = self._quantize(name, written, encoding)
                self._convert(name, wide, encoding, self.encodings[name], name)

    def _only_converts(self, source: str, result: str) -> bool:
        """Write an Identity between two forms of a tensor as the conversion that it is."""
        before, after = self.quantized(source), self.quantized(result)
        if before == after or source in self.network.constants:
            return False
        if before and after:
            self._convert(result, source, before, after, result)
        elif after:
            self._quantize(result, source, after, result)
        elif before:
            self._dequantize(source, source, before, result)
        return True

    def _input(self, step: Step, position: int) -> str:
        name, wanted = step.node.input[position], step.inputs[position]
        if name in self.network.constants:
            if position == 2 and step.bias_scale is not None:
                return self._bias(step, step.bias_scale)
            if wanted:
                return self._constant(name, wanted)
            return self._plain(name, self.encodings.get(name) if step.bits is None else None)
        stored = self.quantized(name)
        if not stored:
            return name
        if not wanted:
            self.conversions.append([name, self._serving, stored.bits, None])
        if not wanted or wanted == stored:
            return self._dequantize(name, name, stored)
        if (name, wanted) not in self._converted:
            self._converted[name, wanted] = self._convert(name, name, stored, wanted)
        if wanted.bits < stored.bits:
            self.narrowed[self._serving] = name
        return self._dequantize(name, self._converted[name, wanted], wanted)

    def _convert(self, name: str, source: str, before: Encoding, after: Encoding, result: str = "") -> str:
        if replace(after, signed=False) != before:  # A change of sign alone changes no value.
            self.conversions.append([name, self._serving, before.bits, after.bits])
        values = self._dequantize(name, source, before)
        if result in self.network.outputs and len(shape := self.network.types[result].shape) > 2:
            # The provider pushes its layout Transposes through a conversion, and past an output's last Q it
            # has no kernel for one. A Reshape to another rank and back stops them.
            for each in ((shape[0] * shape[1], *shape[2:]), shape):
                values = self._dequantize(name, self._quantize(name, values, after), after)
                sizes = self._initializer(f"{name}/shape", np.array(each, np.int64))
                values = self._add("Reshape", f"{name}/reshape", [values, sizes])
        return self._quantize(name, values, after, result)

    def _quantize(self, name: str, source: str, encoding: Encoding, result: str = "") -> str:
        return self._add("QuantizeLinear", f"{name}/q", [source, *self._parameters(name, encoding)], result)

    def _dequantize(self, name: str, source: str, encoding: Encoding, result: str = "") -> str:
        return self._add(
            "DequantizeLinear", f"{name}/dq", [source, *self._parameters(name, encoding)], result
        )

    def _parameters(self, name: str, encoding: Encoding) -> list[str]:
        if (name, encoding) not in self._stored:
            self._stored[name, encoding] = self._scale_and_zero(name, encoding.scale, encoding.zero_point)
        return self._stored[name, encoding]

    def _constant(self, name: str, encoding: Encoding) -> str:
        four_bit, shape = encoding.bits == 4, self.network.types[name].shape
        if (name, encoding) not in self._stored:
            scale, zero_point = encoding.scale, encoding.zero_point
            if encoding.block_size:
                scale, zero_point = (
                    array.T if encoding.axis else array.reshape(array.shape + shape[2:])
                    for array in (scale, zero_point)
                )
            # A zero point of 0 could be left out, but then the provider would not pack 4-bit weights.
            self._stored[name, encoding] = [
                self._initializer(f"{name}_quantized", self._steps(name, encoding), four_bit),
                *self._scale_and_zero(name, scale, zero_point, four_bit),
            ]
        if four_bit:
            self.four_bit[self._serving] = int(np.prod(shape))
        axis = 1 - (encoding.axis or 0) if encoding.block_size else encoding.axis
        operands = self._stored[name, encoding]
        return self._add(
            "DequantizeLinear", f"{name}/dq", operands, axis=axis, block_size=encoding.block_size
        )

    def _steps(self, name: str, encoding: Encoding) -> Array:
        """The integers are those of the tensor's own encoding, also where its scales have to change."""
        values, own = self.network.value(name), replace(self.encodings[name], signed=encoding.signed)
        if encoding == own:
            return encoding.quantize(values)
        if not encoding.block_size:
            return encoding.quantize(own.rounded(values))
        steps = own.quantize(values)
        if not np.allclose(own.scale, encoding.scale, 1e-6, 0):
            self.moved[name] = round(sqnr_db(own.dequantize(steps), encoding.dequantize(steps)), 1)
        return steps

    def _bias(self, step: Step, scale: Array) -> str:
        name, limits = step.node.input[2], np.iinfo(np.int32)
        steps = bias_steps(self.network, step).clip(limits.min, limits.max).astype(np.int32)
        operands = [
            self._initializer(f"{name}_quantized", steps),
            *self._scale_and_zero(name, scale, np.zeros(np.shape(scale), np.int32)),
        ]
        return self._add(
            "DequantizeLinear", f"{name}/dq", operands, axis=steps.ndim - 1 if scale.ndim else None
        )

    def _plain(self, name: str, encoding: Encoding | None) -> str:
        """A constant that is not stored as integers. One with an encoding is still rounded."""
        if (name, None) not in self._stored:
            values = self.network.value(name)
            if encoding and not encoding.is_float:
                values = encoding.rounded(values)
            if self.network.types[name].code == pb.TensorProto.FLOAT:
                values = values.astype(np.float32, copy=False)
            self._store(name, values)
            self._stored[name, None] = [name]
        return name

    def _scale_and_zero(
        self, name: str, scale: Array, zero_point: Array, four_bit: bool = False
    ) -> list[str]:
        return [
            self._initializer(f"{name}/scale", np.asarray(scale)),
            self._initializer(f"{name}/zero_point", zero_point, four_bit),
        ]

    def _initializer(self, name: str, values: Array, four_bit: bool = False) -> str:
        name = self._fresh(name)
        self._store(name, values, four_bit)
        return name

    def _store(self, name: str, values: Array, four_bit: bool = False) -> None:
        tensor, data = without_data(name, values, four_bit=four_bit)
        if data.nbytes < MIN_EXTERNAL_BYTES:
            tensor.raw_data = data.tobytes()
        else:
            self._weights[name] = data
        self._graph.initializer.append(tensor)

    def _add(self, op: str, name: str, inputs: list[str], result: str = "", **attributes: int | None) -> str:
        name = self._fresh(name)
        self._graph.node.append(make_node(op, name, inputs, result or name, **attributes))
        self.added[name] = self._serving
        return result or name

    def _fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._names:
            self._repeats[wanted] += 1
            name = f"{wanted}.{self._repeats[wanted]}"
        self._names.add(name)
        return name
