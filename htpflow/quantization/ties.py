"""Tied quantizers: tensors that share another's encoding, so that an exporter may leave them out."""

from collections.abc import Mapping

from htpflow.operators.op import Tie
from htpflow.quantization.encoding import Encoding, covering
from htpflow.quantization.graph import QuantGraph, op_of


def find_owners(graph: QuantGraph, kv: Mapping[str, str]) -> dict[str, str]:
    """For each tensor that shares an encoding, the tensor that owns it.

    Moved data shares its source's. A Relu's input shares its output's. A KV cache's past input shares that
    of its present output, which comes back as the next past.
    """
    shares: dict[str, str] = {}
    for node in graph.nodes:
        source, op = node.input[0] if node.input else "", op_of(node)
        if op.moves_data and graph.is_float(source):
            shares |= {name: source for name in node.output if name in graph.activations}
        elif op.tie is Tie.CLAMPS and source in graph.activations and graph.only_reader(source):
            shares.setdefault(source, node.output[0])
    for past, present in kv.items():
        if past in graph.activations and _owner(shares, present) != past:
            shares[past] = present
    return {name: _owner(shares, name) for name in list(shares)}


def _owner(shares: dict[str, str], name: str) -> str:
    """Shortens the chain that it walks, so that all the walks together are linear."""
    chain = []
    while name in shares:
        chain.append(name)
        name = shares[name]
    shares.update(dict.fromkeys(chain, name))
    return name


def clipped_inputs(graph: QuantGraph) -> dict[str, str]:
    """The output of the Clip for each graph input that is read through one, as an additive mask is."""
    readers = {name: graph.only_reader(name) for name in graph.inputs if graph.is_float(name)}
    return {name: node.output[0] for name, node in readers.items() if node and node.op_type == "Clip"}


def failing_steps(graph: QuantGraph, owners: Mapping[str, str]) -> dict[str, float]:
    """The owners whose encoding is written by a kernel that fails at fine steps, with that step."""
    found: dict[str, float] = {}
    for node in graph.nodes:
        op = op_of(node)
        joined = (found.get(owners.get(name, name)) for name in node.input if op.tie is Tie.JOINS)
        if step := op.failing_step or max(filter(None, joined), default=None):
            found[owners.get(node.output[0], node.output[0])] = step
    return found


def with_implied(
    graph: QuantGraph, given: Mapping[str, Encoding], kv: Mapping[str, str]
) -> dict[str, Encoding]:
    """`given`, and the encodings that follow from it without any data."""
    known = dict(given)
    _forward(graph, known)
    for node in reversed(graph.nodes):
        if not node.input or node.output[0] not in known:
            continue
        result, op = known[node.output[0]], op_of(node)
        open_inputs = [name for name in node.input if name in graph.activations and name not in known]
        if len(open_inputs) != 1 or not graph.only_reader(name := open_inputs[0]):
            continue
        if op.tie is Tie.CLAMPS or (op.moves_data and len(node.output) == 1):
            known[name] = result
        elif bias := _fused_bias(graph, name):
            # Exporters take MatMul and Add for one op. The product is the sum less the bias.
            low, high = graph.value_span(bias)
            span = None if result.is_float else (result.span[0] - high, result.span[1] - low)
            known[name] = covering(*span, result.bits) if span else result
    for past, present in kv.items():
        if shared := known.get(present) or known.get(past):
            known.setdefault(past, shared)
            known.setdefault(present, shared)
    _forward(graph, known)
    return known


def _forward(graph: QuantGraph, known: dict[str, Encoding]) -> None:
    for node in graph.nodes:
        source = known.get(node.input[0]) if op_of(node).moves_data else None
        if source and (source.is_float or (source.per_tensor and source.bits >= 8)):
            for name in filter(graph.is_float, node.output):
                known.setdefault(name, source)


def _fused_bias(graph: QuantGraph, name: str) -> str | None:
    producer, reader = graph.producers.get(name), graph.only_reader(name)
    if producer and reader and (producer.op_type, reader.op_type) == ("MatMul", "Add"):
        return next((other for other in reader.input if other in graph.constants), None)
    return None
