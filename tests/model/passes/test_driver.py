import subprocess
import sys

import pytest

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
