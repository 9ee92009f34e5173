"""Split cases so that no patient is in two parts."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field, PositiveInt, field_validator

from jbc.errors import InputError
from jbc.options import Options

SUBSET_NAMES = ("train", "validation", "test")
# The maximum number of shuffles to try. If patients have several classes, whether every subset gets
# the required classes depends on the shuffle.
_MAX_SHUFFLES = 20
# Two folds' counts of a class may differ by this fraction of the mean count per fold.
_IMBALANCE_TOLERANCE = 0.2
_MAX_SWAP_ROUNDS = 300


class SplitOptions(Options):
    """The `[split]` table of a config, which controls cross-validation."""

    folds: PositiveInt | Literal["site"] = Field(
        1,
        description="The number of cross-validation folds; 1 is a single 60/20/20 split, and site "
        "is leave-one-site-out.",
    )
    repeats: int = Field(1, ge=1, le=100, description="The number of repeats of the random split.")
    official: str = Field(
        "", description="A directory of BreaKHis's dsfold lists, to use as the folds."
    )
    test: float = Field(
        0.2, gt=0, lt=1, description="The fraction of patients in the test set of a single split."
    )
    validation: float = Field(
        0.25, gt=0, lt=1, description="The fraction of the non-test patients in the validation set."
    )
    follow_data: bool = Field(
        True, description="Use the data set's predefined split, if any, for a single split."
    )

    @field_validator("folds", mode="before")
    @classmethod
    def _reject_booleans(cls, folds: object) -> object:
        if isinstance(folds, bool):
            raise ValueError(f"expected a number of folds, such as 5, but got the boolean {folds}")
        return folds.strip().casefold() if isinstance(folds, str) else folds

    @property
    def fold_count(self) -> int:
        """The number of random folds, which is 1 for leave-one-site-out."""
        return 1 if self.folds == "site" else self.folds

    def get_repeat_number(self, fold: Any) -> Any:
        """Return the 1-based repeat number of the 1-based `fold`, which is a number or an array.

        The test sets of the official folds overlap, so each official fold counts as a separate
        repeat.
        """
        if self.folds == "site":
            return 0 * fold + 1  # This has the type and shape of `fold`.
        return (fold - 1) // (1 if self.official else self.fold_count) + 1


class Split(NamedTuple):
    """The row indices of the training, validation and test sets of one fold."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray

    @property
    def development(self) -> np.ndarray:
        """The sorted union of the training and validation rows."""
        return np.union1d(self.train, self.validation)


def _shuffle_within_classes(
    labels: np.ndarray, groups: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each row's patient index, the shuffled patient order, and the classes in that order.

    The order is sorted by class and random within each class. A patient with several classes is
    assigned to the rarest of the patient's classes.
    """
    patients = np.unique(groups, return_inverse=True)[1]
    has_class = np.zeros((patients.max() + 1, labels.max() + 1), bool)
    has_class[patients, labels] = True
    rarest = np.where(has_class, has_class.sum(0), np.inf).argmin(1)
    # With two classes, this key sorts two-class patients between the single-class patients, so each
    # class is contiguous.
    mean_class = has_class @ np.arange(has_class.shape[1]) / has_class.sum(1)
    order = np.lexsort((rng.random(len(rarest)), mean_class, rarest))
    return patients, order, rarest[order]


def assign_folds(
    labels: np.ndarray, groups: np.ndarray, folds: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the fold index of each row, stratified by `labels` and grouped by `groups`.

    Shuffled patients are assigned round-robin. Random swaps then balance the case counts, and stop
    at `_IMBALANCE_TOLERANCE`, so that different seeds still give different folds.
    """
    patients, order, _ = _shuffle_within_classes(labels, groups, rng)
    patient_folds = np.argsort(order) % folds
    # The fraction of each class's cases that each patient, and each fold, contains.
    fractions = np.zeros((len(order), labels.max() + 1))
    np.add.at(fractions, (patients, labels), 1 / np.bincount(labels)[labels])
    fold_fractions = np.zeros((folds, fractions.shape[1]))
    np.add.at(fold_fractions, patient_folds, fractions)
    class_sets = np.unique(fractions > 0, axis=0, return_inverse=True)[1]
    for _ in range(_MAX_SWAP_ROUNDS):
        is_imbalanced = np.ptp(fold_fractions, axis=0) > _IMBALANCE_TOLERANCE / folds
        if not is_imbalanced.any():
            break
        patient = rng.choice(np.flatnonzero(fractions[:, is_imbalanced].any(1)))
        fold = patient_folds[patient]
        candidates = np.flatnonzero((class_sets == class_sets[patient]) & (patient_folds != fold))
        transfers = fractions[patient] - fractions[candidates]
        differences = fold_fractions[fold] - fold_fractions[patient_folds[candidates]]
        # This is half of the decrease in the sum of squared fold fractions.
        gains = np.sum(transfers * (differences - transfers), axis=1)
        if (gains > 1e-12).any():
            choice = rng.choice(np.flatnonzero(gains > 1e-12))
            pair = np.array([patient, candidates[choice]])
            fold_fractions[patient_folds[pair]] += [-transfers[choice], transfers[choice]]
            patient_folds[pair] = patient_folds[pair[::-1]]
    return patient_folds[patients]


def build_inner_folds(
    labels: np.ndarray, groups: np.ndarray, folds: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the validation mask [folds, n] of each inner fold.

    `folds` is reduced if there are too few patients. A patient is not held out if the fold's
    training set would then lack a class.
    """
    folds = min(folds, _get_second_largest(count_patients(labels, groups, labels.max() + 1)))
    validation_masks = assign_folds(labels, groups, folds, rng) == np.arange(folds)[:, None]
    for mask in validation_masks:
        mask &= ~np.isin(groups, groups[~np.isin(labels, labels[~mask])])
    return validation_masks


def hold_out_patients(
    labels: np.ndarray, groups: np.ndarray, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Return a boolean row mask that selects a random `fraction` of each class's patients.

    At least one patient per class remains unselected. In a class with two or more patients, at
    least one patient is selected.
    """
    patients, order, classes = _shuffle_within_classes(labels, groups, rng)
    selected = []
    for label in np.unique(classes):
        members = order[classes == label]
        count = min(max(1, round(fraction * len(members))), len(members) - 1)
        selected.append(rng.choice(members, count, replace=False))
    return np.isin(patients, np.concatenate(selected))


def count_patients(labels: np.ndarray, groups: np.ndarray, classes: int) -> np.ndarray:
    """Return the number of distinct `groups` for each label from 0 to `classes` - 1."""
    return np.array([len(np.unique(groups[labels == label])) for label in range(classes)])


def find_cross_split_patients(cases: pd.DataFrame) -> pd.DataFrame:
    """Return example `cases` of the patients that span several subsets of the predefined split.

    The result has one row per such patient and subset.
    """
    if "part" not in cases:
        return cases[:0]
    examples = cases.drop_duplicates(["patient", "part"]).sort_values("patient", kind="stable")
    return examples[examples["patient"].duplicated(keep=False)]


def split_patients(
    labels: np.ndarray,
    groups: np.ndarray,
    classes: Sequence[str],
    options: SplitOptions,
    seed: int | np.random.Generator,
    *,
    seen: np.ndarray | None = None,
    predefined_splits: np.ndarray | None = None,
) -> list[Split]:
    """Return one patient-level split for each fold.

    The training set has every class. The other subsets have at least two classes, because a rare
    subtype may have too few patients for all three subsets.

    Args:
        labels: The index in `classes` of each row.
        groups: The patient index of each row.
        classes: The class names.
        options: The number of folds and the sizes of the subsets.
        seed: A seed or a generator.
        seen: A mask of the rows that a search used. These rows' patients are never tested.
        predefined_splits: The subset name of each row, which replaces a single random split.
    """
    seen = np.isin(groups, groups[seen]) if seen is not None else np.zeros(len(labels), bool)
    _require_patients(labels, groups, classes, options.fold_count)
    _require_unseen_patients(labels[~seen], groups[~seen], classes, options.fold_count)
    rng, fraction = np.random.default_rng(seed), options.validation
    for _ in range(_MAX_SHUFFLES):
        if predefined_splits is None:
            test_masks = _choose_test_masks(labels, groups, seen, options, rng)
            splits = [_build_split(mask, labels, groups, fraction, rng) for mask in test_masks]
        else:
            splits = [_apply_predefined(predefined_splits, labels, groups, seen, fraction, rng)]
        defect = _describe_missing_class(splits, labels, classes)
        if defect is None:
            return splits
    hint = (
        "Add patients of that class, or exclude the class with --classes."
        if predefined_splits is None
        else "Correct the predefined split, or pass --set split.follow_data=false."
    )
    raise InputError(f"Too few patients: {defect}. {hint}", code="class_missing_from_subset")


def split_sites(
    labels: np.ndarray,
    groups: np.ndarray,
    classes: Sequence[str],
    sites: np.ndarray,
    linked_groups: np.ndarray,
    options: SplitOptions,
    rng: np.random.Generator,
) -> list[Split]:
    """Return one split for each of the sorted `sites`, with that site as the test set.

    Rows of one patient or duplicate have the same value in `linked_groups`. A row that is linked
    to the test site is excluded from the training and validation sets.
    """
    splits = []
    for site in np.unique(sites):
        test = np.flatnonzero(sites == site)
        is_linked = np.isin(linked_groups, linked_groups[test])
        development = np.flatnonzero(~is_linked)
        counts = count_patients(labels[development], groups[development], len(classes))
        if counts.min() < 1 or _get_second_largest(counts) < 2:
            message = (
                f"Too few patients: without the site {site}, {_format_counts(counts, classes)} "
                "remain for training."
            )
            multi_site_count = len(np.unique(linked_groups[is_linked & (sites != site)]))
            if multi_site_count:
                message += (
                    f" {multi_site_count} ids also occur at other sites. If an id denotes "
                    "different patients at different sites, assign each patient a unique id."
                )
            raise InputError(message, code="too_few_patients_without_site")
        is_validation = hold_out_patients(
            labels[development], groups[development], options.validation, rng
        )
        splits.append(Split(development[~is_validation], development[is_validation], test))
    return splits


def _choose_test_masks(
    labels: np.ndarray,
    groups: np.ndarray,
    seen: np.ndarray,
    options: SplitOptions,
    rng: np.random.Generator,
) -> list[np.ndarray]:
    """Return the test mask of each fold, which never includes a row of `seen`."""
    if options.fold_count > 1:
        fold_indices = np.full(len(labels), -1)
        fold_indices[~seen] = assign_folds(labels[~seen], groups[~seen], options.fold_count, rng)
        return [fold_indices == fold for fold in range(options.fold_count)]
    test = ~seen
    fraction = options.test * len(np.unique(groups)) / len(np.unique(groups[test]))
    # All unseen patients are tested, unless the requested test set is under half of them.
    if fraction < 0.5 or not seen.any():
        test[~seen] = hold_out_patients(labels[~seen], groups[~seen], fraction, rng)
    return [test]


def _build_split(
    test: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    validation_fraction: float,
    rng: np.random.Generator,
) -> Split:
    """Return a `Split` whose test set is the boolean mask `test`.

    Of the remaining patients, `validation_fraction` form the validation set.
    """
    development = np.flatnonzero(~test)
    is_validation = hold_out_patients(
        labels[development], groups[development], validation_fraction, rng
    )
    return Split(development[~is_validation], development[is_validation], np.flatnonzero(test))


def _apply_predefined(
    subset_names: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    seen: np.ndarray,
    validation_fraction: float,
    rng: np.random.Generator,
) -> Split:
    """Return the split that `subset_names` define, with the `seen` test rows moved to training.

    Without a test set, the validation set is tested. A missing validation set is drawn at random.
    """
    train, validation, test = (subset_names == name for name in SUBSET_NAMES)
    if not test.any():
        validation, test = test, validation
    train, test = train | (test & seen), test & ~seen
    if validation.any() or not train.any():
        return Split(*map(np.flatnonzero, (train, validation, test)))
    return _build_split(test, labels, groups, validation_fraction, rng)


def _describe_missing_class(
    splits: Sequence[Split], labels: np.ndarray, classes: Sequence[str]
) -> str | None:
    """Return a description of the first subset in `splits` that lacks a required class, or None."""
    for split in splits:
        for subset, rows in zip(SUBSET_NAMES, split, strict=True):
            missing = [classes[label] for label in np.setdiff1d(range(len(classes)), labels[rows])]
            min_class_count = len(classes) if subset == "train" else min(2, len(classes))
            if len(classes) - len(missing) < min_class_count:
                return f"the {subset} set would have no patient of class '{missing[0]}'"
    return None


def _require_patients(
    labels: np.ndarray, groups: np.ndarray, classes: Sequence[str], fold_count: int
) -> None:
    """Raise `InputError` unless two classes have enough patients for `fold_count` folds."""
    # Besides the test patients, one must remain for training and one for validation.
    min_count = {1: 3, 2: 4}.get(fold_count, fold_count)
    counts = count_patients(labels, groups, len(classes))
    if _get_second_largest(counts) < min_count:
        subject = f"{fold_count} folds require" if fold_count > 1 else "A single split requires"
        hint = "Add patients, or use fewer folds." if counts.min() >= 3 else "Add patients."
        raise InputError(
            f"Too few patients. {subject} at least {min_count} patients in each class, "
            f"but the data has {_format_counts(counts, classes)}. {hint}",
            code="too_few_patients",
        )


def _require_unseen_patients(
    labels: np.ndarray, groups: np.ndarray, classes: Sequence[str], fold_count: int
) -> None:
    """Raise `InputError` unless the patients in `groups` suffice for `fold_count` test sets.

    `labels` and `groups` must contain only the rows that no search has used.
    """
    counts = count_patients(labels, groups, len(classes))
    if _get_second_largest(counts) < fold_count:
        raise InputError(
            "Patients used by the search that produced this config cannot be tested. Only "
            f"{_format_counts(counts, classes)} remain, but at least {fold_count} of each class "
            "are required. Train without --folds, or run a search in each fold: start from the "
            "preset, and set selection.optimizer or tuning.optimizer. If the data has different "
            "patients with the same ids, pass --other-patients.",
            code="too_few_unseen_patients",
        )


def _get_second_largest(counts: np.ndarray) -> int:
    """Return the second largest of the per-class `counts`.

    A segmentation task has only one class, whose count is returned.
    """
    return int(np.sort(counts)[-2:][0])


def _format_counts(counts: np.ndarray, classes: Sequence[str]) -> str:
    return ", ".join(f"{count} {name}" for count, name in zip(counts, classes, strict=True))
