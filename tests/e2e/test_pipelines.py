"""The pipelines that the repository ships, on the real compiler and emulator."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from htpflow.package.wrappers import wrapper
from htpflow.spec.load import load_specs
from htpflow.stages.plan import final_stages
from tests.support.project import ROOT, Project

PIPELINES = ROOT / "pipelines"
PHONES = ["SM8550", "SM8650", "SM8750", "SM8850"]


def shipped(folder, name):
    shutil.copytree(PIPELINES, folder, dirs_exist_ok=True)
    return Project(folder, name)


def test_every_shipped_spec_plans_and_a_bare_doit_builds_two():
    pipelines = load_specs([PIPELINES])
    assert {pipeline.spec for pipeline in pipelines} == set(PIPELINES.rglob("*.yaml"))
    assert all(list(final_stages(pipeline)) for pipeline in pipelines)
    assert [pipeline.name for pipeline in pipelines if pipeline.by_default] == ["conv1x1", "resnet50"]


def test_conv1x1_is_within_one_lsb_of_an_oracle_computed_here(tmp_path):
    project = shipped(tmp_path, "conv1x1")
    project.run().ok()
    listed = project.json("encodings/quantization_overrides.json")
    encodings = {each["name"]: each for each in listed["activation_encodings"] + listed["param_encodings"]}
    a_scale, w_scale, y_scale = (np.float64(np.float32(encodings[name]["scale"])) for name in "AWY")
    model = onnx.load(project.build / "model/model.onnx")
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in model.graph.initializer}

    weight = np.rint(constants["W"].reshape(256, 256) / np.float32(w_scale[:, None])).astype(np.int64)
    bias = np.rint(constants["B"] / (a_scale * w_scale)).astype(np.int64)
    native = np.random.default_rng(7).integers(0, 256, (256, 256), dtype=np.uint8)
    sums = weight @ (native.astype(np.int64) + int(encodings["A"]["offset"][0])) + bias[:, None]
    steps = np.rint(sums * (a_scale * w_scale / y_scale)[:, None]) - encodings["Y"]["offset"][0]
    oracle = np.clip(steps, 0, 255)

    (emulated,) = emulate(
        project.build / "context/SM8650/context.bin", project.json("convert/io.json"), native
    )
    assert len(np.unique(oracle)) > 200
    assert np.abs(emulated.reshape(256, 256) - oracle).max() <= 1


def emulate(context, io, native):
    """Through ONNX Runtime's own loader, in a process of its own, so that htpflow's runner is no witness."""
    folder = context.parents[4]
    shutil.copy(context, folder / "context.bin")
    (folder / "wrapper.onnx").write_bytes(wrapper(io, "model", "context.bin"))
    np.save(folder / "in.npy", native.reshape(io["inputs"][0]["shape"]))
    subprocess.run([sys.executable, "-c", _RUN_WRAPPER], cwd=folder, check=True, capture_output=True)
    return np.load(folder / "out.npy")


_RUN_WRAPPER = """
import numpy as np, onnxruntime as ort, onnxruntime_qnn as qnn
ort.register_execution_provider_library(qnn.EP_NAME, qnn.get_library_path())
options = ort.SessionOptions()
devices = [device for device in ort.get_ep_devices() if device.ep_name == qnn.EP_NAME]
options.add_provider_for_devices(devices, {"backend_path": qnn.get_qnn_htp_path(), "soc_model": "57"})
np.save("out.npy", ort.InferenceSession("wrapper.onnx", options).run(None, {"A": np.load("in.npy")}))
"""


@pytest.mark.download
@pytest.mark.slow
@pytest.mark.xdist_group("resnet50")
class TestResNet50:
    @pytest.fixture(scope="class")
    @classmethod
    def resnet(cls, tmp_path_factory):
        project = shipped(tmp_path_factory.mktemp("resnet50"), "resnet50")
        project.run().ok()
        yield project
        shutil.rmtree(project.folder)

    def test_no_target_has_a_float_compute_kernel(self, resnet):
        for soc in PHONES:
            assert resnet.checks(f"context:{soc}")["float-fallback"]["status"] == "pass"
            mapping = json.dumps(resnet.json(f"context/{soc}/op_mapping.json"))
            assert "q::ConvLayer_s1.opt" in mapping
            assert "fp16" not in mapping

    def test_clear_photographs_get_the_float_models_classes(self, resnet):
        egyptian_cat, espresso, tripod = 285, 967, 872
        with np.load(resnet.build / "verify/SM8550/outputs.npz") as outputs:
            assert outputs["logits"].argmax(axis=-1).ravel().tolist() == [egyptian_cat, espresso, tripod]

    def test_a_second_run_needs_no_network(self, resnet):
        offline = Project(
            resnet.folder, resnet.name, {"HF_HUB_OFFLINE": "1", "HF_HOME": str(resnet / "none")}
        )
        assert not offline.run().ok().ran
        assert len(resnet.json("manifest.json")["hub"][0]["commit"]) == 40

    def test_shared_weights_make_the_fcb_the_size_of_one_context(self, resnet, tmp_path):
        one = (resnet.build / "context/SM8650/context.bin").stat().st_size
        assert (resnet.build / "bundle/bundle.dlc").stat().st_size <= 1.1 * one
        store, resnet = resnet / ".htpflow", shipped(tmp_path, "resnet50")
        resnet.env["HTPFLOW_CACHE"] = str(store)
        with (resnet / "resnet50.yaml").open("a") as spec:
            spec.write("bundle: {weight_sharing: false}\n")
        assert resnet.run().ok().ran == {"bundle"}
        assert 3.9 * one < (resnet.build / "bundle/bundle.dlc").stat().st_size < 4.1 * one
        loads = resnet.checks("bundle")["loads-on-x86"]
        assert (loads["status"], loads["subjects"]) == ("pass", PHONES)
        shutil.rmtree(resnet.build)
