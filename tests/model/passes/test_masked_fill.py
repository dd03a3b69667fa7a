import numpy as np
import pytest

from tests.support.onnx_text import prepared_text


def assigned(mask, row, fill):
    text = f"""(float[2,3,4] x, bool[{mask}] hide) => (float[2,3,4] y) {{
        found = NonZero(hide)  at = Transpose(found)  count = Shape<end=1>(at)
        dims = Concat<axis=0>(count, row)  values = Expand(fill, dims)  y = ScatterND(x, at, values) }}"""
    return prepared_text(text, row=np.array(row, np.int64), fill=fill)


@pytest.mark.parametrize(("mask", "row"), [("2,3,4", []), ("2,3", [4])])
def test_a_constant_assigned_under_a_mask_becomes_a_where(mask, row):
    assert assigned(mask, row, 0.5).assert_fired("masked_fill").ops[-1] == "Where"


def test_other_updates_stay():
    assigned("2,3", [4], (4,)).assert_abstained("masked_fill")
