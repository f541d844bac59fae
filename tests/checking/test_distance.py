"""The one number that tells rounding from a wrong result."""

import numpy as np
import pytest

from tests.support.graphs import noise
from trt_fancy.comparison.distance import LIMITS, ErrorMeter

LIMIT = LIMITS["fp16"]


def error(got, true):
    return ErrorMeter(np.asarray(true), "fp16").error(np.asarray(got))


def rounded(array):
    return array.astype(np.float16).astype(np.float32)


def detections():
    boxes, scores = 300 + 150 * noise(1, 4, 2000), np.exp(noise(1, 80, 2000) - 5)
    return np.concatenate([boxes, scores], 1)


def test_it_is_the_rms_error_over_the_spread():
    true, off = 50 + 3 * noise(40, 3000), noise(40, 3000, seed=1)
    assert error(true + 0.3 * off, true) == pytest.approx(0.3 * off.std() / true.std(), rel=1e-3)


@pytest.mark.parametrize(
    "true",
    [
        detections(),
        np.full((2, 1000), 1e-3) * (1 + 1e-3 * noise(2, 1000)),
        np.full(100, 5.1),
        np.array([0.3]),
        np.zeros((0, 4)),
        np.maximum(noise(4, 32, 100) + np.linspace(-4, 1, 32)[:, None], 0),
    ],
)
def test_rounding_is_not_wrong(true):
    assert error(rounded(true), true) < LIMIT / 5


def test_lost_scores_do_not_hide_beside_boxes():
    got = (true := detections()).copy()
    got[:, 4:] = 0
    assert np.std(got - true) / np.std(true) < LIMIT / 100
    assert error(got, true) > 3 * LIMIT


def test_an_offset_excuses_nothing():
    true = 4000 + noise(100)
    assert error(rounded(true), true) > 5 * LIMIT


def test_tiny_values_may_not_vanish():
    true = 1e-9 * noise(100)
    assert error(np.zeros(100), true) > 10 * LIMIT


def test_a_mask_is_no_part_of_the_spread_and_must_stay():
    true = np.where(np.arange(100) < 50, noise(100), -1e9)
    assert error(np.where(true < -100, -np.inf, true), true) == 0
    assert error(np.where(true < -100, true, 0), true) > 0.9
    assert error(np.where(true < -100, 0, true), true) == np.inf


@pytest.mark.parametrize("lost", [np.nan, np.inf])
def test_one_value_that_is_not_finite_is_wrong_unless_the_original_has_it(lost):
    got = (true := noise(5000)).copy()
    got[77] = lost
    assert error(got, true) == np.inf
    assert error(got, got) == 0


def test_labels_go_by_the_share_that_differs():
    assert error([1, 2, 3, 900], [1, 2, 3, 4]) == 0.25


def test_a_small_foreground_may_not_vanish():
    true = np.arange(10_000) < 100
    assert error(np.zeros_like(true), true) == 0.2
    assert error(np.arange(10_000) < 103, true) < LIMIT
