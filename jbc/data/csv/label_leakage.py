"""Detect numeric columns that encode the label, and would cause data leakage as features."""

import re
from typing import NamedTuple

import numpy as np
import pandas as pd

_LABEL_HEADER_PATTERN = re.compile(r"label|diagnos|malignan|benign|outcome|target", re.IGNORECASE)
# Minimum sample sizes for leakage detection. With fewer rows or patients, a legitimate feature may
# match the label by chance.
_MIN_MATCHED_ROWS = 10
_MIN_PATIENTS_PER_VALUE = 5
_MIN_CLASS_SIZE = 5
_MIN_AUC_ROWS = 20

_MAX_CODE_COUNT = 100
_MAX_GRADE_COUNT = 6
# A legitimate measurement can reach an AUC of 0.97, so only flags and grades have a low threshold.
_CONTINUOUS_AUC_THRESHOLD = 0.98
_DISCRETE_AUC_THRESHOLD = 0.9

# A first pass over a sample of the rows rules out most columns cheaply.
_SCREENING_ROWS = 1000
_SCREENING_ROWS_PER_CLASS = 100
_SCREENING_AUC_MARGIN = 0.1


class _Counts(NamedTuple):
    """The numbers of rows, distinct values, classes and (value, class) pairs in one column.

    Rows with a missing value are not counted.
    """

    rows: int
    values: int
    classes: int
    pairs: int


def is_label_proxy(header: str, values: np.ndarray, labels: np.ndarray, patient_count: int) -> bool:
    """Return whether a column is a copy, a recoding, a one-hot flag or a subtype of the label.

    Args:
        header: The column's name. A name such as `outcome` lowers the evidence required.
        values: The column's values [n], with NaN for missing values.
        labels: The class index of each row [n].
        patient_count: The number of patients that the rows belong to.
    """
    has_label_header = _LABEL_HEADER_PATTERN.search(header)
    sample = _count_distinct(values[:_SCREENING_ROWS], labels[:_SCREENING_ROWS])
    is_many_to_many = sample.pairs > max(sample.values, sample.classes)
    if sample.values > _MAX_CODE_COUNT or (is_many_to_many and not has_label_header):
        return False

    counts = _count_distinct(values, labels)
    if counts.values < 2 or counts.classes < 2:
        return False
    if has_label_header and counts.values <= counts.classes:
        return True
    class_determines_value = counts.pairs == counts.classes
    if class_determines_value and counts.rows >= max(_MIN_MATCHED_ROWS, 2 * counts.classes):
        return True
    value_determines_class = counts.pairs == counts.values
    return value_determines_class and patient_count >= _MIN_PATIENTS_PER_VALUE * counts.values


def compute_column_aucs(matrix: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the best one-versus-rest AUC of each column of `matrix` [n, columns].

    Each AUC is the maximum over the classes in `labels` [n] and over both signs of the column, and
    therefore lies in [0.5, 1].
    """
    class_sizes = np.bincount(labels)
    if len(class_sizes) < 2:
        return np.full(matrix.shape[1], 0.5)
    # A very small class is separable by chance.
    classes = np.flatnonzero(class_sizes >= min(_MIN_CLASS_SIZE, class_sizes.max()))
    mean_ranks = pd.DataFrame(matrix).rank().groupby(labels).mean().to_numpy()[classes]
    positive_counts = class_sizes[classes, None]
    aucs = (mean_ranks - (positive_counts + 1) / 2) / (len(labels) - positive_counts)
    return 0.5 + np.abs(aucs - 0.5).max(0)


def find_near_label_proxies(matrix: np.ndarray, labels: np.ndarray) -> dict[int, float]:
    """Return the AUC, by column index, of each column of `matrix` that nearly predicts `labels`.

    The minimum AUC is 0.9 for a column with at most six distinct values, and 0.98 otherwise.
    """
    if len(labels) < _MIN_AUC_ROWS:
        return {}
    shuffled_labels = pd.Series(labels).sample(frac=1, random_state=0)
    sample_rows = shuffled_labels.groupby(shuffled_labels).head(_SCREENING_ROWS_PER_CLASS).index
    sample, sample_labels = matrix[sample_rows.to_numpy()], labels[sample_rows.to_numpy()]
    distinct_counts = 1 + np.count_nonzero(np.diff(np.sort(sample, axis=0), axis=0), axis=0)
    thresholds = np.where(
        distinct_counts <= _MAX_GRADE_COUNT, _DISCRETE_AUC_THRESHOLD, _CONTINUOUS_AUC_THRESHOLD
    )
    sample_aucs = compute_column_aucs(sample, sample_labels)
    candidates = np.flatnonzero(sample_aucs >= thresholds - _SCREENING_AUC_MARGIN)
    if not len(candidates):
        return {}
    aucs = compute_column_aucs(matrix[:, candidates], labels)
    return {
        int(index): float(auc)
        for index, auc in zip(candidates, aucs, strict=True)
        if auc >= thresholds[index]
    }


def _count_distinct(values: np.ndarray, labels: np.ndarray) -> _Counts:
    is_present = ~np.isnan(values)
    codes, unique_values = pd.factorize(values[is_present])
    unique_pairs = pd.unique(codes * (labels.max() + 1) + labels[is_present])
    class_count = int(np.count_nonzero(np.bincount(labels[is_present])))
    return _Counts(len(codes), len(unique_values), class_count, len(unique_pairs))
