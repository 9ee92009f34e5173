"""Thresholding, confidence and referral."""

import jax
import numpy as np
import pytest

from jbc.classifiers.decision import decide, to_log_odds


def test_decide_applies_binary_threshold_in_numpy_and_under_jit():
    probabilities = np.array([0.1, 0.29, 0.31, 0.9])
    log_probs, ratios = (
        np.log(np.stack([1 - probabilities, probabilities], 1)),
        np.stack([(1 - probabilities) / 0.7, probabilities / 0.3]),
    )
    for decide_function in (decide, jax.jit(decide)):
        result = decide_function(log_probs, np.log(0.3 / 0.7), 0.1)
        assert result.predicted.tolist() == [0, 0, 1, 1]
        assert result.refer.tolist() == [False, True, True, False]
        np.testing.assert_allclose(result.confidence, np.ptp(ratios, 0) / ratios.sum(0), atol=1e-6)


@pytest.mark.parametrize("class_count", [3, 8])
def test_decide_predicts_argmax_unless_threshold_is_reached(class_count):
    probabilities = np.random.default_rng(0).dirichlet(np.ones(class_count), 500)
    unthresholded = decide(np.log(probabilities), np.inf, 0)
    assert (unthresholded.predicted == probabilities.argmax(1)).all()
    np.testing.assert_allclose(unthresholded.confidence, np.diff(np.sort(probabilities))[:, -1])
    thresholded = decide(np.log(probabilities), np.log(0.1 / 0.9), 0)
    assert (
        thresholded.predicted
        == np.where(probabilities[:, -1] >= 0.1, class_count - 1, probabilities.argmax(1))
    ).all()
    assert thresholded.confidence[np.abs(probabilities[:, -1] - 0.1).argmin()] < 0.01


def test_to_log_odds_is_finite_for_saturated_probabilities():
    assert to_log_odds(np.array([-900.0, 0.0])) == 900
