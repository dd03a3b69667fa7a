"""The table of graph passes, and the contract that they share.

A pass is one module and one row. The module has `run(graph, **options) -> int`, which edits the graph in
place and returns how many times it did. The phase says which graph that is:

- "import": the float model, in the model stage. These are in `model/passes/`.
- "htp": the QuantGraph with its encodings, in the convert stage. These are in `quantization/passes/`.

Every run reads this module, so it imports no pass.
"""

import importlib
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
        module: Only for a pass that is not in its phase's package under its own name.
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
    Pass("float_cast", "import"),
    Pass("dropout", "import"),
    Pass("matmul_nbits", "import"),
    Pass("group_query_attention", "import"),
    Pass("multi_head_attention", "import"),
    Pass("packed_attention", "import"),
    Pass("projected_attention", "import"),
    Pass("rotary_embedding", "import"),
    Pass("skip_layer_norm", "import"),
    Pass("simplified_layer_norm", "import"),
    Pass("gelu_variants", "import"),
    Pass("gelu_fusion", "import"),
    Pass("hard_swish_fusion", "import"),
    Pass("layer_norm_fusion", "import"),
    Pass("rms_norm_fusion", "import"),
    Pass("l2_norm_fusion", "import"),
    Pass("norm_weights", "import"),
    Pass("rms_norm_rank", "import"),
    Pass("batch_norm", "import"),
    Pass("gemm_factors", "import"),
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
            module = row.module or f"{_PACKAGES[phase]}.{row.name}"
            selected.append(Selected(name=row.name, module=module, options=options))
    return selected


def run_passes(graph: object, passes: Iterable[Selected]) -> dict[str, int]:
    """Run each pass in turn. Returns the count of each that fired."""
    counts = {}
    for each in passes:
        name = each["name"]
        try:
            counts[name] = importlib.import_module(each["module"]).run(graph, **each["options"])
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
