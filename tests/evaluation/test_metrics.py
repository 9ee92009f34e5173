"""Weighted metrics, and the coverage of their bootstrap confidence intervals."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn.calibration import calibration_curve

from jbc.evaluation.intervals import estimate_metrics
from jbc.evaluation.metrics import (
    NO_PREDICTION,
    Outcomes,
    compute_calibration_gaps,
    compute_weighted_metrics,
)


@pytest.mark.parametrize("class_count", [2, 4])
@pytest.mark.parametrize("seed", range(3))
def test_compute_weighted_metrics_treats_weights_as_repeat_counts(class_count, seed):
    rng, rows = np.random.default_rng(seed), np.arange(200)
    labels, weights = rng.integers(class_count, size=200), rng.integers(4, size=200)
    scores = (rng.normal(size=(200, class_count)) + np.eye(class_count)[labels]).round(1)
    predicted = np.where(rng.random(200) < 0.05, NO_PREDICTION, scores.argmax(1))
    outcomes = Outcomes(
        labels, predicted, special.softmax(scores, 1), scores, rows % 4, rows % 2, rows, rows
    )
    repeated = outcomes.take(np.repeat(rows, weights))._replace(patients=np.arange(weights.sum()))
    prevalence = rng.dirichlet(np.ones(class_count))
    actual = compute_weighted_metrics(outcomes, weights[None], prevalence)
    expected = compute_weighted_metrics(repeated, np.ones((1, weights.sum())), prevalence)
    for name, value in expected.items():
        assert actual[name] == pytest.approx(value)


def simulate_outcomes(rng, benign_count, malignant_count, shift):
    """Simulate unit-variance scores, correlated within patients of 1 to 14 cases each."""
    groups = np.repeat(
        np.arange(benign_count + malignant_count),
        rng.integers(1, 15, benign_count + malignant_count),
    )
    labels = (groups >= benign_count).astype(int)
    noise = 0.8 * rng.normal(size=benign_count + malignant_count)[groups] + 0.6 * rng.normal(
        size=len(groups)
    )
    scores = shift * (labels - 0.5) + noise
    ranking, ones = np.stack([-scores, scores], 1), np.ones_like(labels)
    return Outcomes(
        labels, (scores > 0) * 1, special.expit(ranking), ranking, ones, ones, groups, groups
    )


@pytest.mark.parametrize(
    ("benign_count", "malignant_count", "shift"), [(5, 9, 1.2), (5, 9, 2.5), (20, 50, 1.2)]
)
def test_estimate_metrics_intervals_have_nominal_coverage_and_bounded_width(
    benign_count, malignant_count, shift
):
    rng = np.random.default_rng(0)
    true_values = {
        "auc": stats.norm.cdf(shift / 2**0.5),
        "balanced_accuracy": stats.norm.cdf(shift / 2),
    }
    true_values |= dict.fromkeys(
        ["recall", "specificity", "recognition_rate", "g_mean"], true_values["balanced_accuracy"]
    )
    population = simulate_outcomes(rng, 2000 * benign_count, 2000 * malignant_count, shift)
    unit_weights = np.ones((1, len(population.labels)))
    true_values |= {
        name: compute_weighted_metrics(population, unit_weights)[name][0]
        for name in ("precision", "npv", "f1", "mcc")
    }
    true_values["calibration_error"] = np.abs(
        compute_calibration_gaps(population, unit_weights)
    ).sum()
    runs = [
        estimate_metrics(simulate_outcomes(rng, benign_count, malignant_count, shift), rng)
        for _ in range(120)
    ]
    for name, value in true_values.items():
        values, lows, highs = (
            np.array([run[name][key] for run in runs]) for key in ("value", "low", "high")
        )
        assert np.mean((lows <= value) & (value <= highs)) >= 0.92, name
        if name in ("auc", "balanced_accuracy"):
            assert np.median(highs - lows) < (5.5 if benign_count > 10 else 12) * values.std()


def test_estimate_metrics_interval_is_unchanged_by_duplicate_images():
    original = simulate_outcomes(np.random.default_rng(0), 10, 10, 1.0)
    duplicated = Outcomes(*(np.concatenate([field, field]) for field in original))
    first, second = (
        estimate_metrics(outcomes, np.random.default_rng(1)) for outcomes in (original, duplicated)
    )
    assert first["accuracy"] == pytest.approx(second["accuracy"])


def test_calibration_error_matches_scikit_learn():
    cases = simulate_outcomes(np.random.default_rng(0), 30, 30, 1.0)
    probability = cases.probabilities[:, 1]
    observed, predicted = calibration_curve(cases.labels, probability, n_bins=10)
    counts = np.histogram(probability, 10, (0, 1))[0]
    expected = np.average(abs(observed - predicted), weights=counts[counts > 0])
    estimate = estimate_metrics(cases, np.random.default_rng(0))["calibration_error"]
    assert estimate["value"] == pytest.approx(expected)


def test_recall_interval_of_rare_class_uses_its_patient_count():
    labels, rows = np.repeat([0, 1, 2], [60, 60, 3]), np.arange(123)
    scores, ones = np.eye(3)[labels], np.ones(123, int)
    outcomes = Outcomes(labels, labels, scores, scores, ones, ones, rows, rows)
    estimates = estimate_metrics(outcomes, np.random.default_rng(0))
    assert estimates["recall"]["low"] <= stats.binomtest(3, 3).proportion_ci().low
