import numpy as np
import pytest
from scipy import stats

from jbc.evaluation.intervals import estimate_mean
from jbc.segmentation.dice import threshold_probabilities


def test_threshold_probabilities_keeps_only_components_with_a_confident_peak():
    probabilities = np.array([[0.5, 0.5, 0.1, 0.45, 0.9, 0.3]])
    mask = threshold_probabilities(probabilities, probabilities.shape, 0.4)
    assert mask.tolist() == [[False, False, False, True, True, False]]


def test_dice_confidence_interval_counts_patients_and_not_images():
    scores = np.random.default_rng(0).beta(8, 2, 60)
    estimate = estimate_mean(np.repeat(scores, 5), np.repeat(np.arange(60), 5))
    expected = stats.t.interval(0.95, 59, scores.mean(), stats.sem(scores))
    assert (estimate["low"], estimate["high"]) == pytest.approx(expected, abs=0.004)
