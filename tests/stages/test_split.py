"""A model in parts: what each part holds, what is held equal across the cuts, and what rebuilds."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from htpflow.engine.task import Made
from htpflow.errors import SpecError
from htpflow.model.runtime import open_session
from htpflow.spec.pipeline import Gates
from htpflow.stages.checks.split import cuts_match, fits_context
from htpflow.stages.convert import Convert
from htpflow.stages.split import Split
from tests.support.bench import pipeline
from tests.support.project import Project
from tests.support.quantizing import Build, conv_net, model, save, validate
from tests.support.small import copy_of

PARTS = [f"part{number}" for number in range(1, 9)]
PINNED = {"ranges": "net.ranges.json"}
ESTIMATED = {"split": {"parts": 8}, "profile": {"route": "hextimate", "soc": "SA8255"}}


def layers(count=8):
    steps = " ".join(f"c{n} = Conv(t{n}, w{n})  t{n + 1} = Relu(c{n})" for n in range(count))
    weights = {f"w{n}": (32, 32, 1, 1) for n in range(count)}
    return model(f"(float[1,32,4,4] t0) => (float[1,32,4,4] t{count}) {{ {steps} }}", **weights)


def split_of(build):
    return Split(build.pipeline, graph=build.pipeline.graphs[0])


def entries(build, part):
    document = json.loads(build.bytes(split_of(build), f"{part}/quantization_overrides.json"))
    validate("quantization_overrides", document)
    return {each["name"]: each for each in document["activation_encodings"] + document["param_encodings"]}


def oracle(build, native):
    """The QDQ models of all the parts in turn."""
    tensors = {}
    for part in build.pipeline.parts:
        stage = Convert(build.pipeline, graph=build.pipeline.graphs[0], part=part)
        session = open_session(onnx.load_from_string(build.bytes(stage, "model_encoded.onnx")))
        results = session.run(
            None, {each.name: tensors.get(each.name, native) for each in session.get_inputs()}
        )
        tensors |= zip((each.name for each in session.get_outputs()), results, strict=True)
    return results[0]


@pytest.fixture(scope="module")
def _eight_parts(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("parts"))
    save(project, layers())
    project.spec().htpflow("freeze", "net.yaml").ok()
    project.spec(encodings=PINNED, **ESTIMATED).run().ok()
    return project


@pytest.fixture
def eight_parts(_eight_parts, tmp_path):
    return copy_of(_eight_parts, tmp_path / "project")


def assert_only_rebuilds(project, part):
    def folders():
        stages = ("split", "convert", "quantize", "context", "profile")
        paths = (path for stage in stages for path in (project.build / stage).rglob("*") if path.is_file())
        return {path: path.read_bytes() for path in paths if set(path.parts) & set(PARTS) - {part}}

    before, outcome = folders(), project.run().ok()
    own = {name for name in outcome.tasks if name.endswith(part)}
    others = {name for name in outcome.tasks if ":part" in name} - own
    assert {name.partition(":")[0] for name in own} == {"convert", "quantize", "context", "profile"}
    assert own <= outcome.ran
    assert len(others) == 4 * 7
    assert others <= outcome.having("fresh")
    assert folders() == before


@pytest.mark.slow
@pytest.mark.xdist_group("parts")
def test_one_override_rebuilds_one_part_and_slices_no_model(eight_parts):
    eight_parts.run().ok()
    records = eight_parts / ".htpflow/v1/records"
    known = set(records.iterdir())
    eight_parts.spec(encodings={**PINNED, "overrides": {"w4": {"bits": 4}}}, **ESTIMATED)
    assert_only_rebuilds(eight_parts, "part5")
    assert not any(b"/model.onnx" in path.read_bytes() for path in set(records.iterdir()) - known)


@pytest.mark.slow
@pytest.mark.xdist_group("parts")
def test_one_edited_weight_rebuilds_one_part(eight_parts):
    eight_parts.run().ok()
    edited = layers()
    weight = edited.graph.initializer[2]
    weight.raw_data = (onnx.numpy_helper.to_array(weight) * np.float32(1.02)).tobytes()
    onnx.save(edited, eight_parts / "model.onnx")
    assert_only_rebuilds(eight_parts, "part3")


@pytest.mark.slow
@pytest.mark.xdist_group("parts")
def test_verify_chains_the_parts_and_the_profile_adds_them_up(_eight_parts):
    checks = _eight_parts.checks("verify:SM8650")
    assert checks["sqnr"]["data"]["sqnr_db"] > 20
    assert checks["cuts-match"]["subjects"] == [f"t{n}" for n in range(1, 8)]
    cycles = [_eight_parts.json(f"profile/SA8255/{part}/profile.json")["total"]["cycles"] for part in PARTS]
    assert _eight_parts.json("profile/SA8255/profile.json")["total"]["cycles"] == sum(cycles) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "sections", [{}, {"encodings": {"precision": "fp16"}}, {"io": {"dtype": "float"}}], ids=str
)
def test_indices_flags_and_an_output_cross_a_cut_on_the_emulator(project, sections):
    text = """(float[4,32] x, int64[4] ids, float[4] unread) => (float[4,32] a, float[4,32] y) {
        a = MatMul(x, v)  rows = Cast<to=6>(ids)  flags = Greater(x, zero)
        b = MatMul(a, w)  c = Gather(b, rows)  y = Where(flags, c, x)
    }"""
    x = np.random.default_rng(0).choice(np.float32([-1, -0.5, 0.5, 1]), (4, 4, 32))
    source = model(text, v=(32, 32), w=(32, 32), zero=np.float32(0))
    save(project, source, x=x, ids=np.tile([3, 1, 0, 0], (4, 1)))
    project.spec(split={"at": [["a", "rows", "flags"]]}, **sections).run("--stage", "verify").ok()
    checks = project.checks("verify:SM8650")
    assert set(checks["cuts-match"]["subjects"]) == {"a", "rows", "flags"}
    assert checks["sqnr"]["data"]["sqnr_db"] > 30


def test_a_part_has_its_own_encodings_and_no_others(project):
    save(project, layers(4))
    build = Build(project, split={"at": ["t1", "t3"]})
    assert list(entries(build, "part2")) == ["t1", "c1", "t2", "c2", "t3", "w1", "w2"]
    assert all(entry == build.entries[name] for name, entry in entries(build, "part2").items())
    check = build.checks(split_of(build))["cuts-match"]
    assert (check.status, check.subjects) == ("pass", ("t1", "t3"))


@pytest.mark.parametrize("cut", ["c", "r", "f"])
@pytest.mark.parametrize("io", [None, {"layout": "channel_last"}])
def test_the_parts_compute_exactly_what_the_whole_does(project, cut, io):
    save(project, conv_net())
    whole, parts = Build(project, io=io), Build(project, io=io, split={"at": [cut]})
    native = np.random.default_rng(0).integers(0, 256, whole.facts["io"]["inputs"][0]["shape"], np.uint8)
    np.testing.assert_array_equal(oracle(parts, native), oracle(whole, native))


@pytest.mark.parametrize("split", [{"parts": 2}, {"at": ["a"]}, {"at": ["aq"]}, {"at": ["ad"]}])
def test_a_qdq_model_keeps_its_encodings_wherever_it_is_cut(project, split):
    random = np.random.default_rng(0)
    source = model(
        """(float[1,8] x) => (float[1,8] y) {
            xq = QuantizeLinear(x, s, z)  xd = DequantizeLinear(xq, s, z)
            v = DequantizeLinear(v_q, ws)  a = MatMul(xd, v)
            aq = QuantizeLinear(a, t, z)  ad = DequantizeLinear(aq, t, z)
            w = DequantizeLinear(w_q, ws)  b = MatMul(ad, w)
            bq = QuantizeLinear(b, s, z)  y = DequantizeLinear(bq, s, z)
        }""",
        **{name: random.integers(-127, 128, (8, 8), np.int8) for name in ("v_q", "w_q")},
        s=np.float32(0.05),
        t=np.float32(0.08),
        ws=np.float32(0.003),
        z=np.uint8(120),
    )
    onnx.save(source, project / "model.onnx")
    whole, parts = Build(project, encodings=None), Build(project, encodings=None, split=split)
    native = random.integers(0, 256, (1, 8), np.uint8)
    np.testing.assert_array_equal(oracle(parts, native), oracle(whole, native))
    assert parts.checks(split_of(parts))["cuts-match"].status == "pass"
    assert parts.made(split_of(parts)).evidence["parts"]["part2"]["io"]["inputs"][0]["dtype"] == "uint8"


@pytest.mark.parametrize(
    "change", [{"scale": 0.25}, {"offset": -1}, {"dtype": "uint8"}, {"shape": [1, 64, 1]}, {"scale": None}]
)
def test_a_tensor_that_changes_across_a_cut_fails(change):
    hidden = {"name": "hidden", "dtype": "uint16", "shape": [1, 1, 64], "scale": 0.5, "offset": -32768}
    ends = [([], [hidden]), ([hidden], []), ([hidden | change], [])]
    check = cuts_match({p: {"inputs": i, "outputs": o} for p, (i, o) in zip(PARTS, ends, strict=False)})
    assert (check.status, check.subjects) == ("fail", ("hidden",))
    assert (
        "leaves part1 as uint16 [1, 1, 64] with scale 0.5, offset -32768, but enters part3" in check.message
    )


@pytest.mark.parametrize(
    ("split", "message"),
    [({"at": ["t22"]}, r"net.yaml:\d+: split.at: .*Did you mean 't2'"), ({"parts": 9}, "allow 8 parts")],
)
def test_a_bad_split_names_its_line(project, split, message):
    save(project, layers())
    build = Build(project, split=split)
    with pytest.raises(SpecError, match=message):
        build.made(split_of(build))


def test_an_output_that_no_node_computes_is_refused(project):
    text = "(float[1,4] x) => (float[1,4] y, float[4,4] w) { a = MatMul(x, v)  y = MatMul(a, w) }"
    save(project, model(text, v=(4, 4), w=(4, 4)))
    build = Build(project, split={"at": ["a"]})
    with pytest.raises(SpecError, match="no node computes w"):
        build.made(split_of(build))


def test_the_suggested_split_fits(project):
    save(project, layers())
    gates = {"max_context_mb": 0.003}
    whole = Build(project, gates=gates)
    check = whole.checks(whole.encodings)["fits-context"]
    assert (check.status, check.data) == ("warn", {"bytes": 8 * 32 * 32, "suggested_parts": 4})
    too_few, enough = (Build(project, gates=gates, split={"parts": count}) for count in (2, 4))
    assert too_few.checks(split_of(too_few))["fits-context"].subjects == ("part1", "part2")
    assert enough.checks(split_of(enough))["fits-context"].status == "pass"


def test_a_model_too_large_for_any_context_stops_before_it_compiles(project):
    save(project, layers(1))
    build = Build(project)
    made = build.made(build.encodings)
    assert build.checks(build.encodings)["fits-context"].status == "pass"
    huge = Made(made.files, {**made.evidence, "weight_bytes": 6_000_000_000})
    (check,) = (each for each in build.encodings.check(huge) if each.status == "fail")
    assert "`split: {parts: 4}`" in check.message
    allowed = replace(pipeline(), gates=Gates(max_context_mb=7000))
    assert fits_context({"": 6_000_000_000}, allowed).status == "pass"
