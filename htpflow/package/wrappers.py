"""The one-node ONNX models through which ONNX Runtime loads a context or an FCB."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, ValueInfoProto, helper

from htpflow.engine.action import Files
from htpflow.engine.task import Job
from htpflow.package.graphs import Choice
from htpflow.toolchains.evidence import Io
from htpflow.toolchains.names import names_of
from htpflow.toolchains.toolchain import toolchain_for

DOMAIN = "com.microsoft"
# From an FCB, the emulator takes this SoC's context or none.
_EMULATED_SOC = "SM8350"


def context_node(
    io: Io, graph: str, file: str, *, multi_soc: bool, names: Mapping[str, str] | None = None
) -> NodeProto:
    """An EPContext node.

    `names` has the node's own name for each input and output, if those are not the context's.
    """
    attributes: dict[str, Any] = {"ep_cache_context": file, "partition_name": graph}
    attributes |= {"source": "QNNExecutionProvider", "embed_mode": 0, "main_context": 1}
    attributes |= {"is_multi_soc_ep_context": 1} if multi_soc else {}
    inputs, outputs = names_of(io["inputs"]), names_of(io["outputs"])
    if names:
        attributes["io_name_overrides"] = "".join(f"{own}={name};" for name, own in names.items())
        inputs, outputs = ([names[name] for name in side] for side in (inputs, outputs))
    return helper.make_node("EPContext", inputs, outputs, graph, domain=DOMAIN, **attributes)


def wrapper(io: Io, graph: str, file: str, *, multi_soc: bool = False) -> bytes:
    """A model that holds one EPContext node.

    `io` and `graph` are as the context reports them. `file` is relative to the wrapper's folder.
    """
    node = context_node(io, graph, file, multi_soc=multi_soc)
    inputs, outputs = (
        [value(each["name"], each["dtype"], each["shape"]) for each in side]
        for side in (io["inputs"], io["outputs"])
    )
    return serialized(helper.make_graph([node], graph, inputs, outputs), {DOMAIN: 1})


def value(name: str, dtype: str, shape: Sequence[int | str] | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def serialized(graph: GraphProto, domains: Mapping[str, int] | None = None) -> bytes:
    opsets = [helper.make_opsetid(*opset) for opset in {"": 21, **(domains or {})}.items()]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name="htpflow")
    return model.SerializeToString(deterministic=True)


def try_wrappers(job: Job, choice: Choice, wrappers: Mapping[str, Files]) -> str:
    """Load each on the emulator, if x86 can, and say what was tried. Raises ToolError if one fails.

    `wrappers` has the files that each needs, itself among them.
    """
    loads = (
        toolchain_for(choice.pipeline).load_wrapper(job, name, files) for name, files in wrappers.items()
    )
    if obstacle := _obstacle(choice) or next(filter(None, loads), None):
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
