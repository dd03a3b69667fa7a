import numpy as np
import onnx
import pytest

from htpflow.errors import InputError
from htpflow.stages.model import Model
from tests.support.quantizing import Build, conv_net, entry, model, save, save_encodings

ACTIVATIONS = [entry("x"), entry("r", offset=0), entry("y")]
WEIGHTS = [entry("W", [0.01] * 8, 0, is_sym=True, axis=0), entry("V", 0.01, is_sym=True)]


def calibrated(project, source=None, targets=("SM8650",), **options):
    save(project, source or conv_net())
    return Build(project, encodings={"calibration": "calib.npz", **options}, targets=list(targets))


def from_file(project, activations=ACTIVATIONS, weights=WEIGHTS, source=None, **options):
    save(project, source or conv_net())
    return Build(project, encodings=save_encodings(project, activations, weights) | options)


def verdict(build, check_id):
    return build.checks(build.encodings)[check_id]


def widths(build):
    return {name: each["bw"] if each["dtype"] == "INT" else "float" for name, each in build.entries.items()}


@pytest.mark.parametrize(
    ("precision", "w", "a"), [("w8a8", 8, 8), ("w4a16", 4, 16), ("fp16", "float", "float")]
)
def test_a_precision_sets_every_tensor_but_the_bias(project, precision, w, a):
    build = calibrated(project, precision=precision)
    assert widths(build) == dict.fromkeys("xcrfy", a) | dict.fromkeys("WV", w)
    assert {check.status for check in build.checks(build.encodings).values()} == {"pass"}


def test_a_relus_input_and_moved_data_share_its_encoding(project):
    entries = calibrated(project).entries
    assert entries["c"] | {"name": "r"} == entries["r"] == entries["f"] | {"name": "r"}
    assert entries["r"]["offset"] == [0]


def test_a_weights_channels_follow_its_op(project):
    text = """(float[1,2,1,1] x) => (float[1,6] y) {
        t = ConvTranspose(x, A)  f = Flatten(t)  g = Gemm<transB=1>(f, B)  h = Gemm(g, C)  y = MatMul(h, D)
    }"""
    source = model(text, A=(2, 3, 1, 1), B=(4, 3), C=(4, 5), D=(5, 6))
    assert [len(calibrated(project, source).entries[name]["scale"]) for name in "ABCD"] == [3, 4, 5, 6]
    assert len(calibrated(project, source, granularity="per_tensor").entries["D"]["scale"]) == 1


def test_a_transformers_tables_norms_and_constants_are_unsigned(project):
    text = """(int64[1,4] ids) => (float[1,4,8] y) {
        e = Gather(table, ids)  n = LayerNormalization(e, gain, shift)  y = Mul(n, k)
    }"""
    source = model(text, table=(9, 8), gain=(8,), shift=(8,), k=np.float32(3))
    save(project, source, ids=np.arange(4).reshape(1, 1, 4))
    build = Build(project, encodings={"calibration": "calib.npz", "precision": "w8a16"})
    assert widths(build) == dict.fromkeys(["e", "n", "y", "table", "k"], 16) | {"gain": 8}
    assert not any(each["is_sym"] for each in build.entries.values())
    assert build.entries["e"]["scale"] == build.entries["table"]["scale"]


def test_what_an_exporter_leaves_out_on_purpose_is_no_gap(project):
    checks = (build := from_file(project)).checks(build.encodings)
    assert {check.status for check in checks.values()} == {"pass"}
    assert checks["encoding-coverage"].data == {"expected": 7, "present": 7, "missing": 0, "given": 5}


def test_a_product_that_an_exporter_fused_with_its_bias_is_no_gap(project):
    source = model(
        "(float[1,2,8] x) => (float[1,2,4] y) { p = MatMul(x, V)  y = Add(p, b) }", V=(8, 4), b=(4,)
    )
    assert widths(from_file(project, [entry("x"), entry("y")], WEIGHTS[1:], source)).keys() == set("xpyVb")


@pytest.mark.parametrize(("gap", "named"), [("x", {"x"}), ("r", {"c", "r", "f"}), ("y", {"y"}), ("W", {"W"})])
def test_a_real_gap_fails_by_name_unless_calibration_fills_it(project, gap, named):
    kept = [[each for each in section if each["name"] != gap] for section in (ACTIVATIONS, WEIGHTS)]
    check = verdict(from_file(project, *kept), "encoding-coverage")
    assert (check.status, set(check.subjects)) == ("fail", named)
    filled = from_file(project, *kept, calibration="calib.npz")
    assert verdict(filled, "encoding-coverage").status == "pass"
    assert filled.entries["V"]["scale"] == [np.float32(0.01)]


def test_coverage_includes_every_graph_input(project):
    text = """(float[1,1,4,4] y, float[1,2,4,4] uv) => (float[1,8,4,4] o) {
        c = Concat<axis=1>(y, uv)  o = Conv(c, W)
    }"""
    build = from_file(project, [entry(name) for name in "yco"], WEIGHTS[:1], model(text, W=(8, 3, 1, 1)))
    assert verdict(build, "encoding-coverage").subjects == ("uv",)


def test_unknown_and_misfiled_names_fail(project):
    check = verdict(
        from_file(project, [*ACTIVATIONS[:2], entry("y_")], [*WEIGHTS, entry("y")]), "encoding-names"
    )
    assert (check.status, check.subjects) == ("fail", ("y_", "y"))
    assert "Did you mean 'y'?" in check.message
    assert "Move to activation_encodings" in check.message


def test_the_nearest_name_is_found_for_a_suffixed_typo(project):
    check = verdict(from_file(project, [*ACTIVATIONS, entry("y_typo")]), "encoding-names")
    assert "Did you mean 'y'?" in check.message


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (entry("W", [0.01] * 3, is_sym=True), "has 3 scales, but its shape .* needs 8"),
        (entry("W", [0.01] * 8, is_sym=True, axis=2), "needs 1 along axis 2"),
        (entry("W", [0.01] * 16, -8, 4, True, enc_type="PER_BLOCK", block_size=3), "needs 24 along axis 0"),
    ],
)
def test_scales_that_do_not_fit_their_weight_are_refused(project, weight, message):
    with pytest.raises(InputError, match=message):
        widths(from_file(project, weights=[weight, WEIGHTS[1]]))


def test_a_bias_overflow_fails_with_a_scale_that_is_safe(project):
    source = model("(float[1,2,2,2] x) => (float[1,2,2,2] y) { y = Conv(x, W, B) }",
                   W=np.full((2, 2, 1, 1), 1e-7, np.float32), B=np.float32([5, -4.5]))  # fmt: skip

    def with_scales(scales):
        build = from_file(project, [entry("x", 0.5), entry("y")], [entry("W", scales, is_sym=True)], source)
        return verdict(build, "bias-fits-int32")

    check = with_scales([7.8e-10] * 2)
    safe = check.data["nodes"]["conv_y"]["safe_scales"]
    assert (check.status, check.data["nodes"]["conv_y"]["channels"]) == ("fail", [0, 1])
    assert with_scales(safe).status == "pass"
    assert with_scales([0.97 * scale for scale in safe]).status == "fail"
    assert verdict(calibrated(project, source), "bias-fits-int32").status == "pass"


def test_a_weight_that_a_rewrite_changed_gets_new_scales_and_a_warning(project):
    text = (
        "(float[1,8,4,4] x) => (float[1,8,4,4] y) { c = Conv(x, W)  y = BatchNormalization(c, g, b, m, v) }"
    )
    source = model(text, W=(8, 8, 1, 1), g=(8,), b=(8,), m=(8,), v=np.ones(8, np.float32))
    build = from_file(
        project,
        [
            entry("x"),
            entry("c"),
            entry("y"),
        ],
        [WEIGHTS[0], entry("g")],
        source,
    )
    assert verdict(build, "rewritten-weights").status == "warn"
    assert verdict(build, "encoding-names").status == "pass"
    assert len(set(build.entries["W"]["scale"])) == 8


@pytest.mark.parametrize(("precision", "status"), [("w8a8", "pass"), ("w8a16", "warn")])
def test_a_precision_that_the_file_overrules_warns(project, precision, status):
    assert verdict(from_file(project, precision=precision), "precision-applied").status == status


def test_a_given_encoding_that_a_mask_rules_warns(project):
    check = verdict(from_file(project, [*ACTIVATIONS[:2], entry("y", 1e36, -255)]), "mask-encoding")
    assert (check.status, check.subjects) == ("warn", ("y",))


def test_an_exact_name_wins_over_a_glob_and_followers_follow(project):
    overrides = {"[WV]": {"bits": 4}, "V": {"bits": 8}, "f": {"bits": 16}}
    assert widths(calibrated(project, overrides=overrides)) == dict(x=8, c=16, r=16, f=16, y=8, W=4, V=8)  # noqa: C408


@pytest.mark.parametrize(
    ("rule", "scale", "offset"),
    [
        ({"range": [-1, 4.1]}, 0.02, -50),
        ({"range": [-1, 1.27], "symmetric": True}, 0.01, -128),
        ({"scale": 0.5, "offset": -300, "bits": 16}, 0.5, -300),
    ],
)
def test_an_override_states_an_encoding(project, rule, scale, offset):
    found = calibrated(project, overrides={"y": rule}).entries["y"]
    assert (found["scale"], found["offset"]) == ([np.float32(scale)], [offset])


@pytest.mark.parametrize("make", [calibrated, from_file])
def test_an_override_that_changes_nothing_gives_the_same_bytes(project, make):
    idle = {"W": {"bits": 8, "symmetric": True}, "[xcrf]": {"bits": 8}, "y": {"float": False}}
    builds = [make(project, overrides=overrides) for overrides in ({}, idle)]
    assert len({build.bytes(build.encodings, "quantization_overrides.json") for build in builds}) == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"w": {"bits": 4}}, r"net.yaml:\d+: the override 'w' matches no tensor.*Did you mean 'W'"),
        ({"B": {"bits": 8}}, "bias is always int32"),
        ({"conv_c": {"bits": 16}}, "That is a node. Its output is 'c'"),
        ({"[xy]": {"bits": 16}, "y*": {"bits": 8}}, "both match 'y' and disagree on bits"),
        ({"x": {"bits": 4}}, "only the weight"),
    ],
)
def test_an_override_that_cannot_apply_is_an_error(project, overrides, message):
    with pytest.raises(InputError, match=message):
        widths(calibrated(project, overrides=overrides))


@pytest.mark.parametrize(
    ("options", "refused"),
    [
        ({"precision": "fp16"}, ["SM8635"]),
        ({"overrides": {"c": {"float": True}}}, ["SM8635"]),
        ({"precision": "w8a16", "overrides": {"W": {"bits": 16}}}, ["SA8295"]),
        ({"precision": "w4a8", "block_size": 4}, ["SM8550", "SM8635", "SA8295"]),
        ({"precision": "w4a16", "block_size": 8}, ["SM8550", "SM8635", "SA8295"]),
        ({"precision": "w4a16", "block_size": 16}, []),
    ],
)
def test_each_target_is_checked_by_soc(project, options, refused):
    targets = ["SM8550", "SM8635", "SA8295"]
    check = verdict(calibrated(project, targets=targets, **options), "target-support")
    assert check.status == ("fail" if refused else "pass")
    assert [name for name in check.subjects if name in targets] == refused
    assert ("conv_c" in check.message) == bool(refused)


@pytest.mark.parametrize(("bits", "status"), [(16, "fail"), (8, "pass")])
def test_a_16_bit_layer_norm_weight_needs_v73(project, bits, status):
    source = model("(float[1,16,64] x) => (float[1,16,64] y) { y = LayerNormalization(x, g) }", g=(64,))
    build = calibrated(
        project, source, ["SM8550", "SA8295"], precision="w8a16", overrides={"g": {"bits": bits}}
    )
    check = verdict(build, "target-support")
    assert check.status == status
    assert all(word in check.message for word in ("layernormalization_y", "v73", "bits: 8")) == (bits == 16)


@pytest.mark.parametrize(
    ("granularity", "kind", "scales"), [("lpbq", "LPBQ", 4), ("per_block", "PER_BLOCK", 16)]
)
def test_block_scales_are_never_flattened(project, granularity, kind, scales):
    """The SDK takes block scales off the LPBQ grid as they are."""
    save(project, conv_net())
    blocks = {"calibration": "calib.npz", "precision": "w4a16", "granularity": granularity, "block_size": 32}
    found = Build(project, encodings=blocks, toolchain="sdk").entries
    assert (found["V"]["enc_type"], len(found["V"]["scale"])) == (kind, scales)
    assert found["W"]["enc_type"] == "PER_CHANNEL"


def test_pinned_ranges_give_the_same_encodings_and_warn_once_the_model_has_moved(project):
    first = calibrated(project)
    (project / "ranges.json").write_bytes(first.bytes(first.calibrate, "ranges.json"))
    assert calibrated(project, ranges="ranges.json").entries == first.entries
    weight = onnx.numpy_helper.to_array(conv_net().graph.initializer[2])
    noise = np.random.default_rng(2).standard_normal(weight.shape, np.float32) * weight.std()
    for share, subjects in ((0.005, ()), (0.3, ("V",))):
        source = conv_net(V=weight + share * noise)
        check = verdict(calibrated(project, source, ranges="ranges.json"), "pinned-ranges")
        assert (check.status, check.subjects) == ("warn" if subjects else "pass", subjects)
    source = model("(float[1,8,4,4] x) => (float[1,8,4,4] z) { z = Neg(x) }")
    assert "it lacks z" in verdict(calibrated(project, source, ranges="ranges.json"), "pinned-ranges").message


def test_all_graphs_and_both_ends_of_a_kv_cache_share_encodings(project):
    text = """(float[1,N,4] x, float[1,2,4] past_key_0) => (float[1,N,4] y, float[1,M,4] present_key_0) {
        y = Neg(x)  present_key_0 = Concat<axis=1>(past_key_0, y)
    }"""
    save(project, model(text), x=np.full((1, 1, 3, 4), 9.0), past_key_0=np.ones((1, 1, 2, 4)))
    np.savez(project / "decode.npz", x=np.full((1, 1, 1, 4), -2.0), past_key_0=np.ones((1, 1, 2, 4)))
    graphs = {
        "prefill": {"dims": {"N": 3}, "calibration": "calib.npz"},
        "decode": {"dims": {"N": 1}, "calibration": "decode.npz"},
    }

    def with_cache(**options):
        build = Build(project, graphs=graphs, encodings=options)
        build.made(Model(build.pipeline, graph=build.pipeline.graphs[0])).evidence["kv"]["past_key_0"] = (
            "present_key_0"
        )
        return build

    build = with_cache()
    assert (
        build.entries["past_key_0"]["scale"]
        == build.entries["present_key_0"]["scale"]
        == [np.float32(11 / 255)]
    )
    assert verdict(build, "kv-encodings").status == "pass"
    apart = {"past_key_0": {"range": [0, 1]}, "present_key_0": {"range": [0, 2]}}
    assert verdict(with_cache(overrides=apart), "kv-encodings").status == "fail"


def test_a_float_model_with_no_way_to_quantize_it_is_an_error(project):
    save(project, conv_net())
    with pytest.raises(InputError, match="give calibration, file or ranges"):
        widths(Build(project, encodings=None))


@pytest.mark.slow
def test_a_run_says_what_changed_and_an_override_never_recalibrates(project):
    x = save(project, conv_net())["x"]

    def run(**options):
        return project.spec(encodings={"calibration": "calib.npz", **options}).run("--stage", "convert").ok()

    run()
    outcome = run(overrides={"V": {"bits": 4}})
    assert outcome.ran == {"encodings", "convert"}
    assert outcome.tasks["encodings"]["why"] == "encodings.overrides: V bits 8 -> 4"
    assert run(overrides={"V": {"bits": 4}, "x": {"bits": 8}}).ran == {"encodings"}
    assert run(precision="w8a16").ran == {"encodings", "convert"}
    np.savez(project / "calib.npz", x=x * 2)
    assert "calib.npz" in run().tasks["calibrate"]["why"]
