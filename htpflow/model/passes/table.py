"""What HTP lacks, and the rule that makes up for each. `model.rewrites` switches rules by name."""

from collections.abc import Mapping
from dataclasses import dataclass

from htpflow.errors import SpecError, did_you_mean


@dataclass(frozen=True)
class Rewrite:
    """The rule is in the module of the same name.

    Attributes:
        ops: It cannot fire in a model that has none of these. Empty for a rule that any operator may need.
    """

    name: str
    ops: tuple[str, ...]


# In the order in which they run: a rule may take up what an earlier one wrote.
REWRITES = (
    Rewrite("float_cast", ("Cast",)),
    Rewrite("dropout", ("Dropout",)),
    Rewrite("matmul_nbits", ("MatMulNBits",)),
    Rewrite("group_query_attention", ("GroupQueryAttention",)),
    Rewrite("multi_head_attention", ("MultiHeadAttention",)),
    Rewrite("packed_attention", ("PackedMultiHeadAttention",)),
    Rewrite("projected_attention", ("Attention",)),
    Rewrite("rotary_embedding", ("RotaryEmbedding",)),
    Rewrite("skip_layer_norm", ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")),
    Rewrite("simplified_layer_norm", ("SimplifiedLayerNormalization",)),
    Rewrite("gelu_variants", ("Gelu", "BiasGelu", "FastGelu", "QuickGelu")),
    Rewrite("gelu_fusion", ("Erf", "Tanh")),
    Rewrite("hard_swish_fusion", ("HardSigmoid",)),
    Rewrite("layer_norm_fusion", ("Sqrt",)),
    Rewrite("rms_norm_fusion", ("Sqrt",)),
    Rewrite("l2_norm_fusion", ("ReduceL2",)),
    Rewrite("norm_weights", ("LayerNormalization", "RMSNormalization")),
    Rewrite("rms_norm_rank", ("RMSNormalization",)),
    Rewrite("batch_norm", ("BatchNormalization",)),
    Rewrite("gemm_factors", ("Gemm",)),
    Rewrite("pool_padding", ("AveragePool",)),
    Rewrite("index_output", ("ArgMax", "ArgMin")),
    Rewrite("mask_constants", ("Softmax",)),
    Rewrite("high_rank", ()),
)


def enabled(switches: Mapping[str, bool], where: str) -> list[str]:
    """The names of the rules that are on. `where` is the place of `model.rewrites` in the spec."""
    names = [each.name for each in REWRITES]
    for name in switches:
        if name not in names:
            hint = did_you_mean(name, names) or f" The rules are {', '.join(names)}."
            raise SpecError(f"{where}: model.rewrites has no rule named {name!r}.{hint}")
    return [each.name for each in REWRITES if switches.get(each.name, True)]
