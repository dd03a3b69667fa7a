"""Ordinary operators that the provider refuses or gets wrong, on the real compiler and emulator."""

import numpy as np
import pytest

from tests.support.accuracy import normal, save, verifier
from tests.support.onnx_text import model_of
from tests.support.project import Project

IMAGE = "float[1,4,8,8]"


@pytest.fixture(scope="module")
def verify(tmp_path_factory):
    with verifier(tmp_path_factory.mktemp("store")) as function:
        yield function


def built(verify, folder, model, **encodings):
    project = save(Project(folder), model, x=normal(2, 1, 4, 8, 8))
    return verify(project.spec(encodings={"calibration": "calib.npz", **encodings}))


def test_lone_batch_norms_a_ragged_pool_and_a_class_map_match_the_oracle(verify, tmp_path):
    model = model_of(
        f"""({IMAGE} x) => ({IMAGE} y, float[1,4,64] flat, float[1,4,4,4] mean, int64[1,1,8,8] classes) {{
            n = BatchNormalization(x, g, b, m, v)  y = Relu(n)
            r = Reshape(x, shape)  flat = BatchNormalization(r, g, b, m, v)
            mean = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)
            c = Conv(x, w)  classes = ArgMax<axis=1>(c)
        }}""",
        g=np.float32([1, -2, 1e-9, 0.5]),
        b=(4,),
        m=(4,),
        v=np.float32([0.5, 1, 2, 3]),
        shape=np.array([1, 4, 64]),
        w=(4, 4, 1, 1),
    )
    checks = built(verify, tmp_path, model).checks
    assert checks["oracle-lsb"].data["max_lsb"] <= 1
    assert min(checks["sqnr"].data["outputs"][name] for name in ("y", "flat", "mean")) > 30


def test_one_4_bit_scale_beside_a_bias_and_a_16_bit_hard_sigmoid_output_build(verify, tmp_path):
    model = model_of(
        f"""({IMAGE} x) => ({IMAGE} wide, float[1,1,8,8] single, {IMAGE} gate) {{
            wide = Conv(x, w, b)  single = Conv(x, u, c)  gate = HardSigmoid(x)
        }}""",
        w=(4, 4, 1, 1),
        b=(4,),
        u=(1, 4, 1, 1),
        c=(1,),
    )
    options = {"precision": "w4a8", "granularity": "per_tensor", "overrides": {"gate": {"bits": 16}}}
    gaps = built(verify, tmp_path, model, **options).assert_quiet(15).checks["oracle-lsb"].data["outputs"]
    assert max(gaps["wide"], gaps["single"]) <= 1


def test_a_16_bit_gated_mlp_survives_an_8_bit_activation(verify, tmp_path):
    model = model_of(
        """(float[1,8,64] x) => (float[1,8,64] y) {
            n = RMSNormalization(x, gain)  g = MatMul(n, G)  u = MatMul(n, U)
            s = Sigmoid(g)  a = Mul(g, s)  m = Mul(a, u)  d = MatMul(m, D)  y = Add(x, d)
        }""",
        23,
        gain=(64,),
        G=(64, 128),
        U=(64, 128),
        D=(128, 64),
    )
    overrides = {"s": {"bits": 8}, "a": {"bits": 8}}
    encodings = {"calibration": "calib.npz", "precision": "w8a16", "overrides": overrides}
    verify(save(Project(tmp_path), model, x=normal(2, 1, 8, 64)).spec(encodings=encodings)).assert_quiet(30)
