"""The pooled AUC of five folds, using a nearest-centroid classifier instead of a trained head."""

import numpy as np
from scipy.special import log_softmax

from jbc.classifiers.calibration import Population, fit_calibration
from jbc.classifiers.cases import TEMPERATURES, Cases
from jbc.config.decision import DecisionOptions
from jbc.encoders.feature_set import FeatureSet
from jbc.evaluation import intervals
from jbc.evaluation.metrics import Outcomes, compute_auc_within_folds, compute_pooled_auc
from jbc.splitting.splits import assign_folds, build_inner_folds

POPULATION = Population(np.full((1, 2), 0.5), "mean", np.array([False, True]))


def compute_logits(features, labels, new_features):
    """Return logits [n, 2]: minus half the squared distance to each class's mean."""
    means = np.array([features[labels == label].mean(0) for label in (0, 1)])
    return new_features @ means.T - np.sum(means**2, axis=1) / 2


def score_fold(features, labels, groups, test_features, rng):
    """Choose a temperature and calibrate on inner folds, as `fit_fold` does."""
    logits = np.zeros((len(labels), 2))
    for mask in build_inner_folds(labels, groups, 3, rng):
        logits[mask] = compute_logits(features[~mask], labels[~mask], features[mask])
    cases = Cases(FeatureSet.from_table(features), labels[:, None], groups, groups, 2)
    log_probs = log_softmax(logits / TEMPERATURES[:, None, None], axis=-1)
    weights = cases.compute_weights(np.ones(len(labels), bool), 1)[:, 0]
    best_index = np.argmax(log_probs[:, np.arange(len(labels)), labels] @ weights)
    calibration, _ = fit_calibration(log_probs[best_index], cases, POPULATION, DecisionOptions())
    test_logits = compute_logits(features, labels, test_features) / TEMPERATURES[best_index]
    return calibration.apply(test_logits[:, None])[:, 0]


def cross_validate(rng, patient_counts, cases_per_patient, feature_count, signal=0.0):
    groups = np.repeat(np.arange(sum(patient_counts)), cases_per_patient)
    labels = (groups >= patient_counts[0]).astype(int)
    features = rng.normal(size=(groups.max() + 1, feature_count))[groups]
    features += 0.5 * rng.normal(size=features.shape)
    features[:, 0] += signal * labels
    folds, log_probs = assign_folds(labels, groups, 5, rng), np.zeros((len(labels), 2))
    for fold in range(5):
        mask = folds != fold
        log_probs[~mask] = score_fold(
            features[mask], labels[mask], groups[mask], features[~mask], rng
        )
    ranking = np.outer(log_probs[:, 1] - log_probs[:, 0], [-1, 1])
    return Outcomes(
        labels, log_probs.argmax(1), np.exp(log_probs), ranking, folds, 0 * folds, groups, groups
    )


def test_pooling_folds_does_not_bias_the_auc_of_noise():
    """The within-fold AUC has an expected value of exactly 0.5, so it is a control variate."""
    designs = [((20, 20), 1, 10), ((27, 8), 1, 10), ((9, 8), 3, 100)]
    rng, differences = np.random.default_rng(0), []
    for patient_counts, cases_per_patient, feature_count in designs * 40:
        outcomes = cross_validate(rng, patient_counts, cases_per_patient, feature_count)
        weights = np.ones((1, len(outcomes.labels)))
        differences.append(
            compute_pooled_auc(outcomes, weights) - compute_auc_within_folds(outcomes, weights)
        )
    # The standard error of this mean is about 0.004.
    assert abs(np.mean(differences)) < 0.018


def test_auc_interval_of_noise_covers_chance(monkeypatch):
    monkeypatch.setattr(intervals, "_MAX_DRAW_COUNT", 200)
    rng, covered = np.random.default_rng(0), []
    for _ in range(120):
        estimate = intervals.estimate_auc(cross_validate(rng, (60, 60), 1, 30), rng)
        covered.append(estimate["low"] <= 0.5 <= estimate["high"])
    assert 0.92 <= np.mean(covered) < 1


def test_auc_interval_of_signal_excludes_chance():
    rng = np.random.default_rng(0)
    estimate = intervals.estimate_auc(cross_validate(rng, (40, 40), 2, 10, signal=2), rng)
    assert estimate["low"] > 0.7
