"""The model gate names every blocker at once, and the YAML in its findings gets past them."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from htpflow.engine.task import Made
from htpflow.model.prepare import prepare
from htpflow.spec.load import load_specs
from htpflow.stages.model import Model
from tests.support.onnx_text import model_of
from tests.support.project import Project

WEIGHTS = {"w1": (6, 6, 3, 3), "w2": (6, 6, 3, 3), "small": (6, 6, 1, 1), "k": np.array([2]), "half": 0.5}
# Without its slow integer form, TopK has only an fp16 kernel.
MODEL = {"path": "model.onnx", "rewrites": {"integer_top_k": False}}
WEIGHTS["six"] = np.array([2, 3, 2, 3, 2, 3])
NO_FP16 = ["SM8650", "QCS6490"]


def net(body, outputs="y", inputs="float[1,6,6,6] x", **weights):
    body = body.replace("Same(", "Conv<pads=[1,1,1,1]>(")
    return model_of(f"({inputs}) => ({outputs}) {{ {body} }}", **WEIGHTS, **weights)


@pytest.fixture
def failures(tmp_path):
    """The failed checks of a model, by id, under a calibrated spec with these sections."""

    def judge(model, **sections):
        with contextlib.chdir(tmp_path):
            Project(tmp_path).spec(**{"model": MODEL} | sections)
            [pipeline] = load_specs([Path("net.yaml")])
            Path("source").mkdir(exist_ok=True)
            Path("source/model.onnx").write_bytes(model.SerializeToString())
            stage, cpu = Model(pipeline), pipeline.cpu
            evidence = prepare(dims={}, **stage.passes(), before=cpu.before, after=cpu.after, label="net")
        return {check.id: check for check in stage.check(Made({}, evidence)) if check.status == "fail"}

    return judge


@pytest.fixture
def advice(failures):
    """All the YAML that the findings give. It is tried: with it, none is left."""

    def applied(model, **sections):
        found = failures(model, **sections).values()
        given = {}
        for check in found:
            given |= yaml.safe_load(re.findall(r"set `(.*)`$", check.message)[0])
        assert found
        assert failures(model, **sections | given) == {}
        return given

    return applied


def test_no_blocker_hides_another(failures):
    model = net(
        """a = Same(x, w1)  [find] i = NonZero(a)  [bits] y = BitwiseNot(i)  [det] d = Det(a)
        [top] v, j = TopK(a, k)  [draw] n = RandomNormalLike(a)  [odd] o = local.Odd(a)
        [text] t = Cast<to=8>(a)""",
        "y, d, v, n, o, t",
    )
    found = failures(model)
    assert {id: check.subjects for id, check in found.items()} == {
        "static-shapes": ("i",),
        "has-kernel": ("bits", "det", "text"),
        "integer-kernel": ("top",),
        "random-ops": ("draw",),
        "standard-ops": ("odd",),
    }
    assert "det (Det): float32[1,6,6,6] -> float32[1,6]" in found["has-kernel"].message
    assert "bits (BitwiseNot): int64[4,?] -> int64[4,?]" in found["has-kernel"].message
    assert not any("cpu:" in check.message for check in found.values()), "the CPU cannot run Odd either"


def test_what_a_pass_would_rewrite_at_a_known_shape_is_not_blamed(failures):
    model = net(
        "a = Relu(x)  i = NonZero(a)  f = Cast<to=1>(i)  e = Asin(f)  s = Shape(e)  y = ReduceProd(s)"
    )
    assert list(failures(model)) == ["static-shapes"]


def test_repeated_layers_are_named_once(failures):
    body = " ".join(f'["/blocks.{n}/Det"] d{n} = Det(x)' for n in range(3))
    check = failures(net(f'{body} ["/head/Det"] y = Det(x)', "d0, d1, d2, y"))["has-kernel"]
    assert len(check.subjects) == 4
    assert re.findall(r"in module ([\w.]+)\)[^;]*?(2 more like it|\. )", check.message) == [
        ("blocks.0", "2 more like it"),
        ("head", ". "),
    ]


@pytest.mark.parametrize(
    ("body", "cpu"),
    [
        ("a = Same(x, w1)  b = Relu(a)  y = Det(b)", {"after": ["b"]}),
        ("d = Det(x)  u = Unsqueeze(d, k)  a = Add(x, u)  y = Same(a, w1)", {"before": ["d"]}),
        (
            "d = Det(x)  u = Unsqueeze(d, k)  a = Add(x, u)  b = Same(a, w1)  y = Det(b)",
            {"before": ["d"], "after": ["b"]},
        ),
        # Under `after`, a would take the large layer to the CPU too.
        (
            "a = Conv(x, small)  d = Det(a)  b = Same(a, w1)  e = Unsqueeze(d, k)  y = Add(b, e)",
            {"before": ["d"]},
        ),
        # The passes replace Asin and Dropout, so the cut cannot name what they write.
        ("a = Same(x, w1)  s = Asin(a)  p = Dropout(s)  y = Det(p)", {"after": ["p"]}),
        # No tensor of rank 6 may pass the cut, though a pass lowers the Reshape that makes it.
        ("a = Same(x, w1)  b = Reshape(a, six)  y = Softmax<axis=1>(b)", {"after": ["a"]}),
        ("n = RandomNormal<shape=[6]>()  a = Add(x, n)  y = Same(a, w1)", {"before": ["n"]}),
    ],
)
def test_the_cheapest_cut_is_advised(advice, body, cpu):
    assert advice(net(body)) == {"cpu": cpu}


def test_a_detector_is_cut_at_its_last_layers(advice):
    model = net(
        """a = Same(x, w1)  box = Same(a, w2)  raw = Same(a, w2)  "cls: #1" = Relu(raw)
        size = Exp(box)  score = Sigmoid("cls: #1")  keep = Greater(score, half)  i = NonZero(keep)
        t = Transpose(i)  y = GatherND(score, t)  z = GatherND(size, t)""",
        "y, z",
    )
    assert advice(model) == {"cpu": {"after": ["box", "cls: #1"]}}


def test_the_advice_keeps_the_specs_own_cut(advice):
    model = net("p = Neg(x)  a = Same(p, w1)  y = Det(a)")
    assert advice(model, cpu={"before": ["p"]}) == {"cpu": {"before": ["p"], "after": ["a"]}}


def test_an_if_and_a_computed_slice_get_a_cut(advice):
    model = net(
        """a = Same(x, w1)  e = Add(s, k)  z = Slice(a, s, e, k)
        y = If(c) <then_branch = t () => (float[1,6,6,6] p) { p = Relu(a) },
                   else_branch = e () => (float[1,6,6,6] q) { q = Neg(a) }>""",
        "y, float[1,6,2,6] z",
        "float[1,6,6,6] x, bool c, int64[1] s",
    )
    assert set(advice(model)["cpu"]["after"]) <= {"a", "c", "e"}


TOP_K = "a = Same(x, w1)  [top] y, i = TopK(a, k)"


def test_an_fp16_kernel_needs_leave_or_a_cut(advice):
    assert advice(net(TOP_K), gates={"allow_float": ["Conv_a"]}) == {
        "gates": {"allow_float": ["Conv_a", "top"]}
    }
    assert advice(net(TOP_K), targets=NO_FP16, gates={"allow_float": ["top"]}) == {"cpu": {"after": ["a"]}}


def test_allow_float_leaves_out_what_the_cut_takes(advice):
    model = net("[first] v, j = TopK(x, k)  a = Conv(v, small)  [top] t, i = TopK(a, k)  y = NonZero(t)")
    assert advice(model) == {"cpu": {"after": ["a"]}, "gates": {"allow_float": ["first"]}}


@pytest.mark.parametrize(
    "encodings",
    [
        {"precision": "fp16"},
        {"calibration": "calib.npz", "overrides": {"[ay]": {"float": True}}},
        {"calibration": "calib.npz", "file": "it may say float.json"},
    ],
)
def test_an_fp16_kernel_passes_where_the_spec_may_ask_for_float(failures, encodings):
    assert failures(net(TOP_K), encodings=encodings) == {}


def test_a_failing_gate_foresees_the_targets(failures):
    spec = {"encodings": {"precision": "fp16"}, "targets": NO_FP16}
    assert failures(net("y = Same(x, w1)"), **spec) == {}, "the encodings stage has this check"
    assert failures(net("a = Same(x, w1)  y = Det(a)"), **spec)["target-support"].subjects == ("QCS6490",)


def test_layers_at_a_length_that_depends_on_the_data_give_one_finding(failures):
    model = net(
        """a = Conv(x, small)  d = Det(a)  total = ReduceSum<keepdims=0>(d)
        [length] r = Range(half, total, half)  u = Unsqueeze(r, axes)  e = Mul(u, column)
        [draw] n = RandomNormalLike(e)  y = Same(n, w1)""",
        axes=np.array([0, 1, 2]),
        column=(1, 6, 6, 1),
    )
    [check] = failures(model).values()
    assert (check.id, check.subjects) == ("static-shapes", ("r", "draw"))
    assert "No cut helps" in check.message
    assert "1 node (Det)" in check.message
    assert "cpu:" not in check.message
