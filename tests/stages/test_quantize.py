import time

import pytest

from htpflow.spec.pipeline import Graph
from htpflow.stages.quantize import Quantize
from tests.support.bench import Bench, bench_fixture, pipeline
from tests.support.qdq_graphs import Qdq, difference, one_conv

bench = bench_fixture()
QUANTIZE = Quantize(pipeline())
SHAPE = (1, 64, 8, 8)


def test_a_healthy_model_passes_every_check(bench):
    checks = bench.given(one_conv()).checks(QUANTIZE)
    assert {name: check.status for name, check in checks.items()} == {
        "runs-on-htp": "pass",
        "io-as-declared": "pass",
    }


def test_the_dlc_is_the_same_in_another_folder_a_second_later(bench, tmp_path):
    first = bench.given(one_conv()).make(QUANTIZE).files["model.dlc"]
    time.sleep(1)
    other = Bench(tmp_path)
    try:
        assert other.given(one_conv()).make(QUANTIZE).files["model.dlc"] == first
    finally:
        other.executor.close()


def test_other_targets_run_nothing(bench):
    bench.given(one_conv()).make(QUANTIZE)
    bench.given(one_conv()).make(Quantize(pipeline("SA8295", "SM8850")))
    assert bench.ran == []


def test_the_graph_is_named_after_the_spec(bench):
    graph = Graph("prefill-128")
    assert bench.given(one_conv()).make(QUANTIZE).evidence["graph"] == "model"
    named = Quantize(pipeline(graphs=(graph,)), graph=graph)
    assert bench.given(**{graph.name: one_conv()}).make(named).evidence["graph"] == "prefill_128"


@pytest.mark.parametrize(
    "names", [("a/é b:0", "0.x", "o/ut ü"), ("a.b", "a/b", "a:b"), ("输入", "第二", "输出")]
)
def test_odd_names_of_inputs_and_outputs_survive(bench, names):
    io = bench.given(difference(names)).make(QUANTIZE).evidence["io"]
    assert {tensor["name"] for tensor in (*io["inputs"], *io["outputs"])} == set(names)
    assert bench.faults(QUANTIZE) == {}


def test_an_output_whose_spelling_an_inner_tensor_took_keeps_its_name(bench):
    qdq = Qdq()
    inner = qdq.encoded(qdq.node("Sigmoid", "s", qdq.input("x", (4, 32))))
    qdq.output(qdq.node("Tanh", "t", inner), "s_out_q", (4, 32))
    assert bench.given(qdq).faults(QUANTIZE) == {}


@pytest.mark.parametrize("io", [("x", "y"), ("a.b", "a/b")])
def test_external_weights_are_read(bench, io):
    qdq = one_conv(io=io)
    qdq.external = True
    dlc = bench.given(qdq).path(QUANTIZE, "model.dlc").read_bytes()
    assert len(dlc) > qdq.values["conv.w"].size
    assert bench.faults(QUANTIZE) == {}


def test_an_op_that_htp_lacks_is_named_and_its_neighbours_are_not(bench):
    qdq = Qdq()
    x = qdq.encoded(qdq.conv("first", qdq.input("x", SHAPE), (64, 64)))
    x = qdq.encoded(qdq.node("Hardmax", "pick", x))
    qdq.output(qdq.conv("last", x, (64, 64)), "y", SHAPE)
    check = bench.given(qdq).checks(QUANTIZE)["runs-on-htp"]
    assert (check.status, check.subjects) == ("fail", ("pick",))
    assert "HTP has no Hardmax op" in check.message
    assert "model.dlc" not in bench.make(QUANTIZE).files


def test_a_refused_conv_is_told_by_its_own_name_and_operands(bench):
    """The provider's own exception blames its layout transformer and a node that it renamed."""
    qdq = Qdq("uint16")
    weight = qdq.encoded_constant("w", (8, 8, 1, 1))
    qdq.output(qdq.node("Conv", "/block/conv", qdq.input("x", (1, 8, 4, 4)), weight), "y", (1, 8, 4, 4))
    qdq.constant("w", qdq.values["w"].astype("int32"))
    del qdq.nodes[0].input[2]
    check = bench.given(qdq).checks(QUANTIZE)["runs-on-htp"]
    assert check.subjects == ("/block/conv",)
    assert "no Conv kernel for uint16 [1,4,4,8], int32 [1,1,8,8]" in check.message
    assert "nhwc" not in check.message
    assert "Validation FAILED" in bench.path(QUANTIZE, "quantize.log").read_text()


def test_a_missing_activation_encoding_blames_the_tensor_not_the_weights(bench):
    qdq = Qdq()
    middle = qdq.conv("first", qdq.input("x", SHAPE), (64, 64))
    qdq.output(qdq.conv("last", middle, (64, 64)), "y", SHAPE)
    qdq.facts["unencoded"] = {"first": [middle], "last": [middle]}
    check = bench.given(qdq).checks(QUANTIZE)["runs-on-htp"]
    assert set(check.subjects) == {"first", "last"}
    assert "no encoding for first.out" in check.message


def class_map():
    qdq = Qdq()
    scores = qdq.encoded(qdq.conv("conv", qdq.input("x", SHAPE), (64, 64)))
    return qdq.output(qdq.node("ArgMax", "best", scores, axis=1), "y", (1, 1, 8, 8), "int64")


def sigmoid_16():
    qdq = Qdq("uint16")
    return qdq.output(qdq.node("Sigmoid", "gate", qdq.input("x", (4, 32))), "y", (4, 32))


@pytest.mark.parametrize(
    ("model", "words"),
    [(class_map, "y is int32 [1, 1, 8, 8], not int64"), (sigmoid_16, "scale 1.525879e-05, offset 0, not")],
)
def test_an_output_that_the_provider_changes_fails(bench, model, words):
    (check,) = bench.given(model()).faults(QUANTIZE).values()
    assert (check.id, check.status, check.subjects) == ("io-as-declared", "fail", ("y",))
    assert words in check.message


@pytest.mark.parametrize("change", [{"shape": [1, 8, 8, 64]}, {"scale": 0.06}, {"offset": 0}])
def test_a_dlc_that_is_not_of_the_declared_model_fails(bench, change):
    qdq = one_conv()
    model = qdq.model()
    qdq.model = lambda: model
    qdq.facts["io"]["outputs"][0] |= change
    assert bench.given(qdq).faults(QUANTIZE)["io-as-declared"].subjects == ("y",)


def test_an_input_that_nothing_reads_is_a_warning(bench):
    qdq = one_conv()
    qdq.input("spare", (1,), "float32")
    check = bench.given(qdq).checks(QUANTIZE)["io-as-declared"]
    assert (check.status, check.subjects) == ("warn", ("spare",))
