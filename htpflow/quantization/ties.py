"""Tensors that take another's encoding, so that an exporter may leave them out."""

from collections.abc import Mapping

from htpflow.quantization.encoding import Encoding, covering
from htpflow.quantization.graph import Network
from htpflow.quantization.ops import CLAMPS, MOVERS


def find_leaders(network: Network, kv: Mapping[str, str]) -> dict[str, str]:
    """For each tensor that follows another, the one at the head of that chain.

    Moved data follows its source. A Relu's input follows its output, since what that clips is lost
    anyway. A KV cache's past follows its present, which comes back as the next past.
    """
    follows: dict[str, str] = {}
    for node in network.nodes:
        source = node.input[0] if node.input else ""
        if node.op_type in MOVERS and network.is_float(source):
            follows |= {name: source for name in node.output if name in network.activations}
        elif node.op_type in CLAMPS and source in network.activations and network.only_reader(source):
            follows.setdefault(source, node.output[0])
    for past, present in kv.items():
        if past in network.activations and _head(follows, present) != past:
            follows[past] = present
    return {name: _head(follows, name) for name in list(follows)}


def _head(follows: dict[str, str], name: str) -> str:
    """Shortens the chain that it walks, so that all the walks together are linear."""
    chain = []
    while name in follows:
        chain.append(name)
        name = follows[name]
    follows.update(dict.fromkeys(chain, name))
    return name


def with_implied(
    network: Network, given: Mapping[str, Encoding], kv: Mapping[str, str]
) -> dict[str, Encoding]:
    """`given`, and the encodings that follow from it without any data."""
    known = dict(given)
    _forward(network, known)
    for node in reversed(network.nodes):
        if not node.input or node.output[0] not in known:
            continue
        result = known[node.output[0]]
        open_inputs = [name for name in node.input if name in network.activations and name not in known]
        if len(open_inputs) != 1 or not network.only_reader(name := open_inputs[0]):
            continue
        if node.op_type in CLAMPS or (node.op_type in MOVERS and len(node.output) == 1):
            known[name] = result
        elif bias := _fused_bias(network, name):
            # Exporters take MatMul and Add for one op. The product is the sum less the bias.
            low, high = network.value_span(bias)
            known[name] = (
                result
                if result.is_float
                else covering(result.span[0] - high, result.span[1] - low, result.bits)
            )
    for past, present in kv.items():
        if shared := known.get(present) or known.get(past):
            known.setdefault(past, shared)
            known.setdefault(present, shared)
    _forward(network, known)
    return known


def _forward(network: Network, known: dict[str, Encoding]) -> None:
    for node in network.nodes:
        source = known.get(node.input[0]) if node.op_type in MOVERS else None
        if source and (source.is_float or (source.per_tensor and source.bits >= 8)):
            for name in filter(network.is_float, node.output):
                known.setdefault(name, source)


def _fused_bias(network: Network, name: str) -> str | None:
    producer, reader = network.producers.get(name), network.only_reader(name)
    if producer and reader and (producer.op_type, reader.op_type) == ("MatMul", "Add"):
        return next((other for other in reader.input if other in network.constants), None)
    return None
