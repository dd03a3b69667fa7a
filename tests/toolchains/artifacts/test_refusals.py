from htpflow.spec.socs import find_soc
from htpflow.toolchains.artifacts.refusals import compiler_refusal
from htpflow.toolchains.embedded.provenance import Provenance


def test_a_node_that_only_shares_an_input_is_not_blamed():
    log = """graph_prepare.cc:211::ERROR:could not create op: q::prelu.opt
 <E> "pool" generated: could not create op
 <E> "prelu" generated: could not create op
"""
    assert compiler_refusal(log, find_soc("SM8650"), 8, str)["node"] == "prelu"


def test_the_providers_own_transpose_is_named_only_when_nothing_else_is():
    def refused(*names):
        log = "".join(
            f"Validation FAILED\n\tOperator type: Op Node name: {name} Node index: 0\n\tREASON : No.\n"
            for name in names
        )
        return [refusal["node"] for refusal in Provenance({"conv": "Conv"}, {}).refusals(log)]

    assert refused("conv", "Transpose_token_5") == ["conv"]
    assert refused("Transpose_token_5") == ["Transpose_token_5"]
