"""A float graph, run a node at a time with any choice of its tensors rounded to their encodings.

One session for the whole graph would need building again for each choice, and would hold every
activation at once. Here an activation lives only until its last reader.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from htpflow.encodings.diagnosis.weights import RoundedWeights
from htpflow.encodings.encoding import Encoding
from htpflow.encodings.network import Network, rewired
from htpflow.encodings.ops import LINEAR
from htpflow.encodings.steps import plan_step
from htpflow.graph.proto import pb
from htpflow.graph.runtime import open_session
from htpflow.graph.tensors import CODES, Array

Encodings = Mapping[str, Encoding]
Arrays = Mapping[str, Array]

FP16_SPAN = (-65504.0, 65504.0)


def rounded(values: Array, encoding: Encoding) -> Array:
    """Float means fp16, which saturates on the HTP."""
    if encoding.is_float:
        return np.asarray(values.clip(*FP16_SPAN).astype(np.float16), np.float32)
    with np.errstate(invalid="ignore"):
        return np.asarray(encoding.rounded(values), np.float32)


class Simulator:
    """`leaders` gives the tensors that are rounded in effect by another with the same encoding."""

    def __init__(self, network: Network, leaders: Mapping[str, str], weights: RoundedWeights) -> None:
        self.network = network
        self._leaders = {
            name: leader
            for name, leader in leaders.items()
            if name in network.producers and network.producers[name].op_type != "Resize"
        }
        self._last_reader = {name: n for n, node in enumerate(network.nodes) for name in node.input}
        self._sessions: dict[tuple[object, ...], Any] = {}
        self._weights = weights

    def outputs(self, sample: Arrays, encodings: Encodings) -> dict[str, Array]:
        return {
            name: values for name, values in self.trace(sample, encodings) if name in self.network.outputs
        }

    def trace(self, sample: Arrays, encodings: Encodings) -> Iterator[tuple[str, Array]]:
        """Every input and computed tensor, in graph order."""
        live = {name: self._stored(name, values, encodings) for name, values in sample.items()}
        yield from live.items()
        for number, node in enumerate(self.network.nodes):
            results = self._run(node, self._operands(node, live, encodings))
            for name in node.input:
                if self._last_reader[name] == number:
                    live.pop(name, None)
            for name, values in zip(filter(None, node.output), results, strict=True):
                live[name] = self._stored(name, values, encodings)
                yield name, live[name]

    def constant(self, name: str) -> Array:
        values = self.network.value(name)
        return np.asarray(values, np.float32) if self.network.is_float(name) else values

    def _stored(self, name: str, values: Array, encodings: Encodings) -> Array:
        encoding = encodings.get(name)
        if encoding is None or (name in self._leaders and encodings.get(self._leaders[name]) == encoding):
            return values
        return rounded(values, encoding)

    def _operands(self, node: pb.NodeProto, live: Arrays, encodings: Encodings) -> dict[str, Array]:
        operands = {
            f"in{position}": live[name] if name in live else self._weight(name, encodings.get(name))
            for position, name in enumerate(node.input)
            if name
        }
        if node.op_type in LINEAR and node.input[1] in live and (stored := encodings.get(node.input[1])):
            read = plan_step(self.network, encodings, node).inputs[1]
            if read and read.bits < stored.bits:
                operands["in1"] = rounded(operands["in1"], read)
        return operands

    def _weight(self, name: str, encoding: Encoding | None) -> Array:
        if encoding is None:
            return self.constant(name)
        return self._weights.get(name, encoding, lambda: rounded(self.constant(name), encoding))

    def _run(self, node: pb.NodeProto, operands: Arrays) -> list[Array]:
        """Nodes that differ only in names and shapes share a session."""
        alike = rewired(node, _numbered("in", node.input), _numbered("out", node.output))
        alike.ClearField("name")
        key = (alike.SerializeToString(), *(values.dtype for values in operands.values()))
        if key not in self._sessions:
            source = self.network.model
            model = pb.ModelProto(ir_version=source.ir_version, opset_import=source.opset_import)
            model.graph.node.append(alike)
            for name, values in operands.items():
                model.graph.input.add(name=name).type.tensor_type.elem_type = CODES[values.dtype]
            self._sessions[key] = open_session(model, extra_outputs=filter(None, alike.output))
        results: list[Array] = self._sessions[key].run(None, operands)
        return results


def _numbered(stem: str, names: Any) -> list[str]:
    return [name and f"{stem}{position}" for position, name in enumerate(names)]
