"""Which slices count as lost, on tensors that are rounded to 8 bits over their whole range."""

import numpy as np
import pytest

from htpflow.accuracy.slices import Moments, axes_of, judge_channels, lost_channels
from htpflow.quantization.encoding import covering
from tests.support.accuracy import normal


def rounded(values):
    return covering(float(values.min()), float(values.max()), 8).rounded(values)


def verdict(samples):
    """The worst over the axes. The first axis counts the samples."""
    actual = rounded(samples)
    found = {judge_channels(Moments.of(samples, actual, 1 + axis))[0] for axis in axes_of(samples.shape[1:])}
    return next((each for each in ("lost", "doubtful") if each in found), "kept")


def scaled(shape, *sizes):
    """Normal values, with the first few entries of the last axis multiplied."""
    values = normal(*shape)
    values[..., : len(sizes)] *= np.float32(sizes)
    return values


def sigmoid(values):
    return 1 / (1 + np.exp(-values))


def softmax(values):
    return np.exp(values) / np.exp(values).sum(-1, keepdims=True)


def detections(classes):
    return np.concatenate([640 * sigmoid(normal(4, 50, 4)), sigmoid(normal(4, 50, classes, seed=1))], -1)


HARMLESS = {
    "dead channels": scaled((4, 50, 8), 0, 0, 0, 0, 0, 0, 1e-6),
    "nearly constant channels": scaled((4, 50, 8), 1e-3, 1e-3) + np.float32(2),
    "a channel that is seldom on": np.maximum(normal(4, 200, 8) - np.float32([3, *[0] * 7]), 0) * 50,
    "improbable classes of a softmax": softmax(normal(16, 1, 100) + np.linspace(10, -10, 100, dtype="f")),
    "improbable classes of a sigmoid": sigmoid(normal(4, 50, 8) + np.float32([2, *[-9] * 7])),
    "padded positions": normal(4, 32, 8) * (np.arange(32) < 4)[:, None],
    "faint channels of a hidden state": scaled((2, 16, 256), 40, 40, *[0.03] * 40),
    "logits": normal(2, 1, 1000) * 3,
    "logits that hardly depend on the sample": normal(1, 1, 10) * 20 + normal(32, 1, 10, seed=1) / 20,
}
HARMFUL = {
    "80 scores beside boxes": detections(80),
    "one score beside boxes": detections(1),
    "an angle beside a position": scaled((32, 1, 4), 500, 500, 500),
    "a hidden state under its outliers": scaled((2, 16, 256), 2000),
    "logits beside a mask": np.where(np.arange(12) < 3, np.float32(-1e4), normal(8, 1, 12)),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_a_slice_that_holds_no_result_may_round_away(case):
    assert verdict(HARMLESS[case]) == "kept"


@pytest.mark.parametrize("case", HARMFUL)
def test_a_slice_that_holds_a_result_may_not(case):
    assert verdict(HARMFUL[case]) == "lost"


def test_one_very_small_channel_of_a_few_is_in_doubt():
    assert verdict(scaled((4, 50, 8), 1e-3)) == "doubtful"


def test_lost_channels_are_named_as_a_subscript():
    samples = detections(80)
    found = lost_channels("y", lambda: zip(samples, rounded(samples), strict=True))
    assert (found["index"], found["span"][1] < 1) == ("[:, 4:84]", True)
