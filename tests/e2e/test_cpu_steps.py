"""A detector whose first and last steps run on the CPU, from its spec to a package that runs."""

import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import htpflow
from htpflow.errors import SpecError
from htpflow.model.runtime import open_session
from htpflow.model.sqnr import sqnr_db
from htpflow.stages.model import Model
from tests.support.project import ROOT, Project
from tests.support.quantizing import Build, model, save

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cpu_steps")]

CUTS = {"before": ["image"], "after": ["raw_boxes", "raw_scores"]}
RUN_SESSION = """
import numpy as np
with np.load("calib.npz") as data:
    results = session.run(None, {name: data[name][1] for name in data})
np.savez("got.npz", **{output.name: each for output, each in zip(session.get_outputs(), results)})
"""


def detector():
    return model(
        """(float[1,3,4,4] x, float[1] zoom) => (float[N,4] found, int64[N,3] picks, float[1,3,4,4] image) {
            image = Erf(x)
            c = Conv(image, W)  r = Relu(c)  raw_boxes = Conv(r, WB)  raw_scores = Conv(r, WS)
            flat = Reshape(raw_boxes, four)  turned = Transpose<perm=[0,2,1]>(flat)  boxes = Mul(turned, zoom)
            row = Reshape(raw_scores, one)  scores = Sigmoid(row)
            picks = NonMaxSuppression(boxes, scores, most, overlap, least)
            kept = Gather<axis=1>(picks, two)  all = Squeeze(boxes, zero)  found = Gather(all, kept)
        }""",
        W=(8, 3, 1, 1), WB=(4, 8, 1, 1), WS=(1, 8, 1, 1), four=[1, 4, 16], one=[1, 1, 16], most=[16], two=2,
        zero=[0], overlap=np.float32([0.5]), least=np.float32([0.5]),
    )  # fmt: skip


@pytest.fixture(scope="module")
def detected(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("detector"))
    data = save(project, detector(), zoom=np.full((4, 1), 640, np.float32))
    encodings = {"calibration": "calib.npz", "precision": "w8a16"}
    sections = {"cpu": CUTS, "split": 2, "io": {"layout": "channel_last"}, "verify": {"inputs": "calib.npz"}}
    project.spec(encodings=encodings, **sections).htpflow("package", "net.yaml", "--soc", "SM8650").ok()
    session = open_session(detector())
    return project, [session.run(None, {name: each[n] for name, each in data.items()}) for n in range(4)]


def test_verify_gives_the_whole_models_outputs_padded_to_one_shape(detected):
    project, expected = detected
    assert len({len(picks) for _, picks, _ in expected}) > 1
    with np.load(project.build / "verify/SM8650/outputs.npz") as outputs:
        for number, (found, picks, image) in enumerate(expected):
            assert np.array_equal(outputs["picks"][number, : len(picks)], picks)
            assert (outputs["picks"][number, len(picks) :] == -1).all()
            assert sqnr_db(found, outputs["found"][number, : len(picks)]) > 30
            assert np.array_equal(outputs["image"][number], image)
    checks = project.checks("verify:SM8650")
    assert set(checks["sqnr"]["data"]["outputs"]) == set(CUTS["after"])
    assert "sorts or selects" in checks["whole-model"]["message"]


def test_the_gate_and_the_report_say_what_runs_where(detected):
    project, _ = detected
    steps = project.checks("model")["cpu-steps"]["data"]["steps"]
    assert [(step["backend"], step["nodes"]) for step in steps] == [("CPU", 1), ("HTP", 4), ("CPU", 9)]
    assert "What runs where" in (project.build / "report.html").read_text()


def test_the_wrapper_runs_the_whole_model_on_the_emulator(detected):
    project, _ = detected
    [loading] = re.findall(
        r"```python\n(import onnxruntime .*?)```", (ROOT / "docs/packaging.md").read_text(), re.S
    )
    script = loading.replace("net-SM8550", "net-SM8650") + RUN_SESSION
    subprocess.run([sys.executable, "-c", script], cwd=project.folder, check=True, capture_output=True)
    assert {"cpu_before.onnx", "cpu_after.onnx"} < {
        path.name for path in (project / "dist/net-SM8650").iterdir()
    }
    with (
        np.load(project / "got.npz") as got,
        np.load(project.build / "verify/SM8650/outputs.npz") as verified,
    ):
        assert list(got) == ["found", "picks", "image"]
        for name in got:
            np.testing.assert_allclose(got[name], verified[name][1, : len(got[name])], rtol=1e-5)


@pytest.mark.parametrize("folder", ["build/net", "dist/net-SM8650"])
def test_load_runs_the_steps_and_both_parts(detected, folder):
    project, _ = detected
    with (
        np.load(project / "calib.npz") as data,
        np.load(project.build / "verify/SM8650/outputs.npz") as verified,
    ):
        for name, got in htpflow.load(project / folder)({name: data[name][1] for name in data}).items():
            assert np.array_equal(got, verified[name][1, : len(got)])


def test_a_step_that_magnifies_the_error_fails_the_whole_model(project):
    text = "(float[1,64] x) => (float[1,64] y) { a = MatMul(x, w)  b = Mul(a, often)  y = Sin(b) }"
    save(project, model(text, w=(64, 64), often=np.float32(300)))
    assert project.spec(cpu={"after": "a"}).run().code == 1
    checks = project.checks("verify:SM8650")
    assert (checks["sqnr"]["status"], checks["whole-model"]["status"]) == ("pass", "fail")


def prepared(project, source=None, **sections):
    onnx.save(source or detector(), project / "model.onnx")
    build = Build(project, **sections)
    return build.made(Model(build.pipeline, graph=build.pipeline.graphs[0])).evidence


def test_a_model_ends_at_the_named_outputs_without_the_inputs_that_they_do_not_need(project):
    evidence = prepared(project, model={"path": "model.onnx", "outputs": ["scores", "raw_boxes"]})
    assert [(each["name"], each["shape"]) for each in evidence["outputs"]] == [
        ("scores", [1, 1, 16]),
        ("raw_boxes", [1, 4, 4, 4]),
    ]
    assert [each["name"] for each in evidence["inputs"]] == ["x"]


@pytest.mark.parametrize("cuts", [{"before": "a", "after": "c"}, {"before": "ad", "after": "cq"}])
def test_a_qdq_model_keeps_its_encodings_at_a_cut(project, cuts):
    text = """(float[1,4] x) => (float[1,4] y) {
        a = Erf(x)  aq = QuantizeLinear(a, s)  ad = DequantizeLinear(aq, s)
        c = Relu(ad)  cq = QuantizeLinear(c, s)  cd = DequantizeLinear(cq, s)  y = Erf(cd) }"""
    steps = prepared(project, model(text, s=np.float32(0.01)), cpu=cuts)["cpu_steps"]
    assert [step["ops"] for step in steps.values()] == [{"Erf": 1}, {"Erf": 1}]


def test_a_qdq_tensor_that_the_first_step_reads_too_enters_htp_with_its_encoding(project):
    text = """(float[1,4] x) => (float[1,4] y) {
        xq = QuantizeLinear(x, s)  xd = DequantizeLinear(xq, s)  a = Erf(xd)
        aq = QuantizeLinear(a, s)  ad = DequantizeLinear(aq, s)
        c = Mul(ad, xd)  cq = QuantizeLinear(c, s)  y = DequantizeLinear(cq, s) }"""
    onnx.save(model(text, s=np.float32(0.01)), project / "model.onnx")
    build = Build(project, cpu={"before": "a"}, encodings={})
    assert build.checks(build.encodings)["encoding-coverage"].status == "pass"


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"cpu": {"after": "raw_box"}}, "cpu.after: no tensor is named 'raw_box'. Did you mean 'raw_boxes'"),
        ({"cpu": {"after": "found"}}, "no node reads found"),
        ({"cpu": {"before": "W"}}, "cpu.before: W is an input or a weight"),
        ({"cpu": {"before": "raw_boxes", "after": "c"}}, "would run both before and after HTP"),
        ({"cpu": {"before": "image", "after": "image"}}, "leave nothing for HTP"),
        ({"cpu": {"before": "picks"}}, "picks would enter HTP with a shape that is not known"),
        ({"model": {"path": "model.onnx", "outputs": "score"}}, "Did you mean 'scores'"),
    ],
)
def test_a_wrong_cut_is_refused_at_its_line(project, sections, message):
    with pytest.raises(SpecError, match=rf"net\.yaml:\d+: .*{message}"):
        prepared(project, **sections)


def test_an_override_of_a_tensor_on_the_cpu_is_told_so(project):
    save(project, detector())
    build = Build(project, cpu=CUTS, encodings={"precision": "fp16", "overrides": {"scores": {"bits": 16}}})
    with pytest.raises(SpecError, match="takes it off HTP"):
        build.made(build.encodings)


def test_ranges_that_were_pinned_before_a_cut_still_fit(project):
    save(project, model("(float[1,4] x) => (float[1,4] y) { a = Tanh(x)  y = Exp(a) }"))
    whole = Build(project)
    (project / "pinned.json").write_bytes(whole.bytes(whole.calibrate, "ranges.json"))
    build = Build(project, cpu={"after": "a"}, encodings={"ranges": "pinned.json"})
    assert {check.status for check in build.checks(build.encodings).values()} <= {"pass", "skip"}


def test_the_folding_in_a_cpu_step_is_compared_with_the_source(project, monkeypatch):
    text = "(float[1,4] x) => (float[1,4] y) { a = Relu(x)  k = Exp(w)  y = Mul(a, k) }"
    source, cut = model(text, w=(4,)), {"after": "a"}
    assert prepared(project, source, cpu=cut)["comparison"]["sqnr_db"] == {"y": 200}
    monkeypatch.setattr("htpflow.model.shapes.array_of", lambda tensor: -tensor.numpy())
    assert prepared(project, source, cpu=cut)["comparison"]["sqnr_db"]["y"] < 60
