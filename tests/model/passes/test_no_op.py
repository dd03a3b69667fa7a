import numpy as np
import pytest

from tests.support.onnx_text import prepared_text

CONSTANTS = {
    "zeros": np.zeros(3, np.float32),
    "wide_zeros": np.zeros((2, 2, 3), np.float32),
    "nearly": np.float32([0, 0, 1e-9]),
    "one": 1.0,
    "none": np.zeros((0, 3), np.float32),
    "yes": np.array([True]),
    "no": np.array(False),
    "mixed": np.array([True, False, True]),
    "same": np.array([2, 3]),
    "ones": np.array([1, 1]),
    "start": np.array([0]),
    "end": np.array([99]),
    "back": np.array([-1]),
    "before": np.array([-99]),
    "pads": np.array([0, 0, 0, 0]),
    "shift": np.array([0, 1, 0, -1]),
}


def through(steps, dims="2,3"):
    text = f"(float[2,3] x) => (float[{dims}] y) {{ a = Sin(x)  flags = Less(a, x)  {steps}  y = Cos(t) }}"
    return prepared_text(text, **CONSTANTS)


@pytest.mark.parametrize(
    "steps",
    [
        *(f"t = {step}" for step in (
            "Add(zeros, a)", "Sub(a, zeros)", "Mul(a, one)", "Div(a, one)", "Pow(a, one)", "Reshape(a, same)",
            "Expand(a, ones)", "Tile(a, ones)", "Slice(a, start, end)", "Transpose<perm=[0,1]>(a)",
            "Pad(a, pads)", "Concat<axis=0>(a)", "Concat<axis=0>(none, a)", "Where(yes, a, x)",
            "Where(no, x, a)", "Split<num_outputs=1>(a)",
        )),
        *(f"f = {step}  t = Where(f, a, x)" for step in (
            "And(yes, flags)", "Or(flags, no)", "Cast<to=9>(flags)",
        )),
    ],
)  # fmt: skip
def test_a_no_op_becomes_an_identity_under_its_own_names(steps):
    result = through(steps).assert_fired("no_op")
    [node] = (node for node in result.model.graph.node if node.op_type == "Identity")
    assert node.output == [steps[0]] and node.name.endswith(f"_{steps[0]}")


@pytest.mark.parametrize(
    ("step", "dims"),
    [
        ("Add(a, nearly)", "2,3"),
        ("Add(a, wide_zeros)", "2,2,3"),
        ("Sub(zeros, a)", "2,3"),
        ("Div(one, a)", "2,3"),
        ("Slice(a, back, before, start, back)", "2,3"),
        ("Pad(a, shift)", "2,3"),
        ("Where(mixed, a, x)", "2,3"),
    ],
)
def test_a_node_that_keeps_only_the_shape_or_only_the_values_stays(step, dims):
    through(f"t = {step}", dims).assert_abstained("no_op")


def test_a_square_transpose_stays_and_a_dropped_branch_is_noted():
    text = """(float[3,3] x) => (float[3,3] y) {
        a = Transpose(x)  b = Add(x, zeros)  c = Sin(b)  y = Where(yes, a, c) }"""
    result = prepared_text(text, **CONSTANTS)
    assert result.ops == ["Transpose", "Identity"]
    assert {"b", "c", "zeros", "Sin_c"} <= set(result.evidence["dropped"])
