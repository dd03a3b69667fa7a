"""The pass table and the op table take rows from outside the package, with nothing else to edit."""

import pytest

from htpflow import passes
from htpflow.errors import SpecError, ToolError
from htpflow.operators.op import Limit, Op, Tie
from htpflow.operators.table import OPS
from htpflow.passes import Pass
from htpflow.stages.model import Model
from tests.support.quantizing import Build, model, save

ROWS = [
    Pass("abs_as_max", "import", module="tests.support.outside_rule"),
    Pass("neg_as_mul", "htp", options={"factor": -1.0}, module="tests.support.outside_pass"),
    Pass("no_run", "htp", default=False, module="tests.support.project"),
]


@pytest.fixture
def build(project, monkeypatch):
    monkeypatch.setattr(passes, "PASSES", [*ROWS, *passes.PASSES])
    save(project, model("(float[2,8] x) => (float[2,8] y) { a = Abs(x)  y = Neg(a) }"))
    return lambda **switches: Build(project, model={"path": "model.onnx", "rewrites": switches})


def counts(build):
    stages = (Model(build.pipeline, graph=build.pipeline.graphs[0]), build.convert)
    return [build.checks(stage)["rewrites"].data["counts"] for stage in stages]


def test_a_pass_of_each_phase_fires_and_is_counted_and_checked(build):
    built = build()
    assert counts(built) == [{"abs_as_max": 1}, {"neg_as_mul": 2}]
    assert {node.op_type for node in built.qdq.graph.node} >= {"Max", "Mul"}
    assert built.checks(built.convert)["equal-to-source"].status == "pass"


@pytest.mark.parametrize(
    ("off", "expected", "kept"),
    [("abs_as_max", [{}, {"neg_as_mul": 1}], "Abs"), ("neg_as_mul", [{"abs_as_max": 1}, {}], "Neg")],
)
def test_each_switches_off(build, off, expected, kept):
    built = build(**{off: False})
    assert counts(built) == expected
    assert kept in {node.op_type for node in built.qdq.graph.node}


def test_an_option_reaches_the_pass_and_a_wrong_result_is_caught(build):
    built = build(abs_as_max=False, neg_as_mul={"factor": -0.5})
    check = built.checks(built.convert)["equal-to-source"]
    assert (check.status, check.subjects) == ("fail", ("neg_y",))
    assert "`neg_as_mul: false`" in check.message


def test_a_pass_that_breaks_is_named(build):
    with pytest.raises(ToolError, match=r"the pass no_run broke .* `no_run: false`"):
        _ = build(no_run=True).facts


@pytest.mark.parametrize(
    ("options", "message"),
    [({"by": 2}, "no option 'by'. It takes factor"), ({"factor": "one"}, "like -1.0, not 'one'")],
)
def test_a_wrong_option_is_refused(build, options, message):
    with pytest.raises(SpecError, match=message):
        _ = build(neg_as_mul=options).facts


def test_an_op_row_decides_encodings_and_support(project, monkeypatch):
    save(project, model("(float[2,8] x) => (float[2,8] y) { y = Abs(x) }"))
    before = Build(project)
    assert before.entries["y"]["offset"] != before.entries["x"]["offset"]
    assert before.checks(before.encodings)["target-support"].status == "pass"

    narrow = Limit(
        "narrow", lambda form: form.inputs[0] if form.bits == 8 else None, "it is narrow", "Widen."
    )
    monkeypatch.setitem(OPS, "Abs", Op(tie=Tie.MOVES, limits=(narrow,)))
    after = Build(project)
    assert after.entries["y"]["offset"] == after.entries["x"]["offset"]
    check = after.checks(after.encodings)["target-support"]
    assert check.message.endswith("cannot run abs_y (x): it is narrow. Widen.")
