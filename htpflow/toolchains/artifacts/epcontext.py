"""The one-node ONNX model through which ONNX Runtime loads a context or an FCB."""

import numpy as np

from htpflow.model.proto import pb
from htpflow.model.tensors import CODES
from htpflow.toolchains.evidence import Io, Tensor

_DOMAIN = "com.microsoft"


def wrapper(io: Io, graph: str, file: str, *, multi_soc: bool = False) -> bytes:
    """`io` and `graph` are as the context reports them. `file` is relative to the wrapper's folder."""
    node = pb.NodeProto(
        name=graph,
        op_type="EPContext",
        domain=_DOMAIN,
        input=[tensor["name"] for tensor in io["inputs"]],
        output=[tensor["name"] for tensor in io["outputs"]],
    )
    texts = {"ep_cache_context": file, "partition_name": graph, "source": "QNNExecutionProvider"}
    flags = {"embed_mode": 0, "main_context": 1} | ({"is_multi_soc_ep_context": 1} if multi_soc else {})
    for name, text in texts.items():
        node.attribute.add(name=name, type=pb.AttributeProto.STRING, s=text.encode())
    for name, flag in flags.items():
        node.attribute.add(name=name, type=pb.AttributeProto.INT, i=flag)
    model = pb.ModelProto(
        ir_version=10,
        producer_name="htpflow",
        opset_import=[pb.OperatorSetIdProto(version=21), pb.OperatorSetIdProto(domain=_DOMAIN, version=1)],
        graph=pb.GraphProto(
            name=graph, node=[node], input=map(_value, io["inputs"]), output=map(_value, io["outputs"])
        ),
    )
    return model.SerializeToString(deterministic=True)


def _value(tensor: Tensor) -> pb.ValueInfoProto:
    value = pb.ValueInfoProto(name=tensor["name"])
    value.type.tensor_type.elem_type = CODES[np.dtype(tensor["dtype"])]
    value.type.tensor_type.shape.SetInParent()
    for size in tensor["shape"]:
        value.type.tensor_type.shape.dim.add(dim_value=size)
    return value
