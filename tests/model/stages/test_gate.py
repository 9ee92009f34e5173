"""The gate and the robust branch, on synthetic vectors with known site and disease effects."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score

from jbc.classifiers.cases import Cases
from jbc.classifiers.decision import normalise_log_probs, to_log_odds
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.robust import FIRST_TILE, POOLED, RESTAINED_TILE
from jbc.model.branch import BranchState, build_branches
from jbc.model.branch_scores import RESIDUAL, ROBUST, BranchScores
from jbc.model.heads import RidgeHead
from jbc.model.site_membership import SITE_SIGNATURE, fit_site_distribution
from jbc.model.stages.gate import GateStage
from jbc.model.stages.out_of_distribution import APPEARANCE, OutOfDistributionStage

WIDTH, CASE_COUNT = 24, 240
DISEASE_AXIS, STAIN_AXIS = np.linalg.qr(np.random.default_rng(9).normal(size=(WIDTH, 2)))[0].T


def generate_site(seed, stain_effect=1.0, site_shift=0.0, class_count=2):
    """Return 4 cases of each of 60 patients. By default, stain predicts the class best."""
    rng, patients = np.random.default_rng(seed), np.repeat(np.arange(60), 4)
    labels = patients % class_count
    sign = np.where(labels >= class_count // 2, 1, -1)[:, None]
    class_effect = 1.2 * DISEASE_AXIS + 4 * stain_effect * STAIN_AXIS
    pooled = rng.normal(size=(CASE_COUNT, WIDTH)) + sign * class_effect
    signature = rng.normal(size=(CASE_COUNT, 16)) + rng.normal(size=(60, 16))[patients] + site_shift
    arrays = {"view1": signature, SITE_SIGNATURE: signature, POOLED: pooled, FIRST_TILE: pooled}
    arrays[RESTAINED_TILE] = pooled + rng.normal(size=(CASE_COUNT, 1)) * STAIN_AXIS
    return Cases(FeatureSet.from_arrays(arrays), labels[:, None], patients, patients, class_count)


class GatedResult(NamedTuple):
    robust_state: BranchState
    validation_scores: BranchScores
    test_scores: BranchScores


@pytest.fixture
def fit_and_score(build_context):
    """Return a function that fits the robust branch and the gate beside a constant residual one."""

    def run(training_cases, test_cases, **robust_options):
        context = build_context(training_cases, {"robust": robust_options})
        _, branch = build_branches(context.head)
        state, log_probs = branch.fit(context)
        logits = np.tile(np.arange(training_cases.classes) * 5.0, (CASE_COUNT, 1, 1))
        residual_log_probs = normalise_log_probs(logits)
        scores = BranchScores({RESIDUAL: residual_log_probs, ROBUST: log_probs})
        gate, validation_scores = GateStage.fit(scores, context)
        malignant = context.development.population.malignant
        log_probs = branch.predict_log_probs(state, test_cases.features, malignant)
        scores = BranchScores({RESIDUAL: residual_log_probs, ROBUST: log_probs})
        return GatedResult(state, validation_scores, gate.transform(scores, test_cases.features))

    return run


def compute_auc(cases, log_probs):
    return roc_auc_score(cases.labels, to_log_odds(log_probs[:, 0]))


def test_stain_projection_generalises_to_site_with_reversed_stain(fit_and_score):
    internal, external = generate_site(0), generate_site(1, stain_effect=-1, site_shift=6)
    projected = fit_and_score(internal, external, directions=96).test_scores.combine()
    unprojected = fit_and_score(internal, external, directions=0).test_scores.combine()
    assert compute_auc(external, unprojected) < 0.2
    assert compute_auc(external, projected) > 0.85
    assert np.mean(projected[:, 0].argmax(1) == external.labels) > 0.75


def test_stain_projection_needs_only_a_sample_of_restained_images(fit_and_score):
    internal, external = generate_site(0), generate_site(1, stain_effect=-1)
    internal.features.arrays[RESTAINED_TILE][np.arange(CASE_COUNT) % 12 > 0] = np.nan
    scores = fit_and_score(internal, external).test_scores
    assert compute_auc(external, scores.log_probs[ROBUST]) > 0.85


def test_gate_prefers_residual_branch_at_training_site(fit_and_score):
    _, validation_scores, scores = fit_and_score(generate_site(0), generate_site(1))
    assert np.mean(validation_scores.weights[RESIDUAL] == 1) == pytest.approx(0.6, abs=0.01)
    weight, combined = scores.weights[RESIDUAL], scores.combine()
    assert weight.mean() > 0.75
    np.testing.assert_allclose(combined[weight == 1], scores.log_probs[RESIDUAL][weight == 1])
    expected = weight * to_log_odds(scores.log_probs[RESIDUAL][:, 0])
    expected += (1 - weight) * to_log_odds(scores.log_probs[ROBUST][:, 0])
    np.testing.assert_allclose(to_log_odds(combined[:, 0]), expected)


@pytest.mark.parametrize(("site_shift", "alone"), [(6, False), (0, True)])
def test_gate_uses_only_robust_branch_at_other_site_or_on_request(fit_and_score, site_shift, alone):
    test_cases = generate_site(1, site_shift=site_shift)
    scores = fit_and_score(generate_site(0), test_cases, alone=alone).test_scores
    np.testing.assert_allclose(scores.combine(), scores.log_probs[ROBUST])


def test_robust_branch_averages_encoders_with_separate_projections(fit_and_score):
    def add_second_encoder(cases):
        """Add an encoder whose first part is noise, and whose second has reversed columns."""
        arrays, noise = dict(cases.features.arrays), cases.features[SITE_SIGNATURE][::-1] % 1
        for name in (POOLED, FIRST_TILE, RESTAINED_TILE):
            second_name = name.replace(".", "2.")
            arrays |= {second_name: noise, f"{second_name}2": arrays[name][:, ::-1]}
        return replace(cases, features=FeatureSet.from_arrays(arrays))

    external = add_second_encoder(generate_site(1, stain_effect=-1))
    state, _, scores = fit_and_score(add_second_encoder(generate_site(0)), external)
    terms = RidgeHead.get_linear_weights(state.head)
    assert list(terms) == [POOLED, "robust2.pooled", "robust2.pooled2"]
    reversed_kernel = terms["robust2.pooled2"].kernel[::-1]
    np.testing.assert_allclose(2 * reversed_kernel, terms[POOLED].kernel, atol=1e-4)
    assert compute_auc(external, scores.log_probs[ROBUST]) > 0.85


def test_robust_branch_learns_malignancy_across_subtypes(fit_and_score):
    external = generate_site(1, stain_effect=0, site_shift=6, class_count=4)
    scores = fit_and_score(generate_site(0, class_count=4), external).test_scores
    probabilities = np.exp(scores.combine()[:, 0])
    np.testing.assert_allclose(probabilities.sum(1), 1)
    assert roc_auc_score(external.labels > 1, probabilities[:, 2:].sum(1)) > 0.85


def test_robust_branch_validation_scores_are_out_of_fold(fit_and_score):
    cases = generate_site(0)
    patient_noise = np.random.default_rng(0).normal(size=(60, 200))[cases.patients]
    features = FeatureSet.from_arrays({SITE_SIGNATURE: patient_noise, POOLED: patient_noise})
    cases = replace(cases, features=features)
    scores = fit_and_score(cases, cases).validation_scores
    assert compute_auc(cases, scores.log_probs[ROBUST]) < 0.7


def test_site_distance_matches_scipy_mahalanobis(build_context):
    cases, queries = generate_site(0), generate_site(1).features[SITE_SIGNATURE]
    signatures = cases.features[SITE_SIGNATURE]
    inverse_covariance = np.linalg.inv(np.corrcoef(signatures.T) + 0.3 * np.eye(16))
    standardised = (queries - signatures.mean(0)) / signatures.std(0)
    expected = cdist(standardised, np.zeros((1, 16)), "mahalanobis", VI=inverse_covariance)[:, 0]
    site, _ = fit_site_distribution(signatures, build_context(cases).folds.training_mask)
    np.testing.assert_allclose(np.exp(site.compute_log_distance(queries)), expected, rtol=1e-4)


def test_detect_out_of_distribution_requires_both_branches_to_be_distant():
    internal, external = generate_site(0), generate_site(1, site_shift=6).features
    stage = OutOfDistributionStage.from_training_data(internal.features, internal.labels)
    assert stage.detect_out_of_distribution(external).mean() < 0.1
    assert replace(stage, robust_distance=None).detect_out_of_distribution(external).all()
    shifted = FeatureSet.from_arrays({**external.arrays, POOLED: external[POOLED] + 9})
    assert stage.detect_out_of_distribution(shifted).all()


def test_detect_out_of_distribution_accepts_colour_shift_and_rejects_blank_image():
    cases, appearance = generate_site(0), np.random.default_rng(0).normal(0, 0.1, (CASE_COUNT, 6))

    def shift_appearance(shift):
        return FeatureSet.from_arrays({**cases.features.arrays, APPEARANCE: appearance + shift})

    stage = OutOfDistributionStage.from_training_data(shift_appearance(0), cases.labels)
    assert stage.detect_out_of_distribution(shift_appearance([1.5, 0, 0, 0, 0, 0])).mean() < 0.02
    assert stage.detect_out_of_distribution(shift_appearance([0, 0, 0, 0, -3, 0])).all()
