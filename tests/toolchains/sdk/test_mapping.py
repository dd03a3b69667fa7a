import json

import pytest

from htpflow.errors import ToolError
from htpflow.toolchains.artifacts.lowering import LoweredOp, summarise
from htpflow.toolchains.sdk.mapping import node_finder, read_mapping
from tests.standins.generator import mapping
from tests.support.project import SAMPLES


def real(name):
    path = SAMPLES / "mapping" / f"qcomhtp_{name}_bottom_mapping.excerpt.json"
    if not path.exists():
        pytest.skip("the real mappings are not here")
    return summarise(read_mapping(path, path, node_finder({f"MatMul_{n}": f"fc{n}" for n in range(3)})))


def test_real_mappings_give_kernels_biases_and_weights():
    chain = real("chain8")
    assert chain["kernels"] == {
        "": {"q::*InputSlice": 1},
        "fc0": {"q::ConvLayer.opt.bias_to_vtcm": 1, "q::ConvLayer_s1.opt": 1, "q::Reshape": 1},
        "fc1": {"q::ConvLayer.opt.bias_to_vtcm": 1, "q::ConvLayer_s1.opt": 1},
    }
    assert chain["float_kernels"] == chain["conversions"] == {}
    assert real("indep8")["weight_bytes"] == {"fc1": 65536}


def test_a_float_kernel_with_no_mark_in_its_name_is_known_by_its_type(tmp_path):
    ops = {
        1: LoweredOp("q::*InputSlice", "Input", (), "QUInt8", (4,)),
        2: LoweredOp("q::Dequantize", "soft_dq", (1,), "Float16", (4,)),
        3: LoweredOp("q::Softmax", "soft", (2,), "Float16", (4,)),
    }
    path = tmp_path / "mapping.json"
    path.write_text(json.dumps(mapping(ops)))
    lowering = summarise(read_mapping(path, path, node_finder({"soft": "soft"})))
    assert lowering["float_kernels"] == {"soft": {"q::Softmax": 1}}
    assert lowering["conversions"] == {"soft": {"q::Dequantize": 1}}


@pytest.mark.parametrize("text", ['{"graph": {"nod', "[]", '{"graph": {"tensors": {}, "nodes": {}}}'])
def test_a_mapping_that_shows_nothing_cannot_pass_for_a_clean_one(tmp_path, text):
    path = tmp_path / "mapping.json"
    path.write_text(text)
    with pytest.raises(ToolError):
        read_mapping(path, path, str)


@pytest.mark.parametrize(
    ("op", "node"),
    [
        ("fc", "fc"),
        ("fc_1", "fc_1"),
        ("fc_1_pre_reshape", "fc_1"),
        ("_a_Conv", "/a/Conv"),
        ("fcx", ""),
        ("", ""),
    ],
)
def test_ops_are_traced_to_the_users_nodes(op, node):
    assert node_finder({name: name for name in ("fc", "fc_1", "/a/Conv")})(op) == node
