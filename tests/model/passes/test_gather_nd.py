import numpy as np
import pytest

from tests.support.onnx_text import prepared_text


@pytest.mark.parametrize(
    ("batch_dims", "indices", "result"),
    [(0, [[1, -1], [-2, 0], [0, 2]], "3,4"), (0, [1, 2, -3], ""), (1, [[[2], [-3]], [[0], [1]]], "2,2,4")],
)
def test_indices_that_are_an_input_select_the_same_rows(batch_dims, indices, result):
    at = np.array(indices)
    text = f"""(float[2,3,4] x, int64{list(at.shape)} at) => (float{f"[{result}]" if result else ""} y) {{
        y = GatherND<batch_dims={batch_dims}>(x, at) }}"""
    assert "GatherND" not in prepared_text(text).assert_fired("gather_nd", at=at).ops


def test_a_constant_table_is_flattened_and_may_still_be_named():
    text = "(int64[5,2] at) => (float[5,4] y) { y = GatherND(table, at) }"
    result = prepared_text(text, table=(2, 3, 4)).assert_fired("gather_nd")
    assert result.weights["table"].shape == (6, 4)
