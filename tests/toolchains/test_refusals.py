from htpflow.spec.socs import find_soc
from htpflow.toolchains.refusals import compiler_refusal


def test_a_node_that_only_shares_an_input_is_not_blamed():
    log = """graph_prepare.cc:211::ERROR:could not create op: q::prelu.opt
 <E> "pool" generated: could not create op
 <E> "prelu" generated: could not create op
"""
    assert compiler_refusal(log, find_soc("SM8650"), 8, str)["node"] == "prelu"
