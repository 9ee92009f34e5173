"""Detect precomputed embeddings whose encoder differs from the encoder of the training data.

A per-column range check can miss such embeddings. The Mahalanobis distance detects the change in
the mean vector and in the correlations between columns.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jbc.classifiers.scaling import Scaling
from jbc.data.vectors.provenance import ENCODER, FeatureProvenance
from jbc.encoders.feature_set import FEATURES, FeatureSet
from jbc.model.clinical_regression import CLINICAL
from jbc.splitting.feature_similarity import MIN_EMBEDDING_COLUMNS

_UNNAMED_ENCODER = "encoder.unnamed"
# The columns that `jbc embed` writes include a hash of the encoder.
_HASHED_COLUMN = re.compile(r"(view|robust)[\d-]*_[0-9a-f]{6}_\d+")
_MAX_COMPONENTS, _MIN_ROWS_PER_COMPONENT = 32, 4
_MAX_FITTED_ROWS, _MAX_ROWS_PER_BAG = 2048, 16
_MIN_CASES, _FOLD_COUNT = 8, 4
_MIN_RESIDUAL_VARIANCE = 0.01
# The distance limit is `_LIMIT_FACTOR` times the `_QUANTILE` of the held-out distances. The factor
# lets embeddings from other sites pass the check.
_LIMIT_FACTOR, _QUANTILE = 1.35, 0.95
_MIN_LIMIT = 0.75
_SMALL_BAG_ALLOWANCE = 4
# A calibration case beyond this multiple of the median distance does not widen the limit.
_OUTLIER_FACTOR = 1.75


@dataclass(frozen=True)
class ProbabilisticPca:
    """A Gaussian whose covariance has a few principal axes and an isotropic remainder."""

    scaling: Scaling
    axes: np.ndarray
    """The orthonormal principal axes [components, D]."""
    variances: np.ndarray
    residual_variance: float

    @classmethod
    def fit(cls, features: FeatureSet) -> Self:
        """Return the Gaussian fitted to a sample of the standardised instances of `features`."""
        from sklearn.utils.extmath import randomized_svd

        case_count = len(features)
        features = features.take(np.arange(0, case_count, 1 + case_count // _MAX_FITTED_ROWS))
        max_count = min(_MAX_FITTED_ROWS // len(features), _MAX_ROWS_PER_BAG)
        instances, _ = features.sample_instances(max_count)
        scaling = Scaling.fit(instances)
        vectors = scaling.apply(instances) / np.float32(np.sqrt(len(instances)))
        row_count, column_count = vectors.shape
        rank = min(_MAX_COMPONENTS, row_count // _MIN_ROWS_PER_COMPONENT, column_count // 2)
        _, stds, axes = randomized_svd(vectors, max(rank, 1), random_state=0)
        residual_total = np.sum(vectors**2) - np.sum(stds**2)
        residual_variance = float(residual_total / max(column_count - len(stds), 1))
        residual_variance = max(residual_variance, _MIN_RESIDUAL_VARIANCE)
        return cls(scaling, axes, np.maximum(stds**2, residual_variance), residual_variance)

    def compute_distance(self, features: FeatureSet) -> np.ndarray:
        """Return the Mahalanobis distance [n] of each row or bag mean, divided by sqrt(D)."""
        vectors = self.scaling.apply(features)
        components = vectors @ self.axes.T
        residuals = vectors - components @ self.axes
        squares = np.sum(components**2 / self.variances, axis=1)
        squares += np.sum(residuals**2, axis=1) / self.residual_variance
        mean_squares = squares / vectors.shape[1]
        if features.ragged:
            # The mean of a small bag has a larger sampling error.
            mean_squares = mean_squares / (1 + _SMALL_BAG_ALLOWANCE / features.sizes)
        return np.sqrt(mean_squares)


@dataclass(frozen=True)
class EncoderShiftCheck:
    """An upper limit on the Mahalanobis distance of an embedding from the training data."""

    gaussian: ProbabilisticPca
    limit: float

    @classmethod
    def fit(cls, features: FeatureSet) -> Self | None:
        """Return the fitted check, or None if `features` are not precomputed embeddings."""
        if features.arrays.keys() - {CLINICAL} != {FEATURES} or len(features) < _MIN_CASES:
            return None
        if not features.ragged and features[FEATURES].shape[1] < MIN_EMBEDDING_COLUMNS:
            return None
        features = features.select([FEATURES])
        # Runs of consecutive rows keep most patients' cases in one fold.
        folds = np.arange(len(features)) * 2 * _FOLD_COUNT // len(features) % _FOLD_COUNT
        held_out_distances = []
        for fold in range(_FOLD_COUNT):
            gaussian = ProbabilisticPca.fit(features.take(folds != fold))
            held_out_distances.append(gaussian.compute_distance(features.take(folds == fold)))
        limit = _LIMIT_FACTOR * np.quantile(np.concatenate(held_out_distances), _QUANTILE)
        return cls(ProbabilisticPca.fit(features), max(float(limit), _MIN_LIMIT))

    def detect(self, features: FeatureSet) -> np.ndarray:
        """Return a mask [n] of the cases whose Mahalanobis distance exceeds the limit."""
        return self.gaussian.compute_distance(features) > self.limit

    def widen(self, features: FeatureSet) -> Self:
        """Return a check whose limit admits cases like the calibration cases in `features`."""
        distances = self.gaussian.compute_distance(features)
        max_distance = distances[distances <= _OUTLIER_FACTOR * np.median(distances)].max()
        return replace(self, limit=max(self.limit, float(_LIMIT_FACTOR * max_distance)))


def mark_unnamed_encoder(features: FeatureSet, provenance: FeatureProvenance) -> FeatureSet:
    """Return `features` with the marker `_UNNAMED_ENCODER` if `provenance` names no encoder."""
    if ENCODER in provenance:
        return features
    marker = np.ones((len(features.arrays[FEATURES]), 1), bool)
    return replace(features, arrays={**features.arrays, _UNNAMED_ENCODER: marker})


def is_encoder_verified(
    features: FeatureSet, provenance: FeatureProvenance, columns: Sequence[str]
) -> bool:
    """Return whether a model's `provenance` or `columns` identify the encoder of `features`."""
    is_named = ENCODER in provenance and _UNNAMED_ENCODER not in features.arrays
    return is_named or any(_HASHED_COLUMN.fullmatch(column) for column in columns[:1])
