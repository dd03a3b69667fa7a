"""The table of graph passes, and the contract that they share.

A pass is one module and one row. The module has `run(graph, **options) -> int`, which edits the graph in
place and returns how many times it did. The phase says which graph that is:

- "import": the float model, in the model stage. These are in `model/passes/`.
- "htp": the QuantGraph with its encodings, in the convert stage. These are in `quantization/passes/`.

Every run reads this module, so it imports no pass.
"""

import pkgutil
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypedDict

from htpflow.errors import HtpflowError, SpecError, ToolError, did_you_mean

Phase = Literal["import", "htp"]
# The spec's `model.rewrites`: on, off, or on with options.
Switches = Mapping[str, bool | Mapping[str, Any]]
_PACKAGES = {"import": "htpflow.model.passes", "htp": "htpflow.quantization.passes"}


@dataclass(frozen=True)
class Pass:
    """One row of the table.

    Attributes:
        default: Whether it runs unasked. A toolchain also turns on the workarounds that it needs.
        options: The keyword arguments of `run` that a spec may set, with their defaults.
        module: What has `run`, as "module" or "module:Class", unless that is the module of the pass's name.
            A leading dot stands for the phase's package.
    """

    name: str
    phase: Phase
    default: bool = True
    options: Mapping[str, Any] = field(default_factory=dict)
    module: str = ""


class Selected(TypedDict):
    """A pass that is on, as an Action's parameter."""

    name: str
    module: str
    options: dict[str, Any]


# In the order in which they run: a pass may rewrite what an earlier one wrote.
PASSES = [
    Pass("float_cast", "import", module=".leftovers:FloatCast"),
    Pass("dropout", "import", module=".leftovers:Dropout"),
    Pass("old_group_norm", "import", module=".norm_forms:OldGroupNorm"),
    Pass("matmul_nbits", "import", module=".contrib_layers:MatMulNBits"),
    Pass("group_query_attention", "import"),
    Pass("multi_head_attention", "import", module=".contrib_attention:MultiHeadAttention"),
    Pass("packed_attention", "import", module=".contrib_attention:PackedAttention"),
    Pass("projected_attention", "import", module=".contrib_attention:ProjectedAttention"),
    Pass("rotary_embedding", "import", module=".contrib_attention:RotaryEmbedding"),
    Pass("skip_layer_norm", "import", module=".contrib_layers:SkipLayerNorm"),
    Pass("simplified_layer_norm", "import", module=".contrib_layers:SimplifiedLayerNorm"),
    Pass("gelu_variants", "import", module=".contrib_layers:GeluVariants"),
    Pass("gelu_fusion", "import", module=".activation_fusion:GeluFusion"),
    Pass("hard_swish_fusion", "import", module=".activation_fusion:HardSwishFusion"),
    Pass("layer_norm_fusion", "import", module=".norm_fusion:LayerNormFusion"),
    Pass("rms_norm_fusion", "import", module=".norm_fusion:RmsNormFusion"),
    Pass("l2_norm_fusion", "import", module=".norm_fusion:L2NormFusion"),
    Pass("norm_weights", "import", module=".norm_forms:NormWeights"),
    Pass("rms_norm_rank", "import", module=".norm_forms:RmsNormRank"),
    Pass("batch_norm", "import", module=".weight_folding:BatchNorm"),
    Pass("gemm_factors", "import", module=".weight_folding:GemmFactors"),
    Pass("pool_padding", "import"),
    Pass("index_output", "import"),
    Pass("mask_constants", "import"),
    Pass("high_rank", "import"),
]


def select(phase: Phase, switches: Switches, where: str, needed: Collection[str] = ()) -> list[Selected]:
    """The phase's passes that are on. `where` is the place of `model.rewrites` in the spec."""
    _validate(switches, where)
    selected = []
    for row in (each for each in PASSES if each.phase == phase):
        if (switch := switches.get(row.name, row.default or row.name in needed)) is not False:
            options = {**row.options, **({} if switch is True else switch)}
            module = row.module or f".{row.name}"
            module = _PACKAGES[phase] + module if module.startswith(".") else module
            selected.append(Selected(name=row.name, module=module, options=options))
    return selected


def run_passes(graph: object, passes: Iterable[Selected]) -> dict[str, int]:
    """Run each pass in turn. Returns the count of each that fired."""
    counts = {}
    for each in passes:
        name = each["name"]
        try:
            counts[name] = pkgutil.resolve_name(each["module"]).run(graph, **each["options"])
        except (HtpflowError, MemoryError, OSError):
            raise
        except Exception as error:
            raise ToolError(
                f"the pass {name} broke on this model ({type(error).__name__}: {error}). "
                f"To build without it, set `{name}: false` under model.rewrites."
            ) from error
    return {name: count for name, count in counts.items() if count}


def _validate(switches: Switches, where: str) -> None:
    rows = {each.name: each for each in PASSES}
    for name, switch in switches.items():
        if name not in rows:
            hint = did_you_mean(name, rows) or f" The passes are {', '.join(rows)}."
            raise SpecError.at(where, f"model.rewrites has no pass named {name!r}.{hint}")
        if isinstance(switch, Mapping) and (unknown := switch.keys() - rows[name].options.keys()):
            known = ", ".join(rows[name].options) or "none: write true or false"
            raise SpecError.at(where, f"the pass {name} has no option {min(unknown)!r}. It takes {known}.")
