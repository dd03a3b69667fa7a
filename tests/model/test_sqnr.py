import numpy as np
import pytest

from htpflow.model.sqnr import BEST_DB, WORST_DB, agreement_db, powers, sqnr_db


@pytest.mark.parametrize(
    ("reference", "other", "db"),
    [
        ([3.0, 4.0], [3.0, 4.5], 20),
        ([1.0], [1.0], BEST_DB),
        ([0.0], [1.0], WORST_DB),
        ([1.0], [np.nan], WORST_DB),
        ([np.nan], [np.nan], WORST_DB),
        ([-np.inf, 10.0], [-np.inf, 11.0], 20),
        ([-np.inf, 10.0], [0.0, 10.0], WORST_DB),
        (np.uint8([10]), np.uint8([11]), 20),
        ([True, True], [True, False], 3.01),
    ],
)
def test_sqnr(reference, other, db):
    assert sqnr_db(np.array(reference), np.array(other)) == db


def test_two_models_agree_on_a_shared_nan_but_not_across_shapes():
    assert agreement_db(np.array([np.nan, 10]), np.array([np.nan, 11])) == 20
    assert agreement_db(np.array([np.nan, 10]), np.array([0, 10])) == WORST_DB
    assert agreement_db(np.ones((1, 2)), np.ones(2)) == WORST_DB


def test_samples_pool_as_one_long_array():
    reference, other = np.random.default_rng(0).standard_normal((2, 2, 50_000))
    assert (powers(reference[0], other[0]) + powers(reference[1], other[1])).db == sqnr_db(reference, other)
