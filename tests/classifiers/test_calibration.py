"""Calibration on synthetic cohorts, whose head is overconfident and biased towards one class."""

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.metrics import accuracy_score, balanced_accuracy_score

from jbc.classifiers.calibration import Population, fit_calibration
from jbc.classifiers.cases import Cases
from jbc.classifiers.decision import decide, to_log_odds
from jbc.classifiers.patients import pool_patients
from jbc.classifiers.thresholds import compute_sensitivity_threshold
from jbc.config.decision import DecisionOptions
from jbc.encoders.feature_set import FeatureSet


def generate_cohort(rng, prevalence, count, signal, max_case_count=1, mixed=False):
    """Return the head's log-probabilities, the labels, the patients and the true probabilities.

    With `mixed`, some cases of a positive patient are negative.
    """
    class_count = len(prevalence)
    patients = np.repeat(np.arange(count), rng.integers(1, max_case_count + 1, count))
    labels = rng.choice(class_count, count, p=prevalence)[patients]
    if mixed:
        labels[(rng.random(len(labels)) < 0.6) & (np.diff(patients, prepend=-1) == 0)] = 0
    noise = 0.8 * rng.normal(size=(count, class_count))[patients]
    noise += 0.6 * rng.normal(size=noise.shape)
    evidence = signal * (signal * np.eye(class_count)[labels] + noise)
    head_log_probs = log_softmax(1.3 * evidence + 0.3 * np.eye(class_count)[0], axis=1)
    return (
        head_log_probs,
        labels,
        patients,
        np.exp(log_softmax(evidence + np.log(prevalence), axis=1)),
    )


def calibrate(head_log_probs, labels, patients, **options):
    options = DecisionOptions(**options)
    cases = Cases(
        FeatureSet.from_table(head_log_probs),
        labels[:, None],
        patients,
        patients,
        head_log_probs.shape[1],
    )
    population = Population.from_cases(cases, np.zeros(cases.classes, bool), options)
    return fit_calibration(head_log_probs, cases, population, options)


@pytest.mark.parametrize("signal", [0.3, 1.2])
@pytest.mark.parametrize("class_count", [2, 3, 5, 8])
def test_calibrated_predictions_match_bayes_optimal_accuracy(class_count, signal):
    rng, prevalence = np.random.default_rng(class_count), np.geomspace(1, 0.04, class_count)
    prevalence /= prevalence.sum()
    calibration, _ = calibrate(*generate_cohort(rng, prevalence, 1500, signal, 4)[:3])
    head_log_probs, labels, _, true_probabilities = generate_cohort(rng, prevalence, 20_000, signal)
    log_probs = calibration.apply(head_log_probs[:, None])[:, 0]
    assert np.abs(np.exp(log_probs) - true_probabilities).mean() < 0.02
    predictions = decide(log_probs, calibration.threshold, calibration.refer_below)
    assert predictions.refer.mean() == pytest.approx(0.1, abs=0.03)
    for metric, optimal_scores in [
        (balanced_accuracy_score, true_probabilities / prevalence),
        (accuracy_score, true_probabilities),
    ]:
        if (metric is balanced_accuracy_score) == (class_count == 2):
            assert (
                metric(labels, predictions.predicted)
                > metric(labels, optimal_scores.argmax(1)) - 0.02
            )
            assert metric(labels, predictions.predicted) >= metric(labels, log_probs.argmax(1))


@pytest.mark.parametrize(
    ("class_count", "count", "max_case_count", "mixed", "target"),
    [
        (2, 200, 1, False, 0.9),
        (3, 500, 1, False, 0.95),
        (2, 150, 8, True, 0.8),
        (8, 600, 4, False, 0.9),
    ],
)
def test_assured_sensitivity_is_met_in_90_percent_of_cohorts(
    class_count, count, max_case_count, mixed, target
):
    rng, prevalence, sensitivities = (
        np.random.default_rng(0),
        np.full(class_count, 1 / class_count),
        [],
    )
    for _ in range(60):
        training_cohort = generate_cohort(rng, prevalence, count, 1.0, max_case_count, mixed)[:3]
        calibration, is_assured = calibrate(*training_cohort, sensitivity=target)
        assert is_assured
        head_log_probs, labels, *_ = generate_cohort(
            rng, prevalence, count // 4, 1.0, max_case_count, mixed
        )
        predictions = decide(
            calibration.apply(head_log_probs[:, None])[:, 0], calibration.threshold, 0
        ).predicted
        sensitivities.append(np.mean(predictions[labels == class_count - 1] == class_count - 1))
    assert np.mean(np.array(sensitivities) >= target) >= 0.9
    assert np.mean(sensitivities) < 1 - (1 - target) / 10, "the threshold must not be trivially low"


def test_sensitivity_is_not_assured_by_many_images_of_few_patients():
    training_cohort = generate_cohort(np.random.default_rng(0), [0.5, 0.5], 40, 1.0, 50)[:3]
    assert not calibrate(*training_cohort, sensitivity=0.95)[1]


def test_prevalence_option_shifts_scores_and_keeps_predictions():
    rng = np.random.default_rng(0)
    training_cohort = generate_cohort(rng, [0.5, 0.5], 2000, 1.0)[:3]
    (data_calibration, _), (rare_calibration, _) = (
        calibrate(*training_cohort),
        calibrate(*training_cohort, prevalence=0.03),
    )
    head_log_probs, *_, true_probabilities = generate_cohort(rng, [0.97, 0.03], 5000, 1.0)
    before, after = (
        calibration.apply(head_log_probs[:, None])[:, 0]
        for calibration in (data_calibration, rare_calibration)
    )
    assert np.abs(np.exp(after) - true_probabilities).mean() < 0.005
    np.testing.assert_allclose(
        to_log_odds(before) - data_calibration.threshold,
        to_log_odds(after) - rare_calibration.threshold,
        atol=1e-9,
    )


def test_max_pooling_gets_separate_patient_threshold():
    rng = np.random.default_rng(0)
    calibration, _ = calibrate(*generate_cohort(rng, [0.5, 0.5], 300, 1.0, 30, mixed=True)[:3])
    head_log_probs, labels, patients, _ = generate_cohort(
        rng, [0.5, 0.5], 2000, 1.0, 30, mixed=True
    )
    max_log_odds = to_log_odds(
        pool_patients(calibration.apply(head_log_probs[:, None])[:, 0], patients, "max")
    )
    is_positive = np.bincount(patients, labels) > 0
    patient_accuracy, case_threshold_accuracy = (
        balanced_accuracy_score(is_positive, max_log_odds >= threshold)
        for threshold in (calibration.patient_threshold, calibration.threshold)
    )
    assert patient_accuracy > case_threshold_accuracy + 0.08


def test_patient_threshold_is_specific_without_negative_training_patients():
    rng, patients = np.random.default_rng(0), np.repeat(np.arange(40), 50)
    labels = 1 * (rng.random(2000) < 0.3)
    evidence = 2 * (2 * labels - 1 + rng.normal(size=2000))
    head_log_probs = log_softmax(np.outer(evidence, [0, 1]), axis=1)
    calibration, _ = calibrate(head_log_probs, labels, patients)
    scores = to_log_odds(calibration.apply(head_log_probs[:, None])[:, 0])
    negative_max_scores = rng.choice(scores[labels == 0], (100, 50)).max(1)
    assert np.mean(negative_max_scores < calibration.patient_threshold) > 0.8
    assert np.mean(scores.reshape(40, 50).max(1) >= calibration.patient_threshold) > 0.8


def test_class_absent_from_validation_cases_is_still_predicted():
    head_log_probs, labels, patients, _ = generate_cohort(
        np.random.default_rng(0), [1 / 3] * 3, 3000, 1.0
    )
    cases = Cases(FeatureSet.from_table(head_log_probs), labels[:, None], patients, patients, 3)
    options, validation_rows = DecisionOptions(), np.flatnonzero(labels < 2)
    population = Population.from_cases(cases, np.zeros(3, bool), options)
    calibration, _ = fit_calibration(
        head_log_probs[validation_rows], cases.take(validation_rows), population, options, 2.0
    )
    assert np.mean(calibration.apply(head_log_probs[labels == 2, None]).argmax(-1) == 2) > 0.5


@pytest.mark.parametrize(("target", "min_count"), [(0.8, 19), (0.9, 38), (0.95, 78), (0.98, 198)])
def test_sensitivity_assurance_needs_documented_patient_count(target, min_count):
    for patient_count in (min_count - 1, min_count):
        patients = np.arange(patient_count)
        assert compute_sensitivity_threshold(1.0 * patients, patients >= 0, patients, target)[
            1
        ] == (patient_count == min_count)


def test_calibration_bounds_log_odds_for_ten_correct_patients():
    labels = np.arange(10) % 2
    head_log_probs = log_softmax(np.eye(2)[labels] * np.linspace(300, 900, 10)[:, None], axis=1)
    calibration, _ = calibrate(head_log_probs, labels, np.arange(10))
    log_odds = to_log_odds(calibration.apply(head_log_probs[:, None])[:, 0])
    assert ((log_odds > calibration.threshold) == labels).all()
    assert 3 < np.median(abs(log_odds)) < 6
