"""qnn-context-binary-utility."""

import json
import sys
from pathlib import Path

FLAGS = {"--context_binary": {"required": True}, "--json_file": {"required": True}}


def run(args):
    from htpflow.errors import HtpflowError
    from htpflow.toolchains.embedded.system import context_info

    try:
        context = context_info(Path(args.context_binary))
    except HtpflowError:
        sys.exit("     0.1ms [ ERROR ] Failed to get context binary info")
    info = {
        "buildId": context["build"],
        "socModel": context["soc_id"],
        "contextMetadata": {"info": {"dspArch": context["arch"]}},
        "graphs": [{"info": _graph(graph)} for graph in context["graphs"]],
    }
    Path(args.json_file).write_text(json.dumps({"info": info}))


def _graph(graph):
    options = {
        "vtcmSize": graph["vtcm_mb"],
        "optimizationLevel": graph["optimization"] or 0,
        "numHvxThreads": graph["hvx_threads"] or 0,
        "htpDlbc": int(graph["dlbc"]),
    }
    return {
        "graphName": graph["name"],
        "graphInputs": [{"info": _tensor(tensor)} for tensor in graph["inputs"]],
        "graphOutputs": [{"info": _tensor(tensor)} for tensor in graph["outputs"]],
        "graphBlobInfo": {"info": options},
    }


def _tensor(tensor):
    kind = tensor["dtype"].rstrip("0123456789")
    bits = tensor["dtype"].removeprefix(kind) or 8
    if tensor["scale"] is not None:
        kind = {"uint": "ufixed_point", "int": "sfixed_point"}[kind]
    return {
        "name": tensor["name"],
        "dataType": f"QNN_DATATYPE_{kind.upper()}_{bits}",
        "dimensions": tensor["shape"],
        "quantizeParams": {"scaleOffset": {"scale": tensor["scale"] or 0, "offset": tensor["offset"] or 0}},
    }
