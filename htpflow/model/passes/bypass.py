"""The base of the passes that take a node out of the computation.

Such a node becomes an Identity with the same node and tensor names, so overrides, encodings files, pinned
ranges and cuts that name it still apply. The `identity` pass removes it once the encodings are bound.
"""

from typing import Any

import onnx_ir as ir

from htpflow.model.graph import reads
from htpflow.model.passes.builder import Workspace
from htpflow.model.passes.rule import Rule


class Bypass(Rule):
    @classmethod
    def run(cls, workspace: Workspace, **options: Any) -> int:
        """Run the pass, and record the removed tensors and nodes, which a spec may still name."""
        before = _names_in_use(workspace.model.graph)
        if count := super().run(workspace, **options):
            workspace.outcome.dropped |= before - _names_in_use(workspace.model.graph)
        return count


def _names_in_use(graph: ir.Graph) -> set[str]:
    values: set[ir.Value] = set(graph.outputs)
    nodes = []
    for node in reversed(graph):
        if values.intersection(node.outputs):
            nodes.append(node)
            values.update(reads(node))
    return {str(node.name) for node in nodes} | {str(value.name) for value in values}
