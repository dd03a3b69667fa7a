import numpy as np
import pytest

from tests.support.onnx_text import prepared_text


def guarded(steps, source="Softmax"):
    text = f"(float[2,4,4] x) => (float[2,4,4] y) {{ p = {source}(x)  {steps}  y = MatMul(w, x) }}"
    return prepared_text(text, zero=0.0, top=3e38, bottom=-np.inf, last=np.array([-1]))


@pytest.mark.parametrize(
    "steps",
    [
        "n = IsNaN(p)  w = Where(n, zero, p)",
        "n = IsNaN(p)  ok = Not(n)  w = Where(ok, p, zero)",
        "ok = Equal(p, p)  w = Where(ok, p, zero)",
        "o = MatMul(p, x)  n = IsNaN(o)  w = Where(n, zero, o)",
        """e = Equal(x, bottom)  i = Cast<to=7>(e)  m = ReduceMin(i, last)  n = Cast<to=9>(m)
           w = Where(n, zero, p)""",
        """n = IsNaN(p)  a = Where(n, zero, p)  i = IsInf(a)  g = Greater(a, zero)  both = And(i, g)
           w = Where(both, top, a)""",
    ],
)
def test_each_spelling_of_the_guard_goes(steps):
    result = guarded(steps).assert_fired("nan_guard", steps.count("Where"))
    assert set(result.ops) == {"Softmax", "Identity", "MatMul"}


def test_a_guard_on_anything_else_and_a_threshold_on_the_weights_stay():
    guarded("n = IsNaN(p)  w = Where(n, zero, p)", "Log").assert_abstained("nan_guard")
    guarded("n = Less(x, zero)  w = Where(n, zero, p)").assert_abstained("nan_guard")
