"""Aggregate the scores and labels of cases by patient. Score aggregation uses no test labels."""

from typing import Literal

import numpy as np

from jbc.classifiers.decision import normalise_log_probs, to_log_odds

PatientPooling = Literal["mean", "max"]
_MIN_MIXED_FRACTION = 0.2


def choose_pooling(is_positive: np.ndarray, patients: np.ndarray) -> PatientPooling:
    """Return "max" if many positive patients also have negative cases, and otherwise "mean".

    `is_positive` and `patients` have one element per training case. For a patient with one
    positive case among several, a mean would dilute that case's score.
    """
    positive_counts, case_counts = np.bincount(patients, is_positive), np.bincount(patients)
    mixed_count = np.sum((positive_counts > 0) & (positive_counts < case_counts))
    if mixed_count and mixed_count >= _MIN_MIXED_FRACTION * np.sum(positive_counts > 0):
        return "max"
    return "mean"


def pool_patients(
    log_probs: np.ndarray, patients: np.ndarray, pooling: PatientPooling
) -> np.ndarray:
    """Aggregate `log_probs` [n, ..., classes] to [patients, ..., classes].

    `patients` [n] contains consecutive patient indices from 0. "mean" averages the
    log-probabilities, and "max" selects the case with the highest log-odds of the positive (last)
    class.
    """
    order, case_counts = np.argsort(patients, kind="stable"), np.bincount(patients)
    starts = np.cumsum(case_counts) - case_counts
    if pooling == "mean":
        sums = np.add.reduceat(log_probs[order], starts)
        return normalise_log_probs((sums.T / case_counts).T)
    log_odds = np.moveaxis(to_log_odds(log_probs), 0, -1)
    ranked_rows = np.lexsort(np.broadcast_arrays(-log_odds, patients))
    top_rows = np.moveaxis(ranked_rows[..., starts], -1, 0)
    return np.take_along_axis(log_probs, top_rows[..., None], axis=0)


def aggregate_patient_labels(
    labels: np.ndarray, patients: np.ndarray, severity: np.ndarray
) -> np.ndarray:
    """Return each patient's class of highest `severity` [classes], breaking ties by frequency."""
    counts = np.zeros((patients.max() + 1, len(severity)))
    np.add.at(counts, (patients, labels), 1)
    return np.where(counts > 0, severity * (len(labels) + 1) + counts, -np.inf).argmax(1)
