"""The convert stage's Action: the model and its encodings become model_encoded.onnx and io.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from htpflow.model.tensors import DTYPES
from htpflow.quantization.binding import fitted
from htpflow.quantization.encoding import Encoding
from htpflow.quantization.formats.aimet import read_encodings
from htpflow.quantization.formats.qdq_export import QdqWriter
from htpflow.quantization.formats.qdq_import import load
from htpflow.quantization.graph import Network
from htpflow.quantization.op_rules import width
from htpflow.quantization.passes.batch_norm_as_conv import with_batch_norms_as_convs
from htpflow.quantization.passes.gemm_as_conv import with_block_gemms_as_convs
from htpflow.quantization.passes.graph_io import (
    widened_between_products,
    with_channels_last,
    with_float_edges,
    with_folded_clamps,
    without_idle_clamps,
)
from htpflow.quantization.passes.last_axis import with_last_axes_mended
from htpflow.text import write_json

OVERRIDES = "quantization_overrides.json"


def convert(layout: str, dtype: str, embedded: bool) -> dict[str, Any]:
    """With `embedded`, some nodes take the only form that its provider and compiler get right."""
    source, original = load(Path("model.onnx"))
    encodings = fitted(source, read_encodings(Path(OVERRIDES), OVERRIDES).encodings, OVERRIDES)
    facts = _node_facts(source, encodings)

    added: dict[str, str] = {}
    turned: set[str] = set()
    network = without_idle_clamps(with_folded_clamps(source, original, encodings, added), encodings)
    if embedded:
        encodings |= widened_between_products(network, encodings)
        network = with_block_gemms_as_convs(network, encodings, added)
        network = with_batch_norms_as_convs(network, encodings, added)
        network = with_last_axes_mended(network, encodings, added)
    if layout == "channel_last":
        network, turned = with_channels_last(network, encodings, added)
    if dtype == "float":
        network = with_float_edges(network, encodings, added)
    writer = QdqWriter(network, encodings, added, to_grid=embedded)
    writer.write(Path("model_encoded.onnx"))

    io = {
        "inputs": [_io_entry(writer, name, name in turned) for name in network.inputs],
        "outputs": [_io_entry(writer, name, name in turned) for name in network.outputs],
    }
    write_json(Path("io.json"), {"schema": 1, **io})
    return {
        **facts,
        "io": io,
        "added_nodes": writer.added,
        "conversions": writer.conversions,
        "narrowed": writer.narrowed,
        "four_bit": writer.four_bit,
        "moved_to_grid": writer.moved,
        "blockwise": any(read and read.block_size for step in writer.steps for read in step.inputs),
    }


def _node_facts(network: Network, encodings: Mapping[str, Encoding]) -> dict[str, Any]:
    encodable = {*network.activations, *network.parameters}
    asked, plain, unencoded = [], [], {}
    for node in network.nodes:
        tensors = [name for name in (*node.input, *node.output) if name in encodable]
        if width(node, encodings) is None:
            asked.append(node.name)
        elif not tensors or node.op_type == "Cast":
            plain.append(node.name)
        elif gaps := [name for name in tensors if name not in encodings]:
            unencoded[node.name] = gaps
    return {
        "nodes": {node.name: node.op_type for node in network.nodes},
        "float_nodes": asked + plain,
        "unencoded": unencoded,
        "float_model": bool(encodings) and all(encoding.is_float for encoding in encodings.values()),
        "applied": len(encodings),
    }


def _io_entry(writer: QdqWriter, name: str, turned: bool) -> dict[str, Any]:
    encoding = writer.quantized(name)
    return {
        "name": name,
        "dtype": DTYPES[writer.stored_type(name)].name,
        "shape": list(writer.network.types[name].shape),
        "layout": "channel_last" if turned else "onnx",
        "scale": float(encoding.scale) if encoding else None,
        "offset": int(encoding.offset) if encoding else None,
    }
