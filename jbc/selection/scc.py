"""The statistical correlation coefficient (SCC) filter, which removes redundant features."""

import numpy as np
from numpy.typing import ArrayLike

from jbc.errors import InputError
from jbc.selection.table import standardize, validate_table

_BATCH_COLUMNS = 512


def scc_filter(features: ArrayLike, labels: ArrayLike, threshold: float = 0.95) -> np.ndarray:
    """Remove constant features, and features that are correlated with a more relevant one.

    Features are visited by decreasing absolute Pearson correlation with the class indicators. A
    feature is retained if the feature's absolute correlation with every retained feature is below
    `threshold`.

    Args:
        features: A finite array [n, d].
        labels: The class label of each row, [n].
        threshold: A correlation in (0, 1]. A value of 1 removes only the constant features.

    Returns:
        The boolean mask [d] of the retained features.

    Example:
        >>> from jbc import selection
        >>> features = [[0, 0, 7], [1, 1, 7], [2, 2, 7], [2, 3, 7]]
        >>> selection.scc_filter(features, [0, 0, 1, 1], threshold=0.9).tolist()
        [True, False, False]
    """
    if not 0 < threshold <= 1:
        raise InputError(
            f"threshold must be greater than 0 and at most 1, not {threshold}.",
            code="invalid_correlation_threshold",
        )
    features, labels = validate_table(features, labels)
    retained = find_uncorrelated_columns(standardize(features), labels, threshold)
    return np.isin(np.arange(features.shape[1]), retained)


def find_uncorrelated_columns(
    standardized: np.ndarray, labels: np.ndarray, threshold: float
) -> np.ndarray:
    """Return the indices of the `standardized` columns that `scc_filter` retains at `threshold`.

    The indices are sorted by decreasing absolute correlation with the class indicators of `labels`.
    """
    indicators = standardize(labels[:, None] == np.arange(labels.max() + 1))
    relevance = np.abs(indicators.T @ standardized).max(axis=0)
    order = np.argsort(-relevance, kind="stable")
    order = order[np.take(standardized.any(axis=0), order)]
    if threshold >= 1:
        return order

    max_product = threshold * len(standardized)
    retained = order[:0]
    # Processing the columns in batches avoids a d × d correlation matrix.
    for start in range(0, len(order), _BATCH_COLUMNS):
        columns = order[start : start + _BATCH_COLUMNS]
        batch = standardized.take(columns, axis=1)
        is_retained = (np.abs(standardized.take(retained, axis=1).T @ batch) < max_product).all(
            axis=0
        )
        is_uncorrelated = np.abs(batch.T @ batch) < max_product
        for index in range(len(columns)):
            if is_retained[index]:
                is_retained[index + 1 :] &= is_uncorrelated[index, index + 1 :]
        retained = np.concatenate([retained, columns[is_retained]])
    return retained
