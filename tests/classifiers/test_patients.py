"""The aggregation of scores and labels by patient."""

import numpy as np

from jbc.classifiers.decision import to_log_odds
from jbc.classifiers.patients import aggregate_patient_labels, choose_pooling, pool_patients


def test_pool_patients_computes_mean_or_max():
    log_odds, patients = np.array([3.0, -2.0, -1.0, -1.0]), np.array([0, 1, 0, 0])
    log_probs = -np.logaddexp(0, np.stack([log_odds, -log_odds], 1))
    two_labels = np.stack([log_probs[:, ::-1], log_probs], 1)
    np.testing.assert_allclose(to_log_odds(pool_patients(log_probs, patients, "mean")), [1 / 3, -2])
    np.testing.assert_allclose(
        to_log_odds(pool_patients(two_labels, patients, "max")), [[1, 3], [2, -2]]
    )


def test_patient_label_has_highest_severity_and_mixed_labels_select_max_pooling():
    labels, patients = np.array([0, 0, 0, 3, 1, 2, 2, 0]), np.array([0, 0, 0, 0, 1, 1, 1, 2])
    assert aggregate_patient_labels(labels, patients, np.array([0, 1, 1, 3])).tolist() == [3, 2, 0]
    assert choose_pooling(labels == 3, patients) == "max"
    assert choose_pooling(patients == 1, patients) == "mean"
