"""The PyTorch module that each node came from, as the export records it."""

import re
from collections.abc import Mapping

import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from htpflow.model.graph import own_values

# A list of the enclosing modules' full names, and then the call: "['', 'blocks', 'blocks.0', 'add_2']".
_SCOPES = "pkg.torch.onnx.name_scopes"


def take_modules(model: ir.Model) -> dict[str, str]:
    """Each node's module, or "". Clears all metadata, which holds paths of the machine that exported it."""
    modules = {str(node.name): _module(node) for node in model.graph.all_nodes()}
    ClearMetadataAndDocStringPass()(model)
    model.doc_string = None
    model.metadata_props.clear()
    for value in (value for graph in model.graphs() for value in own_values(graph)):
        value.doc_string = None
        value.metadata_props.clear()
    return modules


def modules_after_passes(graph: ir.Graph, exported: Mapping[str, str]) -> dict[str, str]:
    """Each node's module, once the passes have run.

    A pass names each new node "<the node it replaces>/<label>", which leads back to the export's node.
    """
    modules = {}
    for node in graph.all_nodes():
        origin = name = str(node.name)
        while origin and origin not in exported:
            origin = origin.rpartition("/")[0]
        if module := exported.get(origin):
            modules[name] = module
    return modules


def _module(node: ir.Node) -> str:
    if scopes := re.findall(r"'([^']*)'", node.metadata_props.get(_SCOPES, "")):
        return str(scopes[-2]) if len(scopes) > 1 else ""
    if not (node.name or "").startswith("/"):
        return ""
    # The legacy exporter writes "/layer1/layer1.0/conv1/Conv": a numbered child repeats its parent's name.
    scopes = str(node.name).split("/")[1:-1]
    pairs = zip(scopes, [*scopes[1:], ""], strict=False)
    return ".".join(scope for scope, inner in pairs if not inner.startswith(f"{scope}."))
