import subprocess
import sys

import pytest
import yaml

from htpflow import passes
from htpflow.model.passes.driver import MAX_ROUNDS
from htpflow.model.passes.rule import Rule, any_node, constant, shape
from tests.support.onnx_text import model_of, prepared, prepared_text
from tests.support.project import ROOT


class Softsign(Rule):
    def patterns(self):
        return any_node("Softsign")

    def rewrite(self, op, node):
        [x] = node.inputs
        return [op.Div(x, op.Sum(op.Abs(x), op.Neg(-1.0)))]


class SumOfAbs(Rule):
    """Needs a shape and a constant that only settling after Softsign gives."""

    def patterns(self):
        return [lambda op, x, c: op.Sum(op.Abs(x, _outputs=["size"]), c)]

    def rewrite(self, op, node, x, c, size):
        return [op.Add(op.reshape(op.Abs(x), shape(size)), constant(c))]


class Restless(Rule):
    def patterns(self):
        return [lambda op, x: op.Relu(x)]

    def rewrite(self, op, node, x):
        return []


class WrongSum(Rule):
    def patterns(self):
        return any_node("Sum")

    def rewrite(self, op, node):
        return [op.Sub(*node.inputs)]


class InvalidExp(Rule):
    def patterns(self):
        return any_node("Exp")

    def rewrite(self, op, node):
        return [op.reshape(node.inputs[0], [7])]


class Swish(Rule):
    def patterns(self):
        return any_node("HardSwish")

    def rewrite(self, op, node):
        return [op.Mul(*node.inputs, op.HardSigmoid(*node.inputs, alpha=1 / 6))]


@pytest.fixture
def table():
    original = list(passes.PASSES)

    def use(*rules):
        passes.PASSES[:] = [
            passes.Pass(each.__name__, "import", module=f"{__name__}:{each.__name__}") for each in rules
        ]

    yield use
    passes.PASSES[:] = original


def test_a_pass_sees_the_shapes_and_constants_that_a_later_row_wrote(table):
    table(SumOfAbs, Softsign)
    result = prepared_text("(float[2,3] x) => (float[2,3] y) { y = Softsign(x) }")
    assert result.evidence["rewrites"] == {"Softsign": 1, "SumOfAbs": 1}
    assert result.ops == ["Abs", "Reshape", "Add", "Div"]
    result.assert_equal_to_source()


def test_a_pass_that_always_fires_comes_to_an_end(table):
    table(Restless)
    result = prepared_text("(float[2] x) => (float[2] y) { y = Relu(x) }")
    assert result.evidence["rewrites"] == {"Restless": MAX_ROUNDS}


@pytest.mark.parametrize("faulty", [["WrongSum"], ["InvalidExp"], ["WrongSum", "InvalidExp"]])
def test_the_passes_at_fault_are_named_with_a_switch_that_works(table, faulty):
    """Softsign feeds WrongSum, and Swish fires after it. Neither is blamed."""
    table(Softsign, WrongSum, Swish, InvalidExp)
    model = model_of("(float[2,3] x) => (float[2,3] y) { a = Softsign(x)  b = HardSwish(a)  y = Exp(b) }")
    checks = prepared(model, **{name: name in faulty for name in ("WrongSum", "InvalidExp")}).checks
    assert (checks["model-valid"].status, checks["equal-to-source"].status) == ("pass", "fail")
    switches = yaml.safe_load(checks["equal-to-source"].message.split("`")[1])["rewrites"]
    assert list(switches) == faulty
    mended = prepared(model, **{"WrongSum": False, "InvalidExp": False} | switches)
    assert mended.checks["equal-to-source"].status == "pass"


def test_a_contrib_node_of_the_wrong_size_is_the_models_fault():
    checks = prepared_text("(float[2,3] x) => (float[2,3] y) { y = ms.BiasGelu(x, b) }", b=(5,)).checks
    assert (checks["model-valid"].status, checks["equal-to-source"].status) == ("fail", "skip")


def test_operands_keep_their_order():
    text = "(float[2] x) => (float[2] y) { a = Mul(c, x)  b = Dropout(a)  y = Add(c, b) }"
    assert [node.input for node in prepared(model_of(text, c=(2,))).model.graph.node] == [
        ["c", "x"],
        ["c", "a"],
    ]


def test_onnxscript_is_imported_only_where_a_pattern_of_several_nodes_can_match():
    code = """if True:
        import sys
        from tests.support.onnx_text import prepared_text
        for body, needed in (
            ("a = Mul(x, x)  b = Dropout(a)  y = Add(b, x)", False),
            ("a = HardSigmoid(x)  y = Mul(x, a)", True),
        ):
            prepared_text("(float[2] x) => (float[2] y) {%s}" % body)
            assert ("onnxscript" in sys.modules) == needed, body"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
