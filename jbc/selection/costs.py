"""The cross-validated classification error of a batch of feature subsets."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jbc.errors import InputError
from jbc.runtime.padding import pad_to, round_to_bucket
from jbc.runtime.randomness import create_numpy_rng
from jbc.selection.folds import Fold, create_folds
from jbc.selection.knn import KnnCost, build_knn_cost
from jbc.selection.options import SelectionOptions
from jbc.selection.ridge import RidgeCost, build_ridge_cost
from jbc.selection.table import standardize, validate_table

Cost = RidgeCost | KnnCost


def compute_padded_width(column_count: int) -> int:
    """Round `column_count` up to a bucket size, so that similar tables reuse one compilation."""
    return round_to_bucket(column_count, 64)


def build_cost(
    standardized: np.ndarray,
    labels: np.ndarray,
    folds: list[Fold],
    options: SelectionOptions,
    max_features: int,
    rng: np.random.Generator,
) -> Cost:
    """Return the cross-validated cost of `options.classifier`, as a `KnnCost` or a `RidgeCost`.

    The cost accepts masks of at most `max_features` columns of `standardized`.
    """
    width = compute_padded_width(standardized.shape[1])
    if options.classifier == "ridge":
        return build_ridge_cost(standardized, labels, folds, width, options.penalty)
    return build_knn_cost(standardized, labels, folds, width, options.neighbors, max_features, rng)


def subset_errors(
    features: ArrayLike,
    labels: ArrayLike,
    groups: ArrayLike,
    masks: ArrayLike,
    options: SelectionOptions,
    key: Array,
) -> np.ndarray:
    """Compute the cross-validated balanced error of feature subsets, with grouped folds.

    Args:
        features: A finite array [n, d].
        labels: The class label of each row, [n].
        groups: The group of each row [n], such as a patient id. A group is never split across
            folds.
        masks: Boolean masks [subsets, d] of the columns to use.
        options: The classifier, its hyperparameters and the cross-validation settings.
        key: A JAX random key for the fold assignment.

    Returns:
        The error [subsets] in [0, 1]. An empty mask has error 1.

    Example:
        >>> import jax
        >>> import numpy as np
        >>> from jbc import selection
        >>> labels = np.arange(12) % 2
        >>> features = np.column_stack([labels, np.arange(12) // 6])
        >>> masks = [[True, False], [False, False]]
        >>> options, key = selection.SelectionOptions(smooth=False), jax.random.key(0)
        >>> selection.subset_errors(features, labels, np.arange(12), masks, options, key).tolist()
        [0.0, 1.0]
    """
    features, labels = validate_table(features, labels)
    masks = np.asarray(masks, bool)
    rng = create_numpy_rng(key)
    if masks.shape[1:] != features.shape[1:] or len(masks) == 0:
        raise InputError(
            f"masks must have shape [subsets, {features.shape[1]}], not {masks.shape}.",
            code="mask_shape_mismatch",
        )
    folds = create_folds(labels, groups, options.folds, options.repeats, rng)
    if not folds:
        raise InputError(
            "Cross-validation requires at least two classes in labels with at least two "
            f"patients each in groups, but labels has {len(np.unique(labels))} class(es) and "
            f"groups has {len(set(np.asarray(groups).tolist()))} patient(s) in total.",
            code="too_few_patients",
        )
    max_features = int(masks.sum(axis=1).max())
    cost = build_cost(standardize(features), labels, folds, options, max_features, rng)
    padded = pad_to(masks, len(masks), compute_padded_width(masks.shape[1]))
    return np.asarray(_compute_errors(cost, padded, options.smooth))


@partial(jax.jit, static_argnums=2)
def _compute_errors(cost: Cost, masks: Array, smooth: bool) -> Array:
    return jnp.where(jnp.any(masks, axis=1), cost.compute_errors(masks, smooth), 1)
