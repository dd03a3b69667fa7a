"""From the provider's names for nodes back to the user's, in its op trace and in its refusals."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from htpflow.toolchains.evidence import NO_NODE, Refusal
from htpflow.toolchains.names import dtype_of_name

_QDQ = ("QuantizeLinear", "DequantizeLinear")
# ONNX Runtime's passes name a new node after the old: "conv_token_1", "mm/MatMulAddFusion".
_SUFFIX = re.compile(r"(_token_\d+|/[^/]*)$")
_FAILED_GROUP = re.compile(r"Validation FAILED.*\n((?:\tOperator type: .*\n)+)\tREASON : (.*)")
_GROUP_NODE = re.compile(r"Operator type: (\S+) Node name: (.*) Node index")
_OP_CONFIG = re.compile(r"Qnn_OpConfig node name: (.*) package_name.*\n node_inputs:\n((?: name=.*\n)*)")
_OPERAND = re.compile(r"dataType=(\w+) rank=\d+ dimensions=\(([\d ]*)\)")


@dataclass(frozen=True)
class Provenance:
    """Maps the provider's node names to the user's.

    `nodes` gives each source node's op type, and `added` the source node that each inserted one serves.
    """

    nodes: Mapping[str, str]
    added: Mapping[str, str]

    def source(self, names: Iterable[str]) -> str:
        """The one source node that stands for a group: an op rather than the Q and DQ nodes around it."""
        known = [name for name in map(self._known, names) if name]
        ops = [name for name in known if name in self.nodes and self.nodes[name] not in _QDQ]
        return next((self.added.get(name, name) for name in (*ops, *known)), NO_NODE)

    def qnn_ops(self, trace: Mapping[str, Any]) -> dict[str, str]:
        """The source node of each QNN op in qnn_op_trace.json."""
        return {
            op["dst_name"]: self.source(
                [op["dst_name"], *(source["name"] for source in op["sources"] if source["type"] == "OP")]
            )
            for graph in trace["subgraph_traces"]
            for op in graph["op_mappings"]
        }

    def refusals(self, verbose_log: str) -> list[Refusal]:
        found: dict[str, Refusal] = {}
        fields = _FAILED_GROUP.split(verbose_log)
        for earlier, lines, reason in zip(fields[::3], fields[1::3], fields[2::3], strict=False):
            group = _GROUP_NODE.findall(lines)
            op_type, name = next((node for node in group if node[0] not in _QDQ), group[0])
            node = self.source([name, *(member for _, member in group)]) or name
            tried = [operands for op, operands in _OP_CONFIG.findall(earlier) if op.startswith(name)]
            found.setdefault(node, _refusal(node, op_type, reason, tried[-1] if tried else ""))
        # The Transposes that the provider adds for layout fail along with the node that they serve.
        return [refusal for node, refusal in found.items() if node in self.nodes] or list(found.values())

    def _known(self, name: str) -> str:
        while name not in self.nodes and name not in self.added:
            name, stripped = _SUFFIX.subn("", name)
            if not stripped:
                return NO_NODE
        return name


def _refusal(node: str, op_type: str, reason: str, operands: str) -> Refusal:
    if "are not supported by QNN EP" in reason:
        return {"node": node, "reason": f"HTP has no {op_type} op", "missing_op": op_type}
    if "standalone DQ" in reason:
        reason = "its weights are quantized per channel, but its activations are not all quantized"
    elif reason.startswith("Failed to add node"):
        shapes = (
            f"{dtype_of_name(dtype)} [{','.join(dims.split())}]" for dtype, dims in _OPERAND.findall(operands)
        )
        reason = f"HTP has no {op_type} kernel for {', '.join(shapes) or 'these types and shapes'}"
    return {"node": node, "reason": reason.strip().rstrip(".")}
