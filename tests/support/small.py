"""A small convolutional network with its data, for tests of whole runs."""

import shutil

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.support.project import ROOT, Project

SHAPE = [1, 32, 8, 8]
TWO_TARGETS = {"targets": ["SM8550", "SM8650"], "profile": {"route": "hextimate", "soc": "SA8255"}}


def small_model(gain=1.0):
    """`gain` scales the second weight, and changes nothing else."""
    random = np.random.default_rng(0)
    weights = {
        "conv1.weight": random.normal(0, 0.06, (64, 32, 3, 3)),
        "conv1.bias": random.normal(0, 0.1, 64),
        "conv2.weight": random.normal(0, 0.1, (64, 64, 1, 1)) * gain,
    }
    nodes = [
        helper.make_node("Conv", ["x", "conv1.weight", "conv1.bias"], ["a"], name="conv1", pads=[1] * 4),
        helper.make_node("Relu", ["a"], ["hidden"], name="relu"),
        helper.make_node("Conv", ["hidden", "conv2.weight"], ["y"], name="conv2"),
    ]
    graph = helper.make_graph(
        nodes,
        "small",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, SHAPE)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 64, 8, 8])],
        [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def samples(count=3, seed=1):
    return np.random.default_rng(seed).normal(size=(count, *SHAPE)).astype(np.float32)


def small_project(folder, **sections):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(small_model(), folder / "model.onnx")
    np.savez(folder / "calib.npz", x=samples())
    (folder / "dodo.py").write_text((ROOT / "dodo.py").read_text().replace('"pipelines"', '"net.yaml"'))
    return Project(folder).spec(**sections)


def copy_of(project, folder):
    shutil.copytree(project.folder, folder, dirs_exist_ok=True)
    return Project(folder, project.name)


def deliverables(project):
    return {each["path"]: each["sha256"] for each in project.json("manifest.json")["deliverables"]}
