"""The linear models that the stages share: PCA, stain projection, whitening and ridge."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import scipy

from jbc.classifiers.cases import TEMPERATURES, InnerFolds
from jbc.classifiers.decision import normalise_log_probs
from jbc.classifiers.scaling import Scaling
from jbc.encoders.feature_set import FeatureSet

_MIN_RELATIVE_EIGENVALUE = 1e-5
# Added to each eigenvalue of the correlation matrix, whose mean eigenvalue is 1.
_WHITENING_SHRINKAGE = 0.5
# Bounds on the standard deviation of the out-of-fold log-odds. At the training site, stain often
# predicts the class, so a stain-invariant model can appear uninformative. Without the lower bound,
# temperature scaling would suppress it at the other sites too.
_MIN_LOG_ODDS_STD, _MAX_LOG_ODDS_STD = 1.0, 4.0


def compute_principal_axes(rows: np.ndarray, max_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return up to `max_count` right singular vectors [D, k] of the uncentred `rows` [n, D].

    The second result [k] is the mean square of the rows along each vector.
    """
    if not (max_count and rows.any()):
        return np.zeros((rows.shape[1], 0), rows.dtype), np.zeros(0, rows.dtype)
    is_wide = len(rows) < rows.shape[1]
    gram = rows @ rows.T if is_wide else rows.T @ rows
    eigenvalues, eigenvectors = scipy.linalg.eigh(gram, driver="evd")
    is_significant = eigenvalues > _MIN_RELATIVE_EIGENVALUE * eigenvalues[-1]
    indices = np.flatnonzero(is_significant)[::-1][:max_count]
    axes = eigenvectors[:, indices]
    if is_wide:
        axes = rows.T @ axes / np.sqrt(eigenvalues[indices])
    return axes, eigenvalues[indices] / len(rows)


class StainProjection(NamedTuple):
    """A standardisation, followed by the removal of the directions in which stain varies."""

    mean: np.ndarray
    scale: np.ndarray
    directions: np.ndarray
    """The orthonormal stain directions that the projection removes, [D, k]."""

    @classmethod
    def fit(cls, vectors: np.ndarray, shifts: np.ndarray | None = None, rank: int = 0) -> Self:
        """Return a projection of `vectors` [n, D] that removes up to `rank` axes of `shifts`.

        `shifts` [m, D] are the changes in a sample of vectors under restaining, whose principal
        axes
        are removed. If `shifts` is None, the result only standardises. No labels are used.
        """
        _, mean, scale = Scaling.fit(FeatureSet.from_table(vectors))
        if shifts is None:
            shifts = vectors[:0]
        # A higher rank would begin to remove the variation between images.
        directions, _ = compute_principal_axes(shifts * scale, min(rank, len(shifts) // 2))
        return cls(mean, scale, directions)

    def apply(self, vectors: np.ndarray) -> np.ndarray:
        """Return `vectors` [n, D] standardised, with the stain directions removed."""
        standardised = (vectors - self.mean) * self.scale
        return standardised - standardised @ self.directions @ self.directions.T


class Whitening(NamedTuple):
    """The map `(rows - mean) @ matrix`: a stain projection, then shrunk ZCA whitening."""

    mean: np.ndarray
    matrix: np.ndarray

    @classmethod
    def fit(cls, rows: np.ndarray, projection: StainProjection) -> Self:
        """Return the whitening of `rows` [n, D], the data of the fitted `projection`.

        No labels are used.
        """
        projected = projection.apply(rows)
        variances, axes = scipy.linalg.eigh(projected.T @ projected / len(rows), driver="evd")
        # With fewer rows than columns, the small eigenvalues are sampling noise.
        shrinkage = _WHITENING_SHRINKAGE + rows.shape[1] / len(rows)
        # Rotating back keeps each output column as close as possible to its input column.
        matrix = axes / np.sqrt(variances + shrinkage) @ axes.T
        matrix -= projection.directions @ (projection.directions.T @ matrix)
        matrix *= projection.scale[:, None]
        return cls(projection.mean, matrix.astype(np.float32))

    def compose(self, kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the kernel and bias on raw rows that equal `kernel` [D, M] on whitened rows."""
        kernel = self.matrix @ kernel
        return kernel, -self.mean @ kernel


class LinearTerm(NamedTuple):
    """The contribution `features @ kernel + bias` of one feature array to the logits."""

    kernel: np.ndarray
    """The weights that map the feature array to logits, [D, labels, classes]."""
    bias: np.ndarray
    """The offset that is added to the logits, [labels, classes]."""


class RidgeInput(NamedTuple):
    """The stain projection of one feature array, and that array's weight in the ensemble."""

    projection: StainProjection
    weight: float


@dataclass(frozen=True)
class RidgeEnsemble:
    """A weighted mean of class-balanced ridge regressions, one on each feature array."""

    inputs: Mapping[str, RidgeInput]
    l2: float
    """The L2 penalty, relative to the total variance of an input array."""

    def fit(self, folds: InnerFolds) -> tuple[dict[str, LinearTerm], np.ndarray]:
        """Fit the ensemble in each of the `folds`, and choose its temperature.

        Return the terms of the last fold, and the out-of-fold log-probabilities
        [validation rows, classes] of the last label.
        """
        terms, logits = {}, np.zeros((*folds.cases.targets.shape, folds.cases.classes))
        for name in self.inputs:
            terms[name], input_logits = self._fit_input(folds, name)
            logits += input_logits
        logits = logits[folds.validation_rows]
        # With two classes, this is the standard deviation of the log-odds.
        std = np.sqrt(2 * logits[:, -1].var(axis=1, ddof=1).mean()) + 1e-12
        target_stds = _MAX_LOG_ODDS_STD * TEMPERATURES[0] / TEMPERATURES
        gains = np.maximum(target_stds, _MIN_LOG_ODDS_STD) / std
        validation = folds.evaluate(normalise_log_probs(np.multiply.outer(gains, logits))[None])
        gain = gains[np.searchsorted(TEMPERATURES, validation.temperature[0])]
        terms = {
            name: LinearTerm(gain * term.kernel, gain * term.bias) for name, term in terms.items()
        }
        return terms, validation.log_probabilities[0]

    def _fit_input(self, folds: InnerFolds, name: str) -> tuple[LinearTerm, np.ndarray]:
        """Return the last fold's linear term and the out-of-fold logits for the array `name`."""
        cases, (projection, input_weight) = folds.cases, self.inputs[name]
        one_hot = cases.targets[..., None] == np.arange(cases.classes)
        vectors, logits = projection.apply(cases.features[name]), np.zeros(one_hot.shape)
        for training_mask, case_weights in zip(folds.training_mask, folds.weights, strict=True):
            solutions = [
                fit_ridge(vectors, one_hot[:, label], weights, self.l2)
                for label, weights in enumerate(case_weights.T)
            ]
            kernel = input_weight * np.stack([kernel for kernel, _ in solutions], axis=-2)
            bias = input_weight * np.stack([bias for _, bias in solutions], axis=-2)
            logits[~training_mask] = np.tensordot(vectors[~training_mask], kernel, 1) + bias
        # The kernel lies in the span of the projected vectors, so it ignores the removed
        # directions, and only the standardisation remains to be multiplied in.
        kernel = kernel * projection.scale[:, None, None]
        return LinearTerm(kernel, bias - np.tensordot(projection.mean, kernel, 1)), logits


def fit_ridge(
    vectors: np.ndarray, targets: np.ndarray, weights: np.ndarray, l2: float
) -> tuple[np.ndarray, np.ndarray]:
    """Regress `targets` [n, k] on `vectors` [n, D], and return the kernel [D, k] and bias [k].

    Rows have `weights` [n]. The penalty is `l2` times the weighted sum of squares of the centred
    vectors.
    """
    from sklearn.linear_model import ridge_regression

    is_used = weights > 0
    if not is_used.any():
        return np.zeros((vectors.shape[1], targets.shape[1])), np.zeros(targets.shape[1])
    vectors, targets = vectors[is_used].astype(float), targets[is_used]
    weights = weights[is_used].astype(float)
    vector_mean = np.average(vectors, axis=0, weights=weights)
    target_mean = np.average(targets, axis=0, weights=weights)
    vectors -= vector_mean
    penalty = l2 * weights @ np.sum(vectors**2, axis=1) + 1e-9
    kernel = ridge_regression(vectors, targets - target_mean, penalty, sample_weight=weights).T
    return kernel, target_mean - vector_mean @ kernel
