"""Quantized weights of any rank and axis, and the finding that says which were not applied as given."""

import json

import numpy as np
import pytest

from htpflow.errors import InputError
from htpflow.model.runtime import open_session
from htpflow.model.sqnr import sqnr_db
from htpflow.quantization import op_rules
from htpflow.quantization.encoding import affine, covering, moved
from tests.support.onnx_text import model_of
from tests.support.quantizing import Build, conv_net, entry, model, save, save_encodings

ROWS, IMAGE = "float[2,4,64] x", "float[1,4,4,4] x"
PRODUCT = "p = MatMul(d, w)"


def qdq_layer(x, body, shape, scales, attributes, *, zero_point=0):
    """16-bit activations around `body`, which reads d and the dequantized 4-bit values w, and writes p."""
    random = np.random.default_rng(0)
    source = model(
        f"""({x}) => (y) {{
            q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)
            w = DequantizeLinear<{attributes}>(W, t, u)  {body}
            o = QuantizeLinear(p, s, z)  y = DequantizeLinear(o, s, z)
        }}""",
        s=np.float32(2e-4),
        z=np.uint16(32768),
        W=random.integers(-8, 8, shape).astype("int4"),
        t=np.float32(2.0 ** -random.integers(6, 9, scales)),
        u=np.full(scales, zero_point).astype("int4"),
        matrix=np.array([8, 64]),
        ids=np.array([3, 0]),
    )
    source.graph.output[0].type.tensor_type.elem_type = 1
    return source


def changes(build):
    check = build.checks(build.encodings)["encodings-changed"]
    return check.status, {each["tensor"]: each["cause"] for each in check.data.get("changes", ())}


LAYOUTS = {
    "leading ones": (ROWS, PRODUCT, (1, 64, 8), (8,), "axis=2", None),
    "leading ones, blocks": (ROWS, PRODUCT, (1, 1, 64, 8), (1, 1, 2, 8), "axis=-2, block_size=32", None),
    "batched": (ROWS, PRODUCT, (2, 64, 8), (8,), "axis=-1", None),
    "transposed blocks": (
        ROWS, "v = Transpose(w)  p = MatMul(d, v)", (8, 64), (8, 2), "axis=1, block_size=32", None,
    ),
    "reshaped into blocks": (
        ROWS, "r = Reshape(w, matrix)  v = Transpose(r)  p = MatMul(d, v)", (16, 32), (16,), "axis=0", None,
    ),
    "batched blocks": (ROWS, PRODUCT, (2, 64, 8), (2, 2, 8), "axis=1, block_size=32", "blocks"),
    "ragged blocks": (ROWS, PRODUCT, (64, 8), (2, 8), "axis=0, block_size=48", "blocks"),
    "small blocks": (ROWS, PRODUCT, (64, 8), (8, 8), "axis=0, block_size=8", "blocks"),
    "blocks of outputs": (ROWS, PRODUCT, (64, 8), (64, 2), "axis=1, block_size=4", "blocks"),
    "input channels": (IMAGE, "p = Conv(d, w)", (8, 4, 3, 3), (4,), "axis=1", "axis"),
    "grouped transposed": (IMAGE, "p = ConvTranspose<group=2>(d, w)", (4, 3, 2, 2), (3,), "axis=1", "axis"),
    "first operand": ("float[2,64,4] x", "p = MatMul(w, d)", (8, 64), (8,), "axis=0", None),
    "first operand, blocks": (
        "float[64,4] x", "p = MatMul(w, d)", (8, 64), (8, 2), "axis=1, block_size=32", None,
    ),
    "first operand, columns": (ROWS, "p = MatMul(w, d)", (8, 4), (4,), "axis=1", "not_a_weight"),
    "table": (
        "float[2,64] x", "e = Gather(w, ids)  p = Add(d, e)", (8, 64), (8,), "axis=0", "not_a_weight",
    ),
}  # fmt: skip


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_qdq_weight_is_applied_exactly_or_requantized_at_a_stated_cost(project, layout):
    *layer, cause = LAYOUTS[layout]
    source = qdq_layer(*layer)
    x = save(project, source)["x"][0]
    build = Build(project, encodings=None)
    assert "fail" not in {check.status for check in build.checks(build.encodings).values()}
    status, found = changes(build)
    assert (status, found.get("W")) == ("warn" if cause else "pass", cause)
    assert sqnr_db(open_session(source).run(None, {"x": x})[0], build.oracle(x=x)) > (35 if cause else 70)


def test_a_table_in_blocks_from_onnxruntimes_4_bit_quantizer_needs_no_calibration(project):
    source = model_of(
        "(int64[3] ids) => (float[3,32] y) { y = ms.GatherBlockQuantized<block_size=16>(T, ids, s) }",
        T=np.random.default_rng(0).integers(-8, 8, (5, 32)).astype("int4"),
        s=(np.arange(1, 11, dtype="f4") / 64).reshape(5, 2),
    )
    ids = save(project, source, ids=np.array([[4, 0, 2]]))["ids"][0]
    build = Build(project, encodings={"precision": "w8a16"})
    assert changes(build) == ("warn", {"T": "not_a_weight"})
    assert sqnr_db(open_session(source).run(None, {"ids": ids})[0], build.oracle(ids=ids)) > 80


def test_a_float_weight_behind_a_quantizer_is_requantized_from_its_rounded_values(project):
    source = model(
        """(float[4,64] x) => (float[4,8] y) {
            q = QuantizeLinear<axis=0>(W, t, u)  w = DequantizeLinear<axis=0>(q, t, u)  y = MatMul(x, w)
        }""",
        W=(64, 8),
        t=np.linspace(0.05, 0.2, 64, dtype="f4"),
        u=np.zeros(64).astype("int4"),
    )
    x = save(project, source)["x"][0]
    build = Build(project, encodings={"calibration": "calib.npz", "precision": "w4a16"})
    assert sqnr_db(open_session(source).run(None, {"x": x})[0], build.oracle(x=x)) > 35


def test_asymmetric_channels_are_requantized_and_the_cost_is_the_measured_one(project):
    source = qdq_layer(ROWS, PRODUCT, (64, 8), (8,), "axis=1", zero_point=3)
    x = save(project, source)["x"][0]
    build = Build(project, encodings=None)
    [change] = build.checks(build.encodings)["encodings-changed"].data["changes"]
    measured = sqnr_db(open_session(source).run(None, {"x": x})[0], build.oracle(x=x))
    assert (change["cause"], change["sqnr_db"]) == ("zero_points", pytest.approx(measured, abs=2))


@pytest.mark.parametrize(("options", "kind"), [({}, "PER_CHANNEL"), ({"block_size": 32}, "LPBQ")])
def test_calibration_gives_a_matrix_with_leading_ones_its_channels_and_blocks(project, options, kind):
    save(project, model("(float[4,64] x) => (float[1,1,4,8] y) { y = MatMul(x, W) }", W=(1, 1, 64, 8)))
    options |= {
        "calibration": "calib.npz",
        "precision": "w4a16",
        "granularity": "lpbq" if options else "per_channel",
    }
    first = Build(project, encodings=options)
    assert (first.entries["W"]["enc_type"], len(first.entries["W"]["scale"])) == (kind, 8)
    (project / "own.json").write_bytes(first.bytes(first.encodings, "quantization_overrides.json"))
    assert Build(project, encodings={"file": "own.json"}).qdq_bytes == first.qdq_bytes


def test_a_file_without_axes_may_have_scales_along_the_input_channels(project):
    scales = np.geomspace(1e-4, 1e-2, 128, dtype=np.float32)
    steps = np.random.default_rng(0).integers(-127, 128, (128, 4))
    save(project, conv_net(V=np.float32(steps * scales[:, None])))
    given = save_encodings(project, [], [entry("V", scales, is_sym=True)])
    assert changes(Build(project, encodings=given | {"calibration": "calib.npz"})) == ("warn", {"V": "axis"})


def test_each_value_keeps_its_scale_through_any_reshape_and_transpose():
    random = np.random.default_rng(0)
    values = random.normal(size=(4, 6, 2)).astype(np.float32)
    for axis in range(3):
        encoding = affine(8, random.uniform(0.02, 0.1, values.shape[axis]), -100, axis=axis)
        for shape in ((48,), (6, 8), (3, 16), (2, 2, 12), (1, 24, 2)):

            def move(array, shape=shape):
                return array.reshape(shape).T

            after = moved(encoding, values.shape, move).rounded(move(values))
            np.testing.assert_array_equal(after, move(encoding.rounded(values)))


@pytest.mark.parametrize(
    "document",
    [
        {
            "activation_encodings": {"y": [{"bitwidth": 16, "dtype": "int"}]},
            "param_encodings": {"V": [{"bitwidth": 4, "is_symmetric": "True"}], "B": [{"bitwidth": 32}]},
        },
        {
            "activation_encodings": [{"name": "y", "bw": 16}],
            "param_encodings": [{"name": "V", "bw": 4, "scale": []}],
        },
        {"encodings": [{"name": "y", "output_dtype": "uint16"}, {"name": "V", "output_dtype": "int4"}]},
    ],
)
def test_calibration_fills_the_scale_of_an_entry_that_has_only_a_bitwidth(project, document):
    save(project, conv_net())
    (project / "bits.json").write_text(json.dumps(document))
    build = Build(project, encodings={"file": "bits.json", "calibration": "calib.npz"})
    assert {check.status for check in build.checks(build.encodings).values()} == {"pass"}
    overrides = {"y": {"bits": 16}, "V": {"bits": 4}}
    assert (
        build.entries
        == Build(project, encodings={"calibration": "calib.npz", "overrides": overrides}).entries
    )
    alone = Build(project, encodings={"file": "bits.json"})
    assert "y" in alone.checks(alone.encodings)["encoding-coverage"].subjects


def test_an_entry_cannot_give_an_activation_4_bits(project):
    save(project, conv_net())
    given = save_encodings(project, [{"name": "y", "bw": 4}])
    with pytest.raises(InputError, match=r"model\.encodings: tensor 'y': only a weight"):
        changes(Build(project, encodings=given | {"calibration": "calib.npz"}))


@pytest.mark.parametrize(
    ("body", "overrides", "expected"),
    [
        ("y = Sigmoid(x)", {"y": {"range": [0, 2]}}, ("pass", {"y": "fixed_output"})),
        ("y = MatMul(x, x)", {"x": {"range": [-1, 9]}}, ("pass", {"x": "narrowed"})),
        ("a = Mul(x, x)  y = Mul(a, x)", {"a": {"bits": 8}}, ("pass", {"a": "widen_between_products"})),
        ("a = Exp(x)  y = Log(a)", {"y": {"range": [-1, 1]}}, ("warn", {"y": "coarser_step"})),
        ("y = LayerNormalization(x, g)", {"g": {"bits": 16, "range": [-1, 3]}}, ("warn", {"g": "gain"})),
        ("y = LayerNormalization(x, g)", {"g": {"bits": 16}}, ("pass", {})),
        ("y = Add(x, g)", {"[xg]": {"bits": 8}}, ("pass", {})),
    ],
)
def test_a_changed_override_is_reported_with_its_cause(project, body, overrides, expected):
    save(project, model(f"(float[4,4] x) => (float[4,4] y) {{ {body} }}", g=(4,)))
    options = {"calibration": "calib.npz", "precision": "w8a16", "overrides": overrides}
    assert changes(Build(project, encodings=options)) == expected


def test_room_for_a_bias_changes_no_override_that_leaves_the_scale_open(project):
    save(project, conv_net(W=np.full((8, 8, 1, 1), 1e-9, np.float32)))
    build = Build(project, encodings={"calibration": "calib.npz", "overrides": {"W": {"bits": 8}}})
    assert build.entries["W"]["scale"][0] > 1e-9 / 127
    assert changes(build) == ("pass", {})


def test_a_rule_that_the_finding_does_not_know_cannot_escape_it(project, monkeypatch):
    save(project, model("(float[4,4] x) => (float[4,4] y) { y = Neg(x) }"))
    monkeypatch.setattr(op_rules, "_written_as", lambda *_: covering(0, 1, 8))
    build = Build(project, encodings=save_encodings(project, [entry("x"), entry("y")]))
    assert changes(build) == ("warn", {"y": "kernel"})
