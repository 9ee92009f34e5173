"""Feature rankings that set each feature's inclusion probability in the initial population."""

import numpy as np

from jbc.selection.folds import sample_balanced
from jbc.selection.relief import relieff
from jbc.selection.ridge import encode_targets, to_weighted_least_squares

# The fraction of the columns that each round of recursive feature elimination retains.
_RETAINED_FRACTION = 0.85
_MAX_RELIEF_ROWS = 2048


def compute_ridge_probabilities(
    standardized: np.ndarray, labels: np.ndarray, penalty: float, subset_size: float
) -> np.ndarray:
    """Return each column's inclusion probability, from its rank in `rank_by_ridge_elimination`.

    The probability is 1 / (1 + ((rank + 0.5) / `subset_size`)⁴), about 1/2 at rank `subset_size`.
    """
    rank = np.argsort(rank_by_ridge_elimination(standardized, labels, penalty))
    return 1 / (1 + ((rank + 0.5) / subset_size) ** 4)


def rank_by_ridge_elimination(
    standardized: np.ndarray, labels: np.ndarray, penalty: float
) -> np.ndarray:
    """Return the column indices, most important first, by recursive feature elimination.

    Each round fits a class-balanced ridge classifier with `penalty`, and removes the columns with
    the smallest coefficients.
    """
    factor, targets, _ = to_weighted_least_squares(
        standardized.copy(), labels, encode_targets(labels)
    )
    row_count, active_count = factor.shape
    order = np.arange(active_count)
    gram = None
    while active_count > 1:
        if active_count > row_count:
            # With more columns than rows, the dual system is smaller than the primal.
            active_columns = factor[:, order[:active_count]]
            coefficients = active_columns.T @ _solve(
                active_columns @ active_columns.T, targets, penalty
            )
        else:
            if gram is None:
                active_columns = factor.take(order[:active_count], axis=1)
                gram, moments = active_columns.T @ active_columns, active_columns.T @ targets
            coefficients = _solve(gram, moments, penalty)
        ranked = np.argsort(-np.sum(coefficients**2, axis=1), kind="stable")
        order[:active_count] = order[ranked]
        active_count = int(active_count * _RETAINED_FRACTION)
        if gram is not None:
            gram = gram[ranked[:active_count]][:, ranked[:active_count]]
            moments = moments[ranked[:active_count]]
    return order


def _solve(gram: np.ndarray, right_side: np.ndarray, penalty: float) -> np.ndarray:
    """Solve (`gram` + `penalty` · I) x = `right_side` for x."""
    return np.linalg.solve(gram + penalty * np.eye(len(gram)), right_side).astype(np.float32)


def compute_relief_scales(
    standardized: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the ReliefF weight of each column, clipped at 0 and scaled to a maximum of 1.

    If no weight is positive, the result is 1 for every column.
    """
    rows = sample_balanced(np.arange(len(labels)), labels, _MAX_RELIEF_ROWS, rng)
    weights = np.maximum(relieff(standardized[rows], labels[rows]), 0)
    return weights / weights.max() if weights.any() else np.ones_like(weights)
