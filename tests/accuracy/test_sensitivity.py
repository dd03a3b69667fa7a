import math
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest

from htpflow.accuracy.local_error import screen
from htpflow.accuracy.mixed_precision import search, smallest
from htpflow.accuracy.ranking import measure, rank, worst_first
from htpflow.accuracy.sensitivity import Study
from htpflow.model.proto import read_model
from htpflow.model.runtime import open_session
from htpflow.model.sqnr import sqnr_db
from htpflow.passes import select
from htpflow.quantization.convert import convert
from htpflow.quantization.encoding import covering, covering_weight
from htpflow.quantization.formats.stored import write_encodings
from htpflow.quantization.graph import read_graph
from htpflow.stages.checks.tensor_error import findings
from tests.support.accuracy import CULPRIT, SHAPE, normal, outlier_model
from tests.support.onnx_text import model_of


@pytest.fixture(autouse=True)
def _private_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lay_out(model, samples, bits=8, **changed):
    """An Action's folder, with min-max encodings from the first sample. Gives the model's inputs."""
    for number, node in enumerate(model.graph.node):
        node.name = f"node{number}"
    onnx.save(onnx.shape_inference.infer_shapes(model), "model.onnx")
    graph = read_graph(Path("model.onnx"))
    names = [name for name in graph.activations if name != "x"]
    session = open_session(graph.header, extra_outputs=names)
    values = {"x": samples[0], **dict(zip(names, session.run(names, {"x": samples[0]}), strict=True))}
    encodings = {name: covering(each.min(), each.max(), bits) for name, each in values.items()}
    encodings |= {node.input[0]: encodings[node.output[0]] for node in graph.nodes if node.op_type == "Relu"}
    encodings |= {
        name: covering_weight(graph.value(name), 8, 0 if graph.is_weight(name) else None)
        for name in graph.parameters
    }
    write_encodings(Path(), encodings | changed, graph.constants)
    for number, sample in enumerate(samples):
        Path(f"samples/{number}").mkdir(parents=True)
        sample.tofile(f"samples/{number}/0.raw")
    return [{"name": "x", "dtype": "float32", "shape": list(samples[0].shape)}]


def attention_scores():
    return model_of("(float[8,8] x) => (float[8,8] y) { k = Transpose(x) y = MatMul(x, k) }")


@pytest.mark.parametrize(
    ("model", "shape", "bits"), [(outlier_model, SHAPE, 8), (attention_scores, (8, 8), 16)]
)
def test_the_simulator_computes_what_the_oracle_does(model, shape, bits):
    sample = normal(*shape)
    study = Study(lay_out(model(), [sample], bits), {}, [0])
    convert(select("htp", {"float_io": True}, ""))
    [oracle] = open_session(read_model(Path("model_encoded.onnx"))).run(None, {"x": sample})
    assert sqnr_db(oracle, study.simulator.outputs({"x": sample}, study.encodings)["y"]) > study.whole() + 25


def test_the_culprit_is_found_by_its_effect_although_its_own_figure_is_fine():
    found = findings(rank(lay_out(outlier_model(), [normal(*SHAPE)]), {}, 1, True, []), 25)
    worst, runner_up = found["tensors"][:2]
    assert (worst["name"], worst["fault"]) == (CULPRIT, "rounding")
    assert worst["sqnr_db"] + 15 < min(runner_up["sqnr_db"], worst["own_sqnr_db"])
    assert found["first_divergent"]["name"] == "y"


def test_clipping_is_the_first_to_diverge_and_gets_the_range_that_was_seen():
    inputs = lay_out(outlier_model(), [normal(*SHAPE)], 16, x=covering(-0.5, 0.5, 16))
    found = findings(rank(inputs, {}, 1, True, []), 25)
    assert (found["tensors"][0]["fault"], found["first_divergent"]["name"]) == ("clipping", "x")
    assert found["overrides"]["x"]["range"] == pytest.approx(
        [normal(*SHAPE).min(), normal(*SHAPE).max()], 1e-3
    )
    assert found["overrides_sqnr_db"] > 25


def test_a_wide_range_that_the_spec_did_not_set_gets_more_bits_and_keeps_its_span():
    inputs = lay_out(outlier_model(), [normal(*SHAPE)], 16, x=covering(-500, 500, 8))
    worst = rank(inputs, {}, 1, True, [])["tensors"][0]
    assert (worst["name"], worst["fault"], worst["override"]) == ("x", "wide range", {"bits": 16})


def test_large_tensors_are_screened_closely_from_a_part_of_their_values():
    model = model_of(
        "(float[1,256,32,32] x) => (float[1,512,32,32] y) { y = Conv(x, w) }", w=(512, 256, 1, 1)
    )
    sample = normal(1, 256, 32, 32)
    sample.flat[12345] = 100
    inputs = lay_out(model, [sample], x=covering(-5, 5, 8))
    study = Study(inputs, {}, [0])
    values = {"x": sample, "w": study.graph.value("w"), **study.simulator.outputs({"x": sample}, {})}
    exact = {name: sqnr_db(each, study.encodings[name].rounded(each)) for name, each in values.items()}
    found = {each["name"]: each["sqnr_db"] for each in screen(study)["tensors"]}
    assert found == pytest.approx(exact, abs=0.2)


def test_a_4_bit_weight_is_ranked_and_gets_8_bits_on_any_target():
    model = outlier_model()
    coarse = covering_weight(onnx.numpy_helper.to_array(model.graph.initializer[0]), 4, 0)
    worst = rank(lay_out(model, [normal(*SHAPE)], 16, w1=coarse), {}, 1, False, [])["tensors"][0]
    assert (worst["name"], worst["kind"], worst["override"]) == ("w1", "weight", {"bits": 8})


def test_of_many_samples_the_noisiest_are_studied():
    samples = [normal(*SHAPE) * (5 if number == 19 else 1) for number in range(20)]
    studied = rank(lay_out(outlier_model(), samples), {}, 20, True, [])["samples"]
    assert 19 in studied
    assert len(studied) < 20


def test_widening_keeps_a_range_that_the_spec_pinned():
    inputs = lay_out(outlier_model(), [normal(*SHAPE)])
    rank(inputs, {}, 1, True, [])
    [(name, rule)] = search(inputs, {}, [0], True, ["block*"], 25)["overrides"].items()
    assert (name, list(rule)) == (CULPRIT, ["bits", "range"])


@pytest.mark.parametrize(("wide_weights", "symmetric"), [(True, True), (False, None)])
def test_a_second_operand_is_made_symmetric_where_that_keeps_its_16_bits(wide_weights, symmetric):
    tensors = rank(lay_out(attention_scores(), [normal(8, 8)]), {}, 1, wide_weights, [])["tensors"]
    assert {each["name"]: each["override"].get("symmetric") for each in tensors} == {
        "x": symmetric,
        "y": None,
    }


def test_streaming_the_weights_changes_no_figure():
    model = model_of(
        "(float[4,8] x) => (float[4,8] y) { a = MatMul(x, w1) b = Mul(a, gain) y = MatMul(b, w2) }",
        w1=(8, 8),
        gain=0.3,
        w2=(8, 8),
    )
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}
    coarse = {name: covering_weight(weights[name], 4, 1) for name in ("w1", "w2")}
    inputs = lay_out(model, [normal(4, 8, seed=seed) for seed in range(3)], **coarse)

    def results(streamed):
        return rank(inputs, {}, 3, True, [], streamed), search(inputs, {}, [0, 1, 2], True, [], 25, streamed)

    assert results(True) == results(False)


@pytest.mark.parametrize("quantized", [False, True], ids=["float", "qdq"])
def test_a_streamed_study_holds_a_few_weights_at_most(quantized):
    layers, width = 24, 256
    values, scale = np.int8(normal(width, width) * 20), np.float32(0.003)
    layer = "w# = DequantizeLinear(w#_q, scale) " * quantized + "NEXT = MatMul(t#, w#) "
    body = "".join(layer.replace("#", str(n)).replace("NEXT", f"t{n + 1}") for n in range(layers))
    weights = {f"w{n}{'_q' * quantized}": values if quantized else values * scale for n in range(layers)}
    model = model_of(
        f"(float[1,{width}] t0) => (float[1,{width}] t{layers}) {{{body}}}", scale=scale, **weights
    )
    onnx.save(onnx.shape_inference.infer_shapes(model), "model.onnx", save_as_external_data=True)
    encodings = {f"w{n}": covering_weight(values * scale, 4, 1) for n in range(layers)}
    write_encodings(Path(), encodings, encodings)
    Path("samples/0").mkdir(parents=True)
    normal(1, width).tofile("samples/0/0.raw")

    def peak_in_weights(streamed):
        tracemalloc.start()
        try:
            Study([{"name": "t0", "dtype": "float32", "shape": [1, width]}], {}, [0], streamed).whole()
            return tracemalloc.get_traced_memory()[1] / (4 * width * width)
        finally:
            tracemalloc.stop()

    assert peak_in_weights(False) > layers
    assert peak_in_weights(True) < layers / 3


@pytest.mark.parametrize("seed", range(5))
def test_a_culprit_that_screening_misses_is_found_in_few_passes(seed):
    random = np.random.default_rng(seed)
    local = {f"t{number}": random.uniform(30, 50) for number in range(2000)}
    noise = dict.fromkeys(local, 1e-7) | {(culprit := max(local, key=local.get)): 0.1}
    passes = []

    def only(names):
        passes.append(names)
        return -10 * math.log10(sum(noise[name] for name in names))

    bundles = measure(local, only)
    assert worst_first(bundles, local)[0] == culprit
    assert bundles[culprit,] == 10
    assert len(passes) < 50


def test_the_search_prunes_what_the_goal_does_not_need():
    assert smallest("abcdef", lambda names: {"b", "e"} <= set(names)) == ("b", "e")


def test_an_unreachable_goal_takes_every_tensor():
    assert smallest("abc", lambda names: False) == ("a", "b", "c")
