import json
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest

from htpflow.model.runtime import open_session
from htpflow.model.sqnr import sqnr_db
from tests.support.project import ROOT, SAMPLES
from tests.support.quantizing import Build, conv_net, entry, model, save, save_encodings, validate

PRODUCT = "(float[1,16,64] a, float[1,64,16] b) => (float[1,16,16] y) { y = MatMul(a, b) }"
CONV = "(float[1,3,8,6] x) => (float[1,4,8,6] y) { y = Conv(x, W) }"
EXPORTS = SAMPLES / "encodings"
needs_exports = pytest.mark.skipif(not EXPORTS.is_dir(), reason="needs real exports")


def calibrated(project, io=None, **options):
    return Build(project, encodings={"calibration": "calib.npz", **options}, io=io)


def verdict(build, check_id):
    return build.checks(build.convert)[check_id]


def quantized_by_onnxruntime(project, source, **options):
    """Replace model.onnx by ONNX Runtime's QDQ form of it, which folds each Relu into a range."""
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    x = save(project, source)["x"]

    class Reader(CalibrationDataReader):
        samples = iter(x)

        def get_next(self):
            return next(({"x": sample} for sample in self.samples), None)

    path = project / "model.onnx"
    quantize_static(path, path, Reader(), activation_type=QuantType.QUInt8, per_channel=True, **options)
    return x


@pytest.mark.parametrize(
    ("options", "least_db"),
    [
        ({}, 30),
        ({"precision": "w8a16"}, 35),
        ({"precision": "w4a16", "block_size": 4}, 15),
        ({"precision": "fp16"}, 100),
        ({"overrides": {"r": {"bits": 16}}}, 30),
        ({"overrides": {"r": {"float": True}, "x": {"symmetric": True}}}, 30),
        ({"overrides": {"r": {"symmetric": True}, "f": {"range": [-9, 9]}}}, 20),
    ],
)
def test_the_qdq_model_computes_what_the_float_model_does(project, options, least_db):
    x = save(project, conv_net())["x"][0]
    expected = open_session(conv_net()).run(None, {"x": x})[0]
    assert sqnr_db(expected, calibrated(project, **options).oracle(x=x)) > least_db


def test_the_bias_is_int32_at_input_scale_times_weight_scale(project):
    save(project, conv_net())
    build = calibrated(project)
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in build.qdq.graph.initializer}
    scale = np.float32(build.entries["x"]["scale"]) * np.float32(build.entries["W"]["scale"])
    bias = onnx.numpy_helper.to_array(conv_net().graph.initializer[1])
    assert stored["B_quantized"].dtype == np.int32
    assert (stored["B/scale"] == scale).all()
    assert (stored["B_quantized"] == np.rint(bias / scale.astype(float))).all()


def test_every_node_is_the_sources_or_serves_one(project):
    save(project, conv_net())
    build = calibrated(project, {"layout": "channel_last", "dtype": "float"}, overrides={"y": {"bits": 16}})
    nodes, added = build.facts["nodes"], build.facts["added_nodes"]
    assert nodes == {"conv_c": "Conv", "relu_r": "Relu", "flatten_f": "Flatten", "matmul_y": "MatMul"}
    assert all(added.get(node.name, node.name) in nodes for node in build.qdq.graph.node)


@pytest.mark.parametrize(
    ("io", "dtype", "shape"),
    [
        ({}, "uint8", [1, 3, 8, 6]),
        ({"layout": "channel_last"}, "uint8", [1, 8, 6, 3]),
        ({"dtype": "float"}, "float32", [1, 3, 8, 6]),
        ({"dtype": "float", "layout": "channel_last"}, "float32", [1, 8, 6, 3]),
    ],
)
def test_each_form_of_io_is_described_and_computes_the_same(project, io, dtype, shape):
    x = save(project, model(CONV, W=(4, 3, 1, 1)))["x"][0]
    build = calibrated(project, io)
    described = json.loads(build.bytes(build.convert, "io.json"))
    validate("io", described)
    assert [described["inputs"][0][key] for key in ("name", "dtype", "shape")] == ["x", dtype, shape]
    assert (described["outputs"][0]["scale"] is None) == (dtype == "float32")
    assert (build.oracle(x=x) == calibrated(project).oracle(x=x)).all()


def test_the_same_quantization_in_any_format_gives_the_same_bytes(project):
    x = quantized_by_onnxruntime(project, conv_net())
    lifted = Build(project, encodings=None)
    theirs = open_session(onnx.load(project / "model.onnx")).run(None, {"x": x[0]})[0]
    assert (lifted.oracle(x=x[0]) == theirs).all()
    expected, entries = lifted.qdq_bytes, [each for name, each in lifted.entries.items() if name != "f"]

    def old(each):
        common = {"bitwidth": 8, "is_symmetric": str(each["is_sym"])}
        return [
            common | {"scale": s, "offset": o} for s, o in zip(each["scale"], each["offset"], strict=True)
        ]

    def new(each):
        kind = (
            {"output_dtype": "int8"}
            if each["is_sym"]
            else {"output_dtype": "uint8", "y_zero_point": -each["offset"][0]}
        )
        return {"name": each["name"], "y_scale": each["scale"], **kind}

    save(project, conv_net())
    activations, weights = entries[:-2], entries[-2:]
    for document in (
        {"activation_encodings": activations, "param_encodings": weights},
        {
            "activation_encodings": {e["name"]: old(e) for e in activations},
            "param_encodings": {e["name"]: old(e) for e in weights},
        },
        {"version": "2.0.0", "encodings": [new(each) for each in entries]},
    ):
        (project / "given.json").write_text(json.dumps(document))
        assert Build(project, encodings={"file": "given.json"}).qdq_bytes == expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "fp16"},
        {"overrides": {"r": {"float": True}}},
        {"overrides": {"r": {"symmetric": True}}},
    ],
)
def test_a_relu_folded_into_a_range_survives_a_change_of_that_range(project, options):
    x = quantized_by_onnxruntime(project, conv_net())[0]
    expected = open_session(conv_net()).run(None, {"x": x})[0]
    assert sqnr_db(expected, Build(project, encodings=options).oracle(x=x)) > 25


@pytest.mark.parametrize("io", [{}, {"dtype": "float"}])
def test_our_own_qdq_model_builds_to_the_same_function(project, io):
    x = save(project, conv_net())["x"][0]
    first = calibrated(project, io, overrides={"r": {"bits": 16}, "V": {"bits": 4}})
    expected = first.oracle(x=x)
    (project / "model.onnx").write_bytes(first.qdq_bytes)
    assert (Build(project, encodings=None).oracle(x=x) == expected).all()


@pytest.mark.parametrize("bias", ["b = Identity(F)", "b = DequantizeLinear(I, s)"])
def test_a_qdq_linear_layer_as_pytorch_writes_it_keeps_its_channels_and_its_fused_bias(project, bias):
    text = f"""(float[1,2,8] x) => (float[1,2,4] y) {{
        xq = QuantizeLinear(x, s, z)  xd = DequantizeLinear(xq, s, z)
        w = DequantizeLinear<axis=0>(W, t)  v = Transpose(w)  p = MatMul(xd, v)  {bias}
        o = Add(p, b)  oq = QuantizeLinear(o, s, z)  y = DequantizeLinear(oq, s, z)
    }}"""
    scales, steps = np.float32([1, 2, 3, 4]) / 512, np.arange(32, dtype=np.int8).reshape(4, 8)
    biases = {"F": (4,), "I": np.int32([9, -9, 5, 0])}
    source = model(text, s=np.float32(0.05), z=np.uint8(128), t=scales, W=steps, **biases)
    x = save(project, source)["x"][0]
    build = Build(project, encodings=None)
    assert build.entries["v"]["scale"] == scales.tolist()
    assert not build.facts["unencoded"]
    assert build.oracle(x=x) == pytest.approx(open_session(source).run(None, {"x": x})[0], abs=0.051)


def test_a_table_that_is_also_a_weight_serves_both(project):
    text = "(int64[4] ids) => (float[4,9] y) { e = Gather(T, ids)  y = Gemm<transB=1>(e, T) }"
    source, ids = model(text, T=(9, 8)), np.arange(4)
    save(project, source, ids=ids[None])
    build = calibrated(project, precision="w8a16")
    assert len(build.entries["T"]["scale"]) == 9
    assert sqnr_db(open_session(source).run(None, {"ids": ids})[0], build.oracle(ids=ids)) > 40
    assert not build.facts["conversions"]


@pytest.mark.parametrize(
    ("rule", "expected"),
    [({"bits": 8}, []), ({"bits": 16}, [("b", 8, 16)]), ({"float": True}, [("a", 8, None), ("y", None, 8)])],
)
def test_conversions_are_inserted_and_reported(project, rule, expected):
    save(project, model("(float[1,4] a, float[1,4] b) => (float[1,4] y) { y = Add(a, b) }"))
    overrides = {"[ay]": rule} if "bits" in rule else {"b": rule}
    build = calibrated(project, overrides=overrides)
    rows = verdict(build, "conversions").data["conversions"]
    assert [(row["tensor"], row["from_bits"], row["to_bits"]) for row in rows] == expected
    assert build.facts["float_nodes"] == (["add_y"] if "float" in rule else [])


@pytest.mark.parametrize(("offset", "status", "count"), [(-30000, "warn", 1), (-32768, "pass", 0)])
def test_only_an_asymmetric_16_bit_second_operand_is_narrowed(project, offset, status, count):
    save(project, model(PRODUCT))
    entries = [entry(name, 1e-3, offset, 16) for name in "aby"]
    build = Build(project, encodings=save_encodings(project, entries))
    assert verdict(build, "operand-narrowed").status == status
    assert len(build.facts["conversions"]) == count


@pytest.mark.parametrize(("granularity", "status"), [("per_block", "warn"), ("lpbq", "pass")])
def test_block_scales_off_the_grid_are_moved_at_a_stated_cost(project, granularity, status):
    save(project, conv_net())
    check = verdict(
        calibrated(project, precision="w4a16", granularity=granularity, block_size=32), "block-grid"
    )
    assert check.status == status
    assert [25 < cost < 60 for cost in check.data.get("sqnr_db", {}).values()] == [True] * (status == "warn")


@pytest.mark.parametrize(
    ("check_id", "reported"),
    [
        ("encodings-applied", {"ignored_encodings": ["r"]}),
        ("converter-fallback", {"float_fallback": ["conv_c"]}),
    ],
)
def test_what_a_converter_reports_is_judged(project, check_id, reported):
    save(project, conv_net())
    build = calibrated(project)
    made = build.made(build.convert)
    assert verdict(build, check_id).status == "pass"
    checks = build.convert.check(replace(made, evidence=made.evidence | reported))
    assert [check.id for check in checks if check.status == "fail"] == [check_id]


@needs_exports
@pytest.mark.parametrize(
    ("source", "stem"),
    [
        ("aimet242_tiny", "aimet242_w8a8"),
        ("aimet242_tiny", "aimet242_w4a16_block"),
        ("aimet242_tiny", "aimet242_w4a16_lpbq"),
        ("blocknet", "blocknet_w4a16_bq"),
        ("blocknet", "blocknet_w4a16_lpbq"),
    ],
)
def test_all_of_aimets_exports_of_one_simulation_give_the_same_bytes(project, source, stem):
    builds = [
        Build(project, model=str(EXPORTS / f"{source}.onnx"), encodings={"file": str(path)})
        for path in EXPORTS.glob(f"{stem}*.encodings")
    ]
    builds += [Build(project, model=str(path), encodings=None) for path in EXPORTS.glob(f"{stem}.qdq.onnx")]
    assert len(builds) > 1
    assert {check.status for build in builds for check in build.checks(build.encodings).values()} == {"pass"}
    assert len({build.qdq_bytes for build in builds}) == 1


# The rest run the real compiler and emulator. Exit 0 means that no gate saw a float kernel or a wrong result.


@pytest.mark.slow
@needs_exports
@pytest.mark.parametrize("stem", ["blocknet_w4a16_bq", "blocknet_w4a16_lpbq"])
def test_the_emulator_agrees_with_aimets_simulation(project, stem):
    simulated = np.load(EXPORTS / f"{stem}.io.npz")
    with simulated:
        x, y = (simulated[name] for name in simulated.files)
    np.savez(project / "x.npz", x=x)
    project.spec(
        model=str(EXPORTS / f"{stem}.qdq.onnx"), encodings=None, verify={"inputs": "x.npz"}
    ).run().ok()
    with np.load(project.build / "verify/SM8650/outputs.npz") as outputs:
        assert sqnr_db(y, outputs["y"][0]) >= 30


@pytest.mark.slow
def test_the_reference_is_within_one_step_of_the_oracle_at_each_precision(project):
    shutil.copy(ROOT / "pipelines/conv1x1.py", project.folder)
    script = {"script": "conv1x1.py"}
    for precision, blocks in (("w4a8", {}), ("w8a16", {}), ("w4a16", {"block_size": 32})):
        encodings = {"calibration": "calibration.npz", "precision": precision, **blocks}
        project.spec(model=script, encodings=encodings, gates={"max_lsb": 1}).run("--stage", "verify").ok()


@pytest.mark.slow
def test_a_qdq_models_float_bias_reaches_the_compiler_as_it_is(project):
    text = "(float[1,4,8] x) => (float[1,4,8] y) { p = MatMul(x, V)  y = Add(p, B) }"
    scale, zero = np.float32(0.05), np.uint8(128)
    qdq = """(float[1,4,8] x) => (float[1,4,8] y) {
        xq = QuantizeLinear(x, s, z)  xd = DequantizeLinear(xq, s, z)  v = DequantizeLinear(V, t)
        p = MatMul(xd, v)  pq = QuantizeLinear(p, s, z)  pd = DequantizeLinear(pq, s, z)
        o = Add(pd, B)  oq = QuantizeLinear(o, s, z)  y = DequantizeLinear(oq, s, z)
    }"""
    save(project, model(text, V=(8, 8), B=(8,)))
    assert "B" in calibrated(project).entries
    save(project, model(qdq, s=scale, z=zero, t=scale / 5, V=np.eye(8, dtype=np.int8) * 90, B=(8,)))
    assert project.spec(encodings=None).run().code == 1
    assert project.checks("encodings")["encoding-coverage"]["status"] == "warn"
    message = project.checks("context:SM8650")["float-fallback"]["message"]
    assert "q::Add.fp16" in message
    assert "B has no encoding" in message
    project.spec(encodings=None, gates={"allow_float": ["add_o"]}).run().ok()


@pytest.mark.slow
def test_mixed_precision_odd_names_and_channel_last_io_compile(project):
    text = """(float[1,8,8,8] x) => (float[1,8,8,8] y) {
        m = Mul(x, k)  s = Sub(m, j)  a = Conv(s, W, B)  r = Relu(a)  b = Conv(r, V)  c = Conv(b, U)
        g = Sigmoid(c)  y = Mul(c, g)
    }"""
    source = model(text, k=np.float32(2.5), j=np.float32(0.5), B=(8,), **dict.fromkeys("WVU", (8, 8, 1, 1)))
    source.graph.node[3].output[0] = source.graph.node[4].input[0] = "/bloc é/out: 0"
    save(project, source)
    overrides = {"/bloc é/*": {"bits": 16}, "U": {"float": True}, "g": {"bits": 16}}
    encodings = {"calibration": "calib.npz", "overrides": overrides}
    project.spec(encodings=encodings, io={"layout": "channel_last"}, gates={"min_sqnr_db": 25}).run().ok()


@pytest.mark.slow
def test_an_output_that_is_narrowed_after_a_convolution_compiles(project):
    save(project, model(CONV, W=(4, 3, 1, 1)))
    encodings = {"calibration": "calib.npz", "overrides": {"x": {"bits": 16}}}
    project.spec(encodings=encodings, gates={"max_lsb": 1}).run("--stage", "verify").ok()


@pytest.mark.slow
def test_an_attention_block_compiles_to_integer_kernels(project):
    text = """(int64[1,16] ids, int64[1,16] mask) => (float[16,32] y) {
        e = Gather(table, ids)  n = LayerNormalization(e, gain, shift)
        p = MatMul(n, Q)  q = Add(p, bias)  k = Transpose<perm=[0,2,1]>(n)  s = MatMul(q, k)
        f = Cast<to=1>(mask)  o = Sub(one, f)  h = Mul(o, low)  m = Add(s, h)  w = Softmax(m)
        v = MatMul(w, n)  r = Reshape(v, shape)  y = Gemm<transB=1>(r, O, B)
    }"""
    shapes = {
        "table": (40, 64),
        "gain": (64,),
        "shift": (64,),
        "Q": (64, 64),
        "bias": (64,),
        "O": (32, 64),
        "B": (32,),
    }
    source = model(text, one=np.float32(1), low=np.float32(-100), shape=np.array([16, 64]), **shapes)
    ids = np.arange(32).reshape(2, 1, 16)
    save(project, source, ids=ids, mask=(ids % 16 < 12).astype(np.int64))
    overrides = {"k": {"symmetric": True}, "Q": {"bits": 8}}
    encodings = {"calibration": "calib.npz", "precision": "w4a16", "block_size": 32, "overrides": overrides}
    project.spec(encodings=encodings, gates={"min_sqnr_db": 15}).run().ok()
    assert project.checks("convert")["operand-narrowed"]["subjects"] == ["matmul_v", "n"]


@pytest.mark.slow
def test_a_product_of_a_float_and_an_integer_operand_runs_in_float_and_says_so(project):
    save(project, model(PRODUCT))
    encodings = {"calibration": "calib.npz", "overrides": {"a": {"float": True}}}
    project.spec(encodings=encodings, gates={"max_lsb": 1}).run().ok()
    assert "b from 8 bits to float at matmul_y" in project.checks("convert")["conversions"]["message"]
