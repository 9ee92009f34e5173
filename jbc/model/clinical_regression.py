"""The logistic regression that combines clinical columns with a model's image scores.

The clinical columns are not inputs of the head, because an L2 penalty shared with a thousand image
features would shrink the clinical coefficients to zero. This regression reads only the clinical
columns and the out-of-fold image scores, so any type of head is supported.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from jbc.classifiers.cases import Cases
from jbc.classifiers.decision import normalise_log_probs
from jbc.encoders.feature_set import FeatureSet
from jbc.splitting.splits import build_inner_folds

CLINICAL = "clinical.values"
"""The name of the array [n, columns] of clinical numbers and category indices (NaN if missing)."""
# Standard deviations of the normal prior on a coefficient, in log-odds. Cross-validation picks one.
_PRIOR_STDS = (0.02, 0.1, 0.3, 1.0, 3.0)
_SLOPE_PRIOR_STD = 0.5
_FOLD_COUNT = 5
_CLIPPED_FRACTION = 0.02
_NUMERIC = -1


def add_clinical_features(features: FeatureSet, values: np.ndarray) -> FeatureSet:
    """Return `features` with `values` [n, columns] added as `CLINICAL`, if there are columns."""
    if not values.size:
        return features
    array = np.full((features.rows.max() + 1, values.shape[1]), np.nan)
    array[features.rows] = values
    return replace(features, arrays={**features.arrays, CLINICAL: array})


class _EncodedColumn(NamedTuple):
    """The entries of `CovariateEncoder` for one output column."""

    source: int
    category: float
    low: float
    high: float
    mean: float
    scale: float


class CovariateEncoder(NamedTuple):
    """Standardises numeric covariates, one-hot encodes categories, and imputes missing values.

    A missing value is replaced by the mean.
    """

    source: np.ndarray
    """The index [D] of the input column of each output column."""
    category: np.ndarray
    """The category [D] that each output column indicates, or -1 for a numeric column."""
    bounds: np.ndarray
    """The range [2, D] to which numbers are clipped, to limit typing errors such as 540 for 54."""
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray, categorical: Sequence[bool]) -> Self:
        """Return an encoder fitted to `values` [n, columns]. `categorical` flags each column."""
        outputs = []
        for source, column in enumerate(values.T):
            observed = column[~np.isnan(column)]
            if categorical[source] and len(observed):
                for category, count in zip(*np.unique(observed, return_counts=True), strict=True):
                    outputs.append(_EncodedColumn(source, category, 0, 0, count / len(observed), 1))
            else:
                outputs.append(_fit_numeric_column(source, observed))
        sources, categories, low, high, mean, scale = np.array(outputs).T
        return cls(sources.astype(int), categories.astype(int), np.array([low, high]), mean, scale)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Return `values` [n, columns] encoded as [n, D]. Unknown categories count as missing."""
        inputs = values[:, self.source]
        indicators = inputs == self.category
        has_category = indicators @ (self.source[:, None] == self.source)
        one_hot = np.where(has_category, indicators, np.nan)
        encoded = np.where(self.category == _NUMERIC, inputs.clip(*self.bounds), one_hot)
        return np.nan_to_num((encoded - self.mean) * self.scale)


def _fit_numeric_column(source: int, observed: np.ndarray) -> _EncodedColumn:
    """Return the clipping range and standardisation fitted to one column's `observed` values."""
    if not len(observed):
        observed = np.zeros(1)
    low, high = np.quantile(observed, [_CLIPPED_FRACTION, 1 - _CLIPPED_FRACTION], method="nearest")
    if low == high:
        # A rare binary flag lies entirely in one tail, and must not be clipped away.
        low, high = observed.min(), observed.max()
    clipped = observed.clip(low, high)
    scale = 1 / clipped.std() if low < high else 0
    return _EncodedColumn(source, _NUMERIC, low, high, clipped.mean(), scale)


class Regression(NamedTuple):
    """A multinomial logistic regression on covariates and on other models' log-probabilities."""

    kernel: np.ndarray
    """The coefficients of the encoded covariates, [D, classes]."""
    bias: np.ndarray
    """The intercept of each class, [classes]."""
    slopes: np.ndarray
    """The coefficient [models] of each other model's log-probabilities."""

    def predict_log_probs(
        self, covariates: np.ndarray, scores: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the log-probabilities [n, classes] for `covariates` [n, D].

        `scores` [models, n, classes] are the log-probabilities of the other models, if any.
        """
        logits = covariates @ self.kernel + self.bias
        if scores is not None:
            logits += np.tensordot(self.slopes, scores, 1)
        return normalise_log_probs(logits)


def cross_fit_regression(
    cases: Cases,
    covariates: np.ndarray,
    scores: np.ndarray,
    min_slopes: Sequence[float],
    rng: np.random.Generator,
) -> tuple[Regression, np.ndarray]:
    """Choose the prior by cross-validation over patients, and fit the regression to all `cases`.

    Return the regression and its out-of-fold log-probabilities [n, classes]. The other arguments
    are those of `fit_regression`.
    """
    labels, all_rows = cases.labels, np.ones(len(cases), bool)
    validation_masks = []
    if len(np.unique(labels)) > 1:
        masks = build_inner_folds(labels, cases.groups, _FOLD_COUNT, rng)
        validation_masks = [mask for mask in masks if mask.any()]

    def fit_rows(training_mask: np.ndarray, prior_std: float) -> Regression:
        # A patient's images share her clinical values, so together they count as one observation.
        weights = cases.compute_weights(training_mask, 1)[:, -1].astype(float)
        weights *= len(np.unique(cases.groups[training_mask])) / max(weights.sum(), 1)
        return fit_regression(covariates, scores, labels, weights, prior_std, min_slopes)

    def predict_out_of_fold(prior_std: float) -> np.ndarray:
        log_probs = normalise_log_probs(scores.sum(0))
        for mask in validation_masks:
            regression = fit_rows(~mask, prior_std)
            log_probs[mask] = regression.predict_log_probs(covariates[mask], scores[:, mask])
        return log_probs

    candidates = np.array([predict_out_of_fold(prior_std) for prior_std in _PRIOR_STDS])
    label_log_probs = candidates[:, np.arange(len(labels)), labels]
    best = np.argmax(label_log_probs @ cases.compute_weights(all_rows, 1)[:, -1])
    return fit_rows(all_rows, _PRIOR_STDS[best]), candidates[best]


def fit_regression(
    covariates: np.ndarray,
    scores: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    prior_std: float,
    min_slopes: Sequence[float],
) -> Regression:
    """Return the maximum a posteriori regression. It is solved by SciPy, so nothing is compiled.

    Args:
        covariates: The encoded clinical columns [n, D].
        scores: Other models' log-probabilities [models, n, classes]. Their slopes have a prior
            mean of 1.
        labels: The class index [n] of each case.
        weights: The weight [n] of each case.
        prior_std: The standard deviation of the prior on a covariate's coefficient, in log-odds.
        min_slopes: A lower bound for the slope of each model.
    """
    from scipy.optimize import minimize

    model_count, column_count, class_count = len(scores), covariates.shape[1], scores.shape[-1]
    one_hot = np.eye(class_count)[labels]
    # Parameters are optimised in units of their priors. Log-odds are a difference of two logits.
    stds = np.repeat(
        [_SLOPE_PRIOR_STD, prior_std / np.sqrt(2), 1],
        [model_count, column_count * class_count, class_count],
    )

    def unpack(parameters: np.ndarray) -> Regression:
        slope_changes, kernel, bias = np.split(parameters * stds, [model_count, -class_count])
        return Regression(kernel.reshape(column_count, class_count), bias, 1 + slope_changes)

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        log_probs = unpack(parameters).predict_log_probs(covariates, scores)
        errors = weights[:, None] * (np.exp(log_probs) - one_hot)
        gradients = np.tensordot(scores, errors, 2), (covariates.T @ errors).ravel(), errors.sum(0)
        loss = parameters @ parameters / 2 - weights @ np.sum(one_hot * log_probs, axis=1)
        return loss, parameters + stds * np.concatenate(gradients)

    bounds = [((min_slope - 1) / _SLOPE_PRIOR_STD, np.inf) for min_slope in min_slopes]
    bounds += [(-np.inf, np.inf)] * (len(stds) - model_count)
    result = minimize(
        compute_loss_and_gradient, np.zeros_like(stds), jac=True, bounds=bounds, method="L-BFGS-B"
    )
    return unpack(result.x)
