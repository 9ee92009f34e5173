"""The regression that combines clinical columns with image scores."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from jbc.classifiers.cases import Cases
from jbc.classifiers.decision import normalise_log_probs, to_log_odds
from jbc.encoders.feature_set import FeatureSet
from jbc.evaluation.clinical_gain import compare_sources
from jbc.model.branch_scores import RESIDUAL, ROBUST, BranchScores
from jbc.model.clinical_regression import CLINICAL, CovariateEncoder, fit_regression
from jbc.model.stages.clinical_fusion import ClinicalFusionStage

NAN = np.nan


def test_covariate_encoder_imputes_mean_for_missing_and_unknown_values():
    encoder = CovariateEncoder.fit(np.array([[1, 0], [3, 0], [NAN, 0], [NAN, 2]]), [False, True])
    encoded = encoder.apply(np.array([[3, 2], [NAN, NAN], [540, 1]]))
    np.testing.assert_allclose(encoded, [[1, -0.75, 0.75], [0, 0, 0], [1, 0, 0]])


def test_fit_regression_without_scores_matches_scikit_learn():
    rng = np.random.default_rng(0)
    covariates, weights = rng.normal(size=(300, 4)), rng.uniform(0.5, 1.5, 300)
    labels = (covariates @ [1, -1, 0.5, 0] + rng.logistic(size=300) > 0).astype(int)
    actual = fit_regression(covariates, np.zeros((0, 300, 2)), labels, weights, 0.3, [])
    expected = LogisticRegression(C=0.3**2, tol=1e-8).fit(covariates, labels, weights)
    np.testing.assert_allclose(actual.kernel @ [-1, 1], expected.coef_[0], atol=2e-3)


def draw_log_odds(rng, labels, separation):
    """Draw calibrated log-odds whose class means are `separation` standard deviations apart."""
    return separation * (rng.normal(size=len(labels)) + separation * (labels - 0.5))


def build_scores(residual_log_odds, robust_log_odds, residual_weight):
    def to_log_probs(log_odds):
        return normalise_log_probs(np.outer(log_odds, [0, 1]))[:, None]

    weight = np.full(len(residual_log_odds), residual_weight)
    return BranchScores(
        {RESIDUAL: to_log_probs(residual_log_odds), ROBUST: to_log_probs(robust_log_odds)},
        {RESIDUAL: weight, ROBUST: 1 - weight},
    )


@pytest.fixture
def fit_stage(build_context):
    def fit(labels, values, scores):
        patients, features = np.arange(len(labels)), FeatureSet.from_arrays({CLINICAL: values})
        cases = Cases(features, labels[:, None], patients, patients, 2)
        context = build_context(cases, categorical=[False] * values.shape[1])
        return ClinicalFusionStage.fit(scores, context)[0]

    return fit


def compute_fused_log_odds(stage, values, scores):
    fused = stage.transform(scores, FeatureSet.from_arrays({CLINICAL: values}))
    return to_log_odds(fused.combine()[:, -1])


def test_fusion_uses_columns_in_robust_branch_despite_perfect_residual_branch(fit_stage):
    rng, labels = np.random.default_rng(0), np.arange(300) % 2
    column, residual, robust = (draw_log_odds(rng, labels, value) for value in (1.2, 8, 1.2))
    stage = fit_stage(labels, column[:, None], build_scores(residual, robust, 1.0))

    labels = np.arange(4000) % 2
    column, robust, residual = (draw_log_odds(rng, labels, value) for value in (1.2, 1.2, 0.01))
    fused = compute_fused_log_odds(stage, column[:, None], build_scores(residual, robust, 0.0))
    assert roc_auc_score(labels, fused) > roc_auc_score(labels, column + robust) - 0.01 > 0.85


def test_fusion_with_noise_and_redundant_column_keeps_auc(fit_stage):
    rng = np.random.default_rng(1)

    def draw_cases(count):
        labels = np.arange(count) % 2
        log_odds = draw_log_odds(rng, labels, 1.5)
        values = np.column_stack(
            [log_odds + 2 * rng.normal(size=count), rng.normal(size=(count, 5))]
        )
        return labels, values, log_odds

    labels, values, log_odds = draw_cases(300)
    stage = fit_stage(labels, values, build_scores(log_odds, log_odds, 1.0))
    labels, values, log_odds = draw_cases(4000)
    fused = compute_fused_log_odds(stage, values, build_scores(log_odds, log_odds, 1.0))
    assert roc_auc_score(labels, fused) > roc_auc_score(labels, log_odds) - 0.015


def test_compare_sources_gives_nonzero_interval_for_identical_rankings():
    names, log_odds = list("abcdefgh"), np.arange(8) - 3.5
    rows = pd.DataFrame({"patient": names, "split_group": names, "fold": 1, "score": 0.5})
    rows[["label", "predicted"]] = np.where(log_odds > 0, "yes", "no")[:, None].repeat(2, 1)
    rows = rows.assign(log_odds=log_odds, log_odds_images=log_odds, log_odds_columns=-log_odds)
    gains = compare_sources(rows, ("no", "yes"), 0)["gain_over"]
    assert gains["images"] == {"value": 0, "low": -0.25, "high": 0.25}
    assert gains["columns"]["value"] == 1
