import json

import onnx
import pytest

from tests.support.decoder import decoder_dims, save_decoder
from tests.support.onnx_text import model_of

FP16 = {"precision": "fp16"}


def save_conv(project, **options):
    model = model_of("(float[N,3,8,8] x) => (float[N,16,6,6] y) { y = Conv(x, w) }", w=(16, 3, 3, 3))
    onnx.save(model, project / "model.onnx", **options)


def run(project, **model):
    return project.spec(model={"path": "model.onnx", **model}, encodings=FP16).run("--stage", "model")


@pytest.mark.slow
def test_the_stage_follows_its_dims_and_external_weights(project):
    save_conv(project, save_as_external_data=True, location="weights.bin")
    assert run(project, dims={"N": 1}).ok().ran == {"model"}
    assert {check["status"] for check in project.checks("model").values()} == {"pass", "skip"}
    assert (project.build / "model/model.log").exists()
    assert run(project, dims={"N": 1}).ok().ran == set()
    assert "model.dims: N 1 -> 2" in run(project, dims={"N": 2}).ok().tasks["model"]["why"]
    (project / "weights.bin").write_bytes(bytes((project / "weights.bin").stat().st_size))
    assert run(project, dims={"N": 2}).ok().ran == {"model"}
    assert not any(onnx.load(project.build / "model/model.onnx").graph.initializer[0].raw_data)


def test_an_open_dimension_exits_2_with_its_name(project):
    save_conv(project)
    outcome = run(project)
    assert outcome.code == 2
    assert "N (in x)" in outcome.out + outcome.err


def test_an_unknown_rule_exits_2_with_the_nearest(project):
    save_conv(project)
    outcome = run(project, dims={"N": 1}, rewrites={"batchnorm": False})
    assert outcome.code == 2
    assert "Did you mean 'batch_norm'" in outcome.out + outcome.err


@pytest.mark.slow
def test_a_contrib_decoder_is_rewritten_and_counted(project):
    save_decoder(project / "model.onnx")
    assert json.loads(run(project, dims=decoder_dims(4, 16)).ok().out)["ok"]
    checks = project.checks("model")
    counts = {"group_query_attention": 2, "skip_layer_norm": 4, "simplified_layer_norm": 1}
    assert checks["rewrites"]["data"]["counts"] == counts
    assert checks["equal-to-source"]["status"] == "pass"
