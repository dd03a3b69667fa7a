import numpy as np
import pytest

from htpflow.accuracy.selection import SURVEY_BUDGET, DataSource
from tests.support.accuracy import normal

COSTLY = 1e12


@pytest.fixture
def source(tmp_path):
    def make(**arrays):
        np.savez(path := str(tmp_path / "data.npz"), **arrays)
        inputs = [{"name": name, "dtype": a.dtype.name, "shape": a.shape[1:]} for name, a in arrays.items()]
        return DataSource({"kind": "arrays", "samples": [path], "limit": None}, {path: path}, inputs)

    return make


def test_a_costly_model_gets_the_first_sample_alone_and_a_cheap_one_more(source):
    data = source(x=normal(40, 8))
    assert data.for_emulator(COSTLY) == [0]
    assert (len(data.for_emulator(1e6)), data.for_emulator(1e6)[0]) == (8, 0)


@pytest.mark.parametrize("index", [32_768, -1])
def test_an_index_of_another_range_is_emulated_at_any_cost(source, index):
    ids = np.full((40, 4), 3000)
    ids[[7, 23], 1] = 3001, index
    assert source(ids=ids).for_emulator(COSTLY) == [0, 23]


def test_a_mask_in_use_is_emulated_at_any_cost(source):
    mask = np.ones((9, 4), np.int64)
    mask[5:, 2:] = 0
    assert source(x=normal(9, 4), mask=mask).for_emulator(COSTLY) == [0, 5]


def test_the_survey_takes_all_that_fit_or_else_the_extremes_and_a_spread(source):
    x = normal(100, 8)
    x[37] *= 50
    data = source(x=x)
    assert data.for_survey(SURVEY_BUDGET / 100) == list(range(100))
    some = data.for_survey(SURVEY_BUDGET / 10)
    assert len(some) == 10 and {0, 37} <= set(some) and max(np.diff([*some, 100])) <= 20
    assert data.for_survey(COSTLY) == [0, 37]
    assert [each.arrays["x"][0] for each in data.read({37, 2})] == [x[2, 0], x[37, 0]]
