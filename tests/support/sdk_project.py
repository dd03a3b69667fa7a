"""A small model, a stand-in SDK, and a store that already holds the model's embedded build."""

import shutil

import numpy as np
import onnx
import pytest

from htpflow.toolchains.embedded.wheel import compiler_problem
from tests.standins.sdk import StandInSdk
from tests.support.project import Project

TARGETS = ["SM8550", "SM8650"]
SHAPE = (1, 8, 4, 4)
_NETWORK = """<ir_version: 10, opset_import: ["" : 21]>
net (float[N,8,4,4] "in.a", float[N,8,4,4] b) => (float[N,8,4,4] "head/y", float[N,8,4,4] sum) {
    ["/block/conv"] "head/y" = Conv("in.a", W, B)
    [add] sum = Add("head/y", b)
}"""


def write_model(folder):
    """Two inputs and two outputs, with names that the SDK's tools respell."""
    random, model = np.random.default_rng(0), onnx.parser.parse_model(_NETWORK)
    for name, shape in (("W", (8, 8, 1, 1)), ("B", (8,))):
        values = random.uniform(-1, 1, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "model.onnx")
    samples = {name: random.uniform(-1, 1, (2, *SHAPE)).astype(np.float32) for name in ("in.a", "b")}
    np.savez(folder / "calib.npz", **samples)


class SdkProject(Project):
    def spec(self, **sections):
        model = {"path": "model.onnx", "dims": {"N": 1}}
        return super().spec(**{"model": model, "gates": {"max_lsb": 2}, **sections})


_warm = []


@pytest.fixture
def embedded_build(tmp_path_factory):
    """Built once, for TARGETS and with an unshared FCB. Leave it as it is."""
    if problem := compiler_problem():
        pytest.skip(problem)
    if not _warm:
        project = SdkProject(tmp_path_factory.mktemp("embedded_build"))
        write_model(project.folder)
        project.spec(targets=TARGETS, bundle={"weight_sharing": False}).run().ok()
        _warm.append(project)
    return _warm[0]


@pytest.fixture
def sdk(tmp_path, monkeypatch):
    """Its folder's name needs quoting."""
    sdk = StandInSdk(tmp_path / "qairt's sdk")
    monkeypatch.setenv("QAIRT_SDK_ROOT", str(sdk.root))
    monkeypatch.delenv("QNN_SDK_ROOT", raising=False)
    return sdk


@pytest.fixture
def project(embedded_build, sdk, tmp_path):
    shutil.copytree(embedded_build.folder, tmp_path / "project", ignore=shutil.ignore_patterns("build"))
    return SdkProject(tmp_path / "project", env={"QAIRT_SDK_ROOT": str(sdk.root)})
