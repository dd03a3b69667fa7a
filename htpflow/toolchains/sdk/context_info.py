"""What a context says of itself, through qnn-context-binary-utility."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from htpflow.toolchains.evidence import ContextInfo, GraphInfo, Tensor
from htpflow.toolchains.names import dtype_of_name
from htpflow.toolchains.sdk import commands
from htpflow.toolchains.sdk.host import Host


def read_context(host: Host, context: Path, scratch: Path) -> ContextInfo:
    outcome = host.run(commands.describe_context(), scratch, {commands.CONTEXT: context})
    written = outcome.output(commands.CONTEXT_INFO)
    try:
        info = json.loads(written.read_bytes())["info"]
        return {
            "soc_id": info["socModel"],
            "arch": info["contextMetadata"]["info"]["dspArch"],
            "build": info["buildId"],
            "size_bytes": context.stat().st_size,
            "graphs": [_graph(graph["info"]) for graph in info["graphs"]],
        }
    except (ValueError, LookupError, TypeError) as error:
        raise outcome.broken(
            f"described the context in a form that htpflow does not know ({error!r})"
        ) from error


def _graph(graph: Mapping[str, Any]) -> GraphInfo:
    options = graph["graphBlobInfo"]["info"]
    return {
        "name": graph["graphName"],
        "inputs": [_tensor(tensor["info"]) for tensor in graph["graphInputs"]],
        "outputs": [_tensor(tensor["info"]) for tensor in graph["graphOutputs"]],
        "vtcm_mb": options["vtcmSize"],
        "optimization": options["optimizationLevel"] or None,
        "hvx_threads": options["numHvxThreads"] or None,
        "dlbc": bool(options["htpDlbc"]),
    }


def _tensor(tensor: Mapping[str, Any]) -> Tensor:
    encoding = tensor["quantizeParams"].get("scaleOffset", {}) if "FIXED_POINT" in tensor["dataType"] else {}
    return {
        "name": tensor["name"],
        "dtype": dtype_of_name(tensor["dataType"]),
        "shape": tensor["dimensions"],
        "scale": encoding.get("scale"),
        "offset": encoding.get("offset"),
    }
