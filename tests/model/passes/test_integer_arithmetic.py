import numpy as np
import onnx
import pytest

from tests.support.onnx_text import prepared_text

COUNTS = np.array([-7, -6, -1, 0, 1, 5, 6, 7])


def computed(steps, kind):
    text = f"(int64[8] n, float[8] x) => ({kind}[8] y) {{ f = Cast<to=1>(n)  {steps} }}"
    lowest = np.float32([0, -3.4e38] * 4)
    return prepared_text(text, three=3.0, half=0.5, zero=0.0, lowest=lowest, axis=np.array(0))


@pytest.mark.parametrize(
    ("steps", "kind"),
    [
        ("c = CumSum(f, axis)  m = Mul(c, f)  y = Cast<to=7>(m)", "int64"),
        ("q = Div(f, three)  r = Floor(q)  y = Cast<to=6>(r)", "int32"),
        ("q = Div(f, three)  y = Cast<to=7>(q)", "int64"),
        ("d = Sub(f, three)  y = Less(d, three)", "bool"),
        ("s = Add(lowest, f)  y = Equal(s, zero)", "bool"),
    ],
)
def test_whole_numbers_never_pass_through_float(steps, kind):
    result = computed(steps, kind).assert_fired("integer_arithmetic", n=COUNTS)
    types = {value.type.tensor_type.elem_type for value in result.model.graph.value_info}
    assert onnx.TensorProto.FLOAT not in types and "f" in result.evidence["dropped"]


@pytest.mark.parametrize("step", ["Mul(f, half)", "Add(f, x)", "Div(three, f)", "Div(f, three)", "Exp(f)"])
def test_fractions_stay_in_float(step):
    computed(f"r = {step}  y = Cast<to=9>(r)", "bool").assert_abstained("integer_arithmetic")
