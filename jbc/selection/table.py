"""Validation and scaling of the feature matrix for the filters and cost functions."""

import numpy as np
from numpy.typing import ArrayLike

from jbc.errors import InputError


def validate_table(features: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return `features` as a finite array [n, d], and `labels` encoded as consecutive integers."""
    features, labels = np.asarray(features), np.asarray(labels)
    if features.ndim != 2 or 0 in features.shape:
        raise InputError(
            "features must be a non-empty 2-D array [rows, columns], but has shape "
            f"{features.shape}.",
            code="invalid_feature_shape",
        )
    if labels.shape != features.shape[:1]:
        raise InputError(
            f"labels must have one entry for each of the {len(features)} rows, but has "
            f"shape {labels.shape}.",
            code="labels_shape_mismatch",
        )
    finite = np.isfinite(features).all(axis=0)
    if not finite.all():
        raise InputError(
            f"Column {finite.argmin()} of features contains NaN or infinity. Impute the non-finite "
            "values, or remove the column.",
            code="non_finite_feature",
        )
    return features, np.unique(labels, return_inverse=True)[1]


def scale_to_unit_range(features: np.ndarray) -> np.ndarray:
    """Min-max scale each column of `features` to float32 in [0, 1]; a constant column becomes 0."""
    low = features.min(axis=0).astype(float)
    high = features.max(axis=0).astype(float)
    # Float64 preserves precision for large offsets and tiny scales. Batching the rows avoids a
    # float64 copy of the whole matrix.
    scaled = np.empty(features.shape, np.float32)
    for start in range(0, len(features), 256):
        rows = slice(start, start + 256)
        scaled[rows] = (features[rows] - low) / np.where(high > low, high - low, 1)
    return scaled


def standardize(features: np.ndarray) -> np.ndarray:
    """Scale each column of `features` to mean 0 and variance 1, as float32.

    A constant column becomes 0.
    """
    scaled = scale_to_unit_range(features)
    scaled -= scaled.mean(axis=0, dtype=float).astype(np.float32)
    std = np.sqrt(np.einsum("ij,ij->j", scaled, scaled) / len(scaled))
    scaled /= np.where(std > 0, std, 1)
    return scaled
