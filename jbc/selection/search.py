"""The feature selection pipeline: a correlation filter, a prior, a swarm search and a vote.

The subset with the lowest cross-validated error overfits the few patients in the validation folds.
By default, the search therefore starts from the ranking of a regularised model, minimises a smooth
loss, and returns a vote over all the evaluated subsets.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from jax import Array
from numpy.typing import ArrayLike
from threadpoolctl import ThreadpoolController

from jbc.errors import InputError
from jbc.runtime.randomness import create_numpy_rng
from jbc.selection.costs import Cost, build_cost
from jbc.selection.folds import Fold, create_folds
from jbc.selection.options import SelectionOptions
from jbc.selection.priors import compute_relief_scales, compute_ridge_probabilities
from jbc.selection.scc import find_uncorrelated_columns
from jbc.selection.table import standardize, validate_table
from jbc.selection.wrapper import HostCost, SearchHistory, search_masks

log = logging.getLogger(__name__)

ErrorFunction = Callable[[list[np.ndarray], list[Fold]], np.ndarray]
"""A Python function that maps (column index arrays, folds) to the error of each column subset."""

# With max_share=0, a subset may contain the larger of this fraction and this number of features.
_DEFAULT_FRACTION = 1 / 3
_DEFAULT_SIZE_LIMIT = 10
# The weight of a feature's prior inclusion probability in its vote. The remaining weight goes to
# the fraction of evaluated subsets that contain the feature.
_PRIOR_VOTE_WEIGHT = 1 / 3


class Selection(NamedTuple):
    """The result of `select_features` for d features.

    Args:
        mask: The boolean mask [d] of the selected features, with at least one true entry.
        uncorrelated: The boolean mask [d] of the features that passed the correlation filter.
        history: The lowest cost after each step, [steps]; empty if there was no search.
        front: The Pareto front [members, 2] of (error, feature count), by increasing count.
        votes: Each feature's vote [d], from 0 to 1.

    Example:
        >>> import jax
        >>> from jbc import selection
        >>> options = selection.SelectionOptions(optimizer="none")
        >>> features, labels, key = [[0, 7], [1, 7]], [0, 1], jax.random.key(0)
        >>> result = selection.select_features(features, labels, [0, 1], options, key)
        >>> result.mask.tolist(), result.history.size
        ([True, False], 0)
    """

    mask: np.ndarray
    uncorrelated: np.ndarray
    history: np.ndarray
    front: np.ndarray
    votes: np.ndarray


# Idle BLAS threads busy-wait between these small products and starve XLA's threads, which is up to
# ten times slower on a loaded machine.
@ThreadpoolController().wrap(limits=1, user_api="blas")
def select_features(
    features: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike,
    options: SelectionOptions,
    key: Array,
    errors: ErrorFunction | None = None,
) -> Selection:
    """Select features with a correlation filter followed by a swarm search over subsets.

    The search minimises (1 − w) · error + w · (fraction of features used), where w is
    `options.size_weight`, and the error is the balanced error under grouped cross-validation.

    Args:
        features: A finite array [n, d].
        labels: The class label of each row, [n].
        groups: The group of each row [n], such as a patient id. A group is never split across
            folds.
        options: The settings of the filter and the search.
        key: A JAX random key, which determines the result.
        errors: An optional replacement for `options.classifier`: a function from a list of column
            index arrays and a list of folds to the error of each subset.

    Returns:
        The selected features and the diagnostics of the search.

    Raises:
        InputError: If the shapes disagree, a value is not finite, or every column is constant.

    Example:
        >>> import jax
        >>> import numpy as np
        >>> from jbc import selection
        >>> features = np.random.default_rng(0).normal(size=(60, 4))
        >>> labels, patients = features[:, 2] > 0, np.arange(60)
        >>> options, key = selection.SelectionOptions(max_share=0.25, steps=5), jax.random.key(0)
        >>> selection.select_features(features, labels, patients, options, key).mask.tolist()
        [False, False, True, False]
    """
    features, labels = validate_table(features, labels)
    feature_count = features.shape[1]
    standardized = standardize(features)
    columns = find_uncorrelated_columns(standardized, labels, options.scc)
    if len(columns) == 0:
        raise InputError(
            f"All {feature_count} columns of features are constant, so none can be selected.",
            code="constant_features",
        )
    uncorrelated = _to_mask(columns, feature_count)
    filter_result = Selection(
        uncorrelated, uncorrelated, np.zeros(0), np.zeros((0, 2)), uncorrelated.astype(float)
    )
    if options.optimizer == "none":
        return filter_result
    quota = int((options.max_share or _DEFAULT_FRACTION) * feature_count + 1e-9)
    max_features = min(len(columns), max(quota, 1 if options.max_share else _DEFAULT_SIZE_LIMIT))
    rng = create_numpy_rng(key)
    folds = create_folds(labels, groups, options.folds, options.repeats, rng)
    if not folds:
        log.warning(
            "Skipping the feature search: it requires two classes with at least two patients each."
        )
        selected_columns = columns[:max_features] if options.max_share else columns
        return filter_result._replace(mask=_to_mask(selected_columns, feature_count))

    probabilities, scales = _compute_prior(
        standardized.take(columns, axis=1), labels, options, max_features, rng
    )
    order = np.argsort(-probabilities, kind="stable")
    columns, probabilities = columns[order], probabilities[order]
    cost: Cost | HostCost
    if errors is None:
        standardized = standardized.take(columns, axis=1)
        standardized *= scales[order]
        cost = build_cost(standardized, labels, folds, options, max_features, rng)
    else:
        cost = partial(_compute_host_errors, errors, columns, folds)
    search_history = search_masks(cost, probabilities, max_features, options, key, rng)

    masks = search_history.masks.reshape(-1, len(columns))
    selected = np.flatnonzero(masks[search_history.costs.argmin()])
    votes = np.zeros(feature_count)
    votes[columns] = (1 - _PRIOR_VOTE_WEIGHT) * masks.mean(
        axis=0
    ) + _PRIOR_VOTE_WEIGHT * probabilities
    if options.vote:
        selected = np.argsort(-votes[columns], kind="stable")[: max(quota, len(selected))]
    history = np.minimum.accumulate(search_history.costs.min(axis=1))
    mask = _to_mask(columns[selected], feature_count)
    return Selection(mask, uncorrelated, history, _compute_pareto_front(search_history), votes)


def _to_mask(columns: np.ndarray, feature_count: int) -> np.ndarray:
    return np.isin(np.arange(feature_count), columns)


def _compute_host_errors(
    errors: ErrorFunction, columns: np.ndarray, folds: list[Fold], masks: np.ndarray
) -> np.ndarray:
    """Return the result of `errors` for the subset of `columns` that each of `masks` selects."""
    return errors([columns[np.flatnonzero(mask)] for mask in masks], folds)


def _compute_prior(
    standardized: np.ndarray,
    labels: np.ndarray,
    options: SelectionOptions,
    max_features: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the initial inclusion probabilities and the classifier's scale factors, per column."""
    column_count, prior = standardized.shape[1], options.prior
    uses_ga, uses_knn = options.optimizer == "ga", options.classifier == "knn"
    if prior == "auto":
        prior = "relief" if uses_ga or uses_knn else "ridge"
    unscaled = np.ones(column_count, np.float32)
    if prior == "relief":
        scales = compute_relief_scales(standardized, labels, rng)
        return 0.1 + 0.8 * scales, scales if uses_ga and uses_knn else unscaled
    if prior == "ridge":
        return compute_ridge_probabilities(
            standardized, labels, options.penalty, min(max_features, column_count / 2)
        ), unscaled
    return np.full(column_count, min(0.5, max_features / column_count)), unscaled


def _compute_pareto_front(search_history: SearchHistory) -> np.ndarray:
    """Return the Pareto front of the evaluated subsets, as rows of (error, feature count).

    A feature count is included if the lowest error at that count is below the lowest error at every
    smaller count.
    """
    sizes = search_history.masks.sum(axis=2)
    min_errors = np.full(sizes.max() + 1, np.inf)
    np.minimum.at(min_errors, sizes.ravel(), search_history.errors.ravel())
    front_sizes = np.flatnonzero(min_errors[1:] < np.minimum.accumulate(min_errors)[:-1]) + 1
    return np.column_stack([min_errors[front_sizes], front_sizes])
