import numpy as np
import pytest

from htpflow.accuracy.indices import Pick, find_picks, index_powers, unchosen_count
from tests.support.accuracy import normal
from tests.support.onnx_text import model_of

SCORES = normal(20, 100, 1)
RANKED = np.argsort(-SCORES, 1)


def test_indices_are_followed_through_reshapes_and_integer_casts_only():
    graph = model_of(
        """(float[2,8] x)
            => (float[2,3] values, int32[6] top, int64[1,8] low, float[1,8] real, int64[1,8] sum) {
            values, i = TopK(x, k)  flat = Reshape(i, six)  top = Cast<to=6>(flat)
            low = ArgMin(x)  real = Cast<to=1>(low)  sum = Add(low, low)
        }"""
    ).graph
    picks = find_picks(graph.node, [each.name for each in graph.output])
    assert picks == {"top": Pick("x", -1), "low": Pick("x", 0)}


@pytest.mark.parametrize("shift", [0, 20, 5000])
def test_a_guess_is_near_0_db_and_neighbours_in_rank_are_far_above(shift):
    top = RANKED[:, :5]
    assert abs(index_powers(SCORES + shift, top, (top + 1) % 100).db) < 2
    assert index_powers(SCORES + shift, top, top[:, [0, 1, 2, 4, 3]]).db > 20


@pytest.mark.parametrize("wrong", [RANKED[:, [0] * 5], RANKED[:, :5] - 100], ids=["repeated", "out-of-range"])
def test_impossible_indices_are_worse_than_a_guess(wrong):
    assert index_powers(SCORES, RANKED[:, :5], wrong).db < 0


@pytest.mark.parametrize("mask", [-1e4, -np.inf])
def test_a_guess_gains_nothing_from_masked_candidates(mask):
    scores = np.concatenate([SCORES, np.full((20, 300, 1), mask, np.float32)], 1)
    assert abs(index_powers(scores, RANKED[:, :1], (RANKED[:, :1] + 1) % 100).db) < 3


def test_strangers_are_counted_whatever_the_order():
    found = [unchosen_count(SCORES, RANKED[:, :3], RANKED[:, each]) for each in ([2, 0, 1], [0, 1, 3])]
    assert [*found, unchosen_count(SCORES, RANKED[:, :3], RANKED[:, :3] + 100)] == [0, 20, 60]


def test_an_unsorted_top_k_may_come_in_any_order():
    assert index_powers(SCORES, RANKED[:, [1, 0, 2]], RANKED[:, :3]).noise == 0


@pytest.mark.parametrize(("scores", "is_tie"), [([0.5, 0.5], True), ([0.6, 0.4], False)])
def test_a_single_choice_of_two_is_right_only_at_a_tie(scores, is_tie):
    found = index_powers(np.reshape(scores, (1, 2, 1)), np.array(0), np.array(1))
    assert (found.db > 10) == is_tie
