"""The significance test by which one model must beat another on held-out patients."""

import jax
import numpy as np
import pytest

from jbc.classifiers.cases import Cases, InnerFolds, ValidationScores
from jbc.classifiers.scaling import Scaling
from jbc.encoders.feature_set import FeatureSet

GROUPS = np.repeat(np.arange(20), 4)


def is_significantly_better(gains):
    """Compare two models whose log-likelihoods of each case differ by `gains` [80]."""
    cases = Cases(FeatureSet.from_table(np.zeros((80, 1))), GROUPS[:, None] % 2, GROUPS, GROUPS, 2)
    training_mask, column_mask = np.zeros((1, 80), bool), np.ones((1, 1), bool)
    folds = InnerFolds(cases, Scaling(), training_mask, column_mask, 1, jax.random.key(0))
    reference = ValidationScores(np.ones(1), np.ones(1), np.full((1, 80, 2), -1.0))
    candidate = reference._replace(log_probabilities=reference.log_probabilities + gains[:, None])
    return folds.is_significantly_better(candidate, reference)


@pytest.mark.parametrize(("gain", "expected"), [(5e-7, False), (1e-3, False), (0.05, True)])
def test_consistent_gain_must_exceed_minimum_loss_gain(gain, expected):
    assert is_significantly_better(np.full(80, gain)) is expected


@pytest.mark.parametrize(("mean_gain", "low", "high"), [(0, 0.02, 0.08), (0.3, 0.99, 1)])
def test_false_positive_rate_matches_significance_level_and_power_is_high(mean_gain, low, high):
    rng = np.random.default_rng(0)
    wins = [is_significantly_better(rng.normal(mean_gain, 0.3, 20)[GROUPS]) for _ in range(400)]
    assert low <= np.mean(wins) <= high
