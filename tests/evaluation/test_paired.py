"""Paired tests between two models."""

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

from jbc.evaluation import paired
from jbc.evaluation.metrics import Outcomes


def build_outcomes(scores, is_positive, groups, folds=1):
    ranking, ones = np.outer(scores, [-1, 1]), np.ones_like(groups)
    labels, predicted = is_positive.astype(int), (scores > 0).astype(int)
    return Outcomes(labels, predicted, ranking, ranking, folds * ones, ones, groups, groups)


def test_corrected_t_test_scales_paired_t_statistic():
    first, second = np.random.default_rng(0).normal(size=(2, 10))
    uncorrected = stats.ttest_rel(first, second)
    differences = first - second
    assert paired.compute_corrected_t_p_value(differences, 0) == pytest.approx(uncorrected.pvalue)
    expected = 2 * stats.t.sf(abs(uncorrected.statistic) / np.sqrt(1 + 10 / 9), 9)
    assert paired.compute_corrected_t_p_value(differences, 1 / 9) == pytest.approx(expected)


def test_run_t_or_wilcoxon_test_selects_by_shapiro_wilk():
    skewed = np.array([0.01, 0.011, 0.012, 0.013, 0.5])
    assert paired.run_t_or_wilcoxon_test(skewed) == ("wilcoxon", 0.0625)
    assert paired.run_t_or_wilcoxon_test(np.linspace(-1, 2, 6))[0] == "t"
    assert paired.run_t_or_wilcoxon_test(np.zeros(5)) == ("t", 1)


def test_delong_p_value_matches_pairwise_definition():
    rng = np.random.default_rng(0)
    is_positive = np.arange(50) < 20
    scores = (rng.normal(size=(2, 50)) + np.outer([0.3, 1.2], is_positive)).round(1)
    concordance = (np.sign(scores[:, is_positive, None] - scores[:, None, ~is_positive]) + 1) / 2
    gain = concordance[1] - concordance[0]
    z_score = gain.mean() / np.sqrt(gain.mean(1).var(ddof=1) / 20 + gain.mean(0).var(ddof=1) / 30)
    expected = pytest.approx(2 * stats.norm.sf(abs(z_score)))
    reference, candidate = (build_outcomes(row, is_positive, np.arange(50)) for row in scores)
    assert paired.compute_delong_p_value(reference, candidate) == expected
    assert paired.compute_delong_p_value(reference, reference) == 1
    repeated_rows = np.arange(150) % 50
    repeated = reference.take(repeated_rows), candidate.take(repeated_rows)
    assert paired.compute_delong_p_value(*repeated) == expected


def test_compute_fold_differences_averages_to_pooled_difference():
    """Both models rank cases identically within a fold, but one has a score offset per fold."""
    rows = np.arange(500)
    is_positive, folds = rows % 2 == 0, rows // 100
    scores = np.random.default_rng(0).normal(2.0 * is_positive)
    candidate = build_outcomes(scores, is_positive, rows, folds)
    reference = build_outcomes(scores + 9 * folds, is_positive, rows, folds)
    metric_names = ["auc", "auc_within_folds", "accuracy"]
    differences = paired.compute_fold_differences(reference, candidate, metric_names)

    gain = roc_auc_score(is_positive, scores) - roc_auc_score(is_positive, scores + 9 * folds)
    assert differences["auc"].mean() == pytest.approx(gain)
    assert paired.compute_corrected_t_p_value(differences["auc"], 0.25) < 0.01
    np.testing.assert_allclose(differences["auc_within_folds"], 0)
    is_correct = (candidate.predicted == is_positive).astype(int)
    gains_by_fold = (is_correct - (reference.predicted == is_positive)).reshape(5, -1)
    np.testing.assert_allclose(differences["accuracy"], gains_by_fold.mean(1), atol=1e-12)


def test_apply_holm_correction_matches_worked_example():
    adjusted = paired.apply_holm_correction(np.array([0.04, np.nan, 0.01, 0.03]))
    np.testing.assert_allclose(adjusted, [0.06, np.nan, 0.03, 0.06])
