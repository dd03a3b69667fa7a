"""The one-node ONNX models through which ONNX Runtime loads a context or an FCB."""

from collections.abc import Sequence

import numpy as np

from htpflow.engine.task import Job
from htpflow.model.proto import pb
from htpflow.model.tensors import CODES
from htpflow.package.graphs import Choice, ShippedGraph
from htpflow.toolchains import toolchain_for
from htpflow.toolchains.evidence import Io, Tensor
from htpflow.toolchains.names import names_of

_DOMAIN = "com.microsoft"
# From an FCB, the emulator takes this SoC's context or none.
_EMULATED_SOC = "SM8350"


def wrapper(io: Io, graph: str, file: str, *, multi_soc: bool = False) -> bytes:
    """`io` and `graph` are as the context reports them. `file` is relative to the wrapper's folder."""
    node = pb.NodeProto(
        name=graph,
        op_type="EPContext",
        domain=_DOMAIN,
        input=names_of(io["inputs"]),
        output=names_of(io["outputs"]),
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


def try_wrappers(job: Job, choice: Choice, graphs: Sequence[ShippedGraph], wrappers: dict[str, bytes]) -> str:
    """Load each on the emulator, if x86 can, and say what was tried. Raises ToolError if one fails."""
    toolchain = toolchain_for(choice.pipeline)

    def load(graph: ShippedGraph) -> str | None:
        files = {graph.wrapper: job.put(wrappers[graph.wrapper]), graph.artifact.name: graph.artifact.file}
        return toolchain.load_wrapper(job, graph.wrapper, files)

    if obstacle := _obstacle(choice) or next(filter(None, map(load, graphs)), None):
        return f"The wrappers were not loaded, because {obstacle}. Load them on a device before you ship."
    which = f", with the FCB's {_EMULATED_SOC} context" if choice.fcb else ""
    return f"ONNX Runtime loaded each wrapper on the x86 emulator{which}."


def _obstacle(choice: Choice) -> str | None:
    pipeline = choice.pipeline
    if len(pipeline.graphs) > 1 or (choice.fcb and pipeline.bundle and pipeline.bundle.weight_sharing):
        return "x86 cannot load shared weights"
    if choice.fcb and all(target.soc.name != _EMULATED_SOC for target in choice.targets):
        return f"x86 can load only the {_EMULATED_SOC} context of an FCB"
    return None
