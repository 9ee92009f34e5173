"""Weighted classification metrics, vectorised over bootstrap draws.

Case weights have the shape [draws, n]. A bootstrap draw is a row of resampling counts, and a row of
ones produces the unweighted metric.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

CALIBRATION_BINS = 10
NO_PREDICTION = -1


class Outcomes(NamedTuple):
    """The labels and predictions of n test cases. The last class is the positive class."""

    labels: np.ndarray
    """The true class index of each case."""
    predicted: np.ndarray
    """The predicted class index of each case, or `NO_PREDICTION`, which counts as an error."""
    probabilities: np.ndarray
    """The class probabilities, [n, classes]."""
    ranking: np.ndarray
    """The scores by which AUC ranks the cases, [n, classes].

    With two classes the scores are log-odds, because saturated probabilities tie.
    """
    folds: np.ndarray
    """The cross-validation fold that tested each case."""
    repeats: np.ndarray
    """The repeat of the cross-validation that tested each case."""
    patients: np.ndarray
    """The patient index of each case."""
    groups: np.ndarray
    """The index of each case's split group (a patient or a proxy), which is the resampling unit."""

    @classmethod
    def from_table(cls, table: pd.DataFrame, classes: Sequence[str]) -> Self:
        """Build the outcomes from a `table` with the columns of predictions.csv or patients.csv."""
        class_index = pd.Index(classes)
        if len(classes) > 2:
            probabilities = ranking = table[[f"score_{name}" for name in classes]].to_numpy(float)
        else:
            probabilities = np.column_stack([1 - table["score"], table["score"]])
            ranking = np.outer(table["log_odds"], [-1, 1])
        folds = table["fold"].to_numpy()
        return cls(
            labels=class_index.get_indexer(table["label"]),
            predicted=class_index.get_indexer(table["predicted"]),
            probabilities=probabilities,
            ranking=ranking,
            folds=folds,
            repeats=table["repeat"].to_numpy() if "repeat" in table else np.ones_like(folds),
            patients=pd.factorize(get_patient_ids(table))[0],
            groups=pd.factorize(table["split_group"])[0],
        )

    def take(self, rows: np.ndarray) -> "Outcomes":
        """Return the cases selected by `rows`, an index array or a boolean mask."""
        return Outcomes(*(field[rows] for field in self))

    def to_one_vs_rest(self, positive_classes: Sequence[int]) -> "Outcomes":
        """Return binary outcomes in which class 1 is the union of `positive_classes`."""
        predicted = np.isin(self.predicted, positive_classes).astype(int)
        positive_probability = self.probabilities[:, positive_classes].sum(1)
        positive_score = self.ranking[:, positive_classes].sum(1)
        return self._replace(
            labels=np.isin(self.labels, positive_classes).astype(int),
            predicted=np.where(self.predicted == NO_PREDICTION, NO_PREDICTION, predicted),
            probabilities=np.column_stack([1 - positive_probability, positive_probability]),
            ranking=np.outer(positive_score, [-1, 1]),
        )

    @property
    def ranked_classes(self) -> range:
        """The indices of the classes whose one-vs-rest AUCs are averaged.

        A binary task uses only the positive class, which has index 1.
        """
        class_count = self.ranking.shape[1]
        return range(1, 2) if class_count == 2 else range(class_count)


def get_patient_ids(table: pd.DataFrame) -> pd.Series:
    """Return the `patient` column of `table`, with the case's `id` where the patient is empty."""
    return table["patient"].where(table["patient"] != "", table.get("id"))


def _sum_by_bin(weights: np.ndarray, bins: np.ndarray, bin_count: int) -> np.ndarray:
    """Return the sums [draws, bin_count] of `weights` [draws, n], grouped by `bins` [n]."""
    case_count = len(bins)
    one_hot = sparse.csr_array(
        (np.ones(case_count), (np.arange(case_count), bins)), shape=(case_count, bin_count)
    )
    return weights @ one_hot


def _divide(numerator: np.ndarray, denominator: np.ndarray, default: float = np.nan) -> np.ndarray:
    """Return `numerator / denominator`, with `default` where `denominator` is not positive."""
    result = np.full(np.shape(numerator), default, float)
    return np.divide(numerator, denominator, out=result, where=denominator > 0)


def _average_ignoring_nan(values: np.ndarray) -> np.ndarray:
    """Average `values` over axis 0 as `np.nanmean` does, with no warning for an all-NaN slice."""
    return _divide(np.nansum(values, axis=0), (~np.isnan(values)).sum(0))


def _count_pairs(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted counts [2, draws] of concordant and of all positive-negative pairs.

    A pair is concordant if the positive case has the higher score. A tie counts as half.
    """
    unique_scores, ranks = np.unique(scores, return_inverse=True)
    totals = _sum_by_bin(weights, 2 * ranks + is_positive, 2 * len(unique_scores))
    negatives, positives = totals[:, 0::2], totals[:, 1::2]
    negatives_below = np.cumsum(negatives, axis=1) - negatives / 2
    return np.array([(positives * negatives_below).sum(1), positives.sum(1) * negatives.sum(1)])


def _count_pairs_by_stratum(
    outcomes: Outcomes, weights: np.ndarray, strata: np.ndarray
) -> np.ndarray:
    """Return the one-vs-rest pair counts [2, strata, classes, draws] within each of `strata`.

    The first axis contains the concordant and the total count, as in `_count_pairs`.
    """
    pair_counts = []
    for stratum in np.unique(strata):
        rows = strata == stratum
        subset, subset_weights = outcomes.take(rows), weights[:, rows]
        pair_counts.append(
            [
                _count_pairs(subset.ranking[:, label], subset.labels == label, subset_weights)
                for label in subset.ranked_classes
            ]
        )
    return np.moveaxis(np.array(pair_counts), 2, 0)


def compute_pooled_auc(outcomes: Outcomes, weights: np.ndarray) -> np.ndarray:
    """Compute the AUC [draws] of the pooled folds, averaged over repeats and `ranked_classes`."""
    concordant, total = _count_pairs_by_stratum(outcomes, weights, outcomes.repeats)
    return _average_ignoring_nan(_average_ignoring_nan(_divide(concordant, total)))


def compute_auc_within_folds(outcomes: Outcomes, weights: np.ndarray) -> np.ndarray:
    """Compute the AUC [draws] over pairs from the same fold, weighting folds by pair count."""
    concordant, total = _count_pairs_by_stratum(outcomes, weights, outcomes.folds).sum(1)
    return _average_ignoring_nan(_divide(concordant, total))


def rescale_to_prevalence(
    outcomes: Outcomes, weights: np.ndarray, prevalence: np.ndarray | None
) -> np.ndarray:
    """Rescale `weights` [draws, n] so that each class's weights sum to `prevalence` [classes].

    If `prevalence` is None, `weights` is returned unchanged.
    """
    if prevalence is None:
        return weights
    class_totals = _sum_by_bin(weights, outcomes.labels, len(prevalence))
    class_scales = _divide(np.tile(prevalence, (len(weights), 1)), class_totals, default=0)
    return weights * class_scales[:, outcomes.labels]


def compute_calibration_bins(outcomes: Outcomes) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the probability, the observed event and the reliability bin of each case, each [n].

    The event is that the label is the positive class or, with more than two classes, the most
    probable class.
    """
    case_count, class_count = outcomes.probabilities.shape
    if class_count == 2:
        event_classes = np.ones(case_count, int)
    else:
        event_classes = outcomes.probabilities.argmax(1)
    probability = outcomes.probabilities[np.arange(case_count), event_classes]
    bins = np.minimum(probability * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(int)
    return probability, outcomes.labels == event_classes, bins


def compute_calibration_gaps(outcomes: Outcomes, weights: np.ndarray) -> np.ndarray:
    """Return each reliability bin's weighted predicted minus observed frequency, [draws, bins].

    The absolute values in a row sum to the expected calibration error.
    """
    probability, observed, bins = compute_calibration_bins(outcomes)
    gaps = _sum_by_bin(weights * (probability - observed), bins, CALIBRATION_BINS)
    return gaps / weights.sum(1, keepdims=True)


def compute_weighted_metrics(
    outcomes: Outcomes, weights: np.ndarray, prevalence: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Compute each metric [draws] under `weights` [draws, n]. An undefined metric is NaN.

    Precision, recall, specificity, PPV, NPV, F1 and G-mean refer to the positive class. PPV and
    NPV are at `prevalence` [classes], or else at the prevalence of the cases.
    """
    auc = compute_pooled_auc(outcomes, weights)
    has_several_folds = np.ptp(outcomes.folds) > 0
    auc_within_folds = compute_auc_within_folds(outcomes, weights) if has_several_folds else auc
    return {
        "auc": auc,
        "auc_within_folds": auc_within_folds,
        **_compute_confusion_metrics(_count_confusions(outcomes, weights), prevalence),
        "recognition_rate": _compute_recognition_rate(outcomes, weights),
    }


def _count_confusions(outcomes: Outcomes, weights: np.ndarray) -> np.ndarray:
    """Return confusion matrices [draws, classes, 1 + classes]. Column 0 is `NO_PREDICTION`."""
    class_count = outcomes.ranking.shape[1]
    column_count = class_count + 1
    flat_indices = outcomes.labels * column_count + outcomes.predicted + 1
    counts = _sum_by_bin(weights, flat_indices, class_count * column_count)
    return counts.reshape(-1, class_count, column_count)


def _compute_confusion_metrics(
    counts: np.ndarray, prevalence: np.ndarray | None
) -> dict[str, np.ndarray]:
    """Return the metrics [draws] that depend only on the confusion matrices `counts`, by name."""
    confusion, label_counts = counts[..., 1:], counts.sum(2)
    correct_counts, predicted_counts = np.diagonal(confusion, 0, 1, 2), confusion.sum(1)
    total = label_counts.sum(1)
    true_positives = correct_counts[:, -1]
    positives, predicted_positives = label_counts[:, -1], predicted_counts[:, -1]
    recall = _divide(true_positives, positives)
    specificity = _divide(confusion[:, :-1, :-1].sum((1, 2)), total - positives)

    covariance = correct_counts.sum(1) * total - (label_counts * predicted_counts).sum(1)
    label_variance = total**2 - (label_counts**2).sum(1)
    prediction_variance = total**2 - (counts.sum(1) ** 2).sum(1)

    adjusted = confusion
    if prevalence is not None:
        adjusted = _divide(confusion * prevalence[:, None], label_counts[..., None], default=0)
    return {
        "accuracy": _divide(correct_counts.sum(1), total),
        "balanced_accuracy": _average_ignoring_nan(_divide(correct_counts, label_counts).T),
        "precision": _divide(true_positives, predicted_positives, default=0),
        "recall": recall,
        "specificity": specificity,
        "ppv": _divide(adjusted[:, -1, -1], adjusted[..., -1].sum(1)),
        "npv": _divide(adjusted[:, :-1, :-1].sum((1, 2)), adjusted[..., :-1].sum((1, 2))),
        "f1": _divide(2 * true_positives, (positives + predicted_positives) * (positives > 0)),
        "g_mean": np.sqrt(recall * specificity),
        "mcc": _divide(covariance, np.sqrt(label_variance * prediction_variance), default=0),
    }


def _compute_recognition_rate(outcomes: Outcomes, weights: np.ndarray) -> np.ndarray:
    """Compute BreaKHis's patient recognition rate [draws]: the mean per-patient accuracy."""
    patient_weights = 1 / np.bincount(outcomes.patients)[outcomes.patients]
    is_correct = outcomes.labels == outcomes.predicted
    return weights @ (patient_weights * is_correct) / (weights @ patient_weights)
