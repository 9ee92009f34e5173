"""Patient-grouped cross-validation folds, class weights and class-balanced sampling."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jbc.errors import InputError
from jbc.splitting.splits import assign_folds


class Fold(NamedTuple):
    """The row indices of one training and validation split. `train` contains every class."""

    train: np.ndarray
    validation: np.ndarray


def create_folds(
    labels: np.ndarray, groups: ArrayLike, fold_count: int, repeats: int, rng: np.random.Generator
) -> list[Fold]:
    """Create `fold_count * repeats` cross-validation folds that never split a group in `groups`.

    Return an empty list if fewer than two classes occur in both training and validation rows.
    """
    groups = np.asarray(groups)
    if groups.shape != labels.shape:
        raise InputError(
            f"groups must have one entry for each of the {len(labels)} rows, "
            f"but has shape {groups.shape}.",
            code="groups_shape_mismatch",
        )
    folds = []
    for _ in range(repeats):
        fold_indices = assign_folds(labels, groups, fold_count, rng)
        _exclude_single_fold_classes(fold_indices, labels, groups, fold_count)
        if len(np.unique(labels[fold_indices < fold_count])) < 2:
            return []
        for index in range(fold_count):
            is_validation = fold_indices == index
            folds.append(Fold(np.flatnonzero(~is_validation), np.flatnonzero(is_validation)))
    return folds


def _exclude_single_fold_classes(
    fold_indices: np.ndarray, labels: np.ndarray, groups: np.ndarray, fold_count: int
) -> None:
    """Exclude from validation the patients of each class that occurs in only one fold.

    Such a class cannot be both trained on and validated. The `fold_indices` of those patients are
    set in place to `fold_count`, which belongs to no validation fold.
    """
    class_count = labels.max() + 1
    # Excluding a patient can reduce another of that patient's classes to one fold, so iterate.
    for _ in range(class_count):
        is_present = np.zeros((class_count, fold_count + 1), bool)
        is_present[labels, fold_indices] = True
        in_single_fold = (is_present.sum(axis=1) == 1) & ~is_present[:, fold_count]
        if not in_single_fold.any():
            break
        fold_indices[np.isin(groups, groups[in_single_fold[labels]])] = fold_count


def compute_balanced_weights(labels: np.ndarray) -> np.ndarray:
    """Return row weights that sum to 1, with an equal total for each class in `labels`."""
    counts = np.bincount(labels)
    return (1 / (counts[labels] * np.count_nonzero(counts))).astype(np.float32)


def compute_validation_weights(labels: np.ndarray, folds: list[Fold]) -> list[np.ndarray]:
    """Return each fold's validation weights, class-balanced over all `folds` combined."""
    weights = compute_balanced_weights(labels[np.concatenate([fold.validation for fold in folds])])
    return np.split(weights, np.cumsum([len(fold.validation) for fold in folds])[:-1])


def sample_balanced(
    rows: np.ndarray, labels: np.ndarray, size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return a sample of at most `size` of `rows`, as class-balanced as the class counts allow.

    The result is shuffled, so that ties broken by index favour no class.
    """
    rows = rng.permutation(rows)
    rank_in_class = np.empty(len(rows), int)
    for label in np.unique(labels[rows]):
        in_class = labels[rows] == label
        rank_in_class[in_class] = np.arange(in_class.sum())
    return rng.permutation(rows[np.argsort(rank_in_class, kind="stable")[:size]])
