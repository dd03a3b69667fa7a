"""The oracle-lsb check, on the compiler's real faults. Switching a workaround off brings its fault back."""

import numpy as np
import onnx
import pytest

from tests.support.accuracy import normal, save, spoiling, verifier
from tests.support.onnx_text import model_of
from tests.support.project import Project


@pytest.fixture(scope="module")
def verify(tmp_path_factory):
    with verifier(tmp_path_factory.mktemp("store")) as function:
        yield function


def without(name):
    return {"path": "model.onnx", "rewrites": {name: False}}


@pytest.fixture
def ragged_pool(tmp_path):
    """The pool's last row and column are wrong without pool_padding, which costs little SQNR."""
    model = model_of(
        """(float[1,4,64,64] x) => (float[1,4,32,32] y) {
            a = Conv(x, w)  b = Sigmoid(a)
            [pool] c = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(b)
            d = Tanh(c)  y = Conv(d, w)
        }""",
        w=(4, 4, 1, 1),
    )
    model.graph.node[2].metadata_props.add(key="pkg.torch.onnx.name_scopes", value="['', 'stem.pool', 'avg']")
    return save(Project(tmp_path), model, x=normal(2, 1, 4, 64, 64))


@pytest.mark.parametrize("split", [{}, {"split": {"at": ["b"]}}], ids=["whole", "split"])
def test_a_wrong_border_fails_by_default_and_names_its_node(verify, ragged_pool, split):
    model = {"path": "model.onnx", "rewrites": {"pool_padding": False, "pooling": False}}
    verified = verify(ragged_pool.spec(model=model, **split))
    check = verified.checks["oracle-lsb"]
    assert (verified.statuses["sqnr"], check.status, check.subjects) == ("pass", "fail", ("pool", "y"))
    assert "pool (AveragePool in stem.pool), from uint8 [1, 4, 64, 64] to uint8 [1, 4, 32" in check.message
    assert "switch pool_padding, pooling on again" in check.message
    small = onnx.load(verified.path("miscompiled.onnx"))
    assert [node.op_type for node in small.graph.node if "Linear" not in node.op_type] == ["AveragePool"]


def test_a_right_build_runs_no_study_and_max_lsb_can_accept_a_wrong_one(verify, ragged_pool):
    right = verify(ragged_pool.spec()).assert_quiet()
    assert right.result.made.evidence["outputs"]["y"]["suspects"] == []
    model = {"path": "model.onnx", "rewrites": {"pool_padding": False, "pooling": False}}
    assert verify(ragged_pool.spec(model=model, gates={"max_lsb": 255})).statuses["oracle-lsb"] == "warn"


def test_a_fault_of_fused_neighbours_names_them_and_the_advice_works(verify, tmp_path):
    model = model_of(
        """(float[1,8,64] x) => (float[1,8,64] y) {
            n = RMSNormalization(x, gain)  g = MatMul(n, G)  u = MatMul(n, U)
            s = Sigmoid(g)  [act] a = Mul(g, s)  [gate] m = Mul(a, u)  d = MatMul(m, D)  y = Add(x, d)
        }""",
        23,
        gain=(64,),
        G=(64, 128),
        U=(64, 128),
        D=(128, 64),
    )
    project = save(Project(tmp_path), model, x=normal(2, 1, 8, 64))

    def built(**overrides):
        overrides = {"s": {"bits": 8}, "a": {"bits": 8}, **overrides}
        encodings = {"calibration": "calib.npz", "precision": "w8a16", "overrides": overrides}
        return verify(project.spec(model=without("widen_between_products"), encodings=encodings))

    check = built().checks["oracle-lsb"]
    fault = check.data["search"]["fault"]
    assert check.status == "fail"
    assert {"act", "gate"} <= fault["nodes"].keys()
    assert "only together" in check.message
    built(**fault["overrides"]).assert_quiet(30)


def test_an_fp16_fault_is_found_and_the_cut_that_it_offers_works(verify, tmp_path):
    model = model_of(
        """(float[1,4,8,8] x) => (float[1,4,11,11] y) {
            a = Tanh(x)  [pad] b = Pad<mode="edge">(a, pads)  y = Neg(b)
        }""",
        pads=np.array([0, 0, 1, 2, 0, 0, 2, 1]),
    )
    project = save(Project(tmp_path), model, x=normal(2, 1, 4, 8, 8))
    sections = {"model": without("edge_pad_as_gather"), "encodings": {"precision": "fp16"}}
    check = verify(project.spec(**sections)).checks["oracle-lsb"]
    assert (check.status, check.subjects[0]) == ("fail", "pad")
    assert '`cpu: {after: ["a"]}`' in check.message
    verify(project.spec(**sections, cpu={"after": ["a"]})).assert_quiet(50)


def test_one_spoilt_row_is_pointed_out_though_no_node_is_at_fault(verify, ragged_pool):
    def spoil(y):
        y[0, 2, 7] += 128
        return y

    check = verify(ragged_pool.spec(), spoiling(spoil)).checks["oracle-lsb"]
    assert check.status == "fail"
    assert "in 32 of its 4,096 values, all in [:, 2, 7, :]" in check.message
    assert "Compiled again, the graph is right on the emulator" in check.message
