"""Test whether a confounder, such as image size, compression or the scanner, predicts the class."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jbc.config.schema import Config
from jbc.data.dataset import Dataset
from jbc.evaluation.formatting import format_estimate
from jbc.evaluation.intervals import estimate_auc
from jbc.evaluation.metrics import Outcomes, compute_pooled_auc
from jbc.evaluation.rates import Estimate
from jbc.splitting.splits import Split, assign_folds, count_patients


class ShortcutStrength(StrEnum):
    """The strength with which a confounder predicts the class, stored in JSON as `verdict`."""

    STRONG = "gives the class away"
    MODERATE = "tells something of the class"
    WEAK = "may tell a little of the class"
    NEGLIGIBLE = "shows little or nothing"
    INCONCLUSIVE = "cannot be judged from so few patients"
    CONSTANT = "does not vary"

    @property
    def description(self) -> str:
        """The phrase that describes this strength, for display after the confounder's title."""
        return _STRENGTH_DESCRIPTIONS[self]


_STRENGTH_DESCRIPTIONS = {
    ShortcutStrength.STRONG: "strongly predicts the class",
    ShortcutStrength.MODERATE: "moderately predicts the class",
    ShortcutStrength.WEAK: "may weakly predict the class",
    ShortcutStrength.NEGLIGIBLE: "is at or near chance",
    ShortcutStrength.INCONCLUSIVE: "is inconclusive with so few patients",
    ShortcutStrength.CONSTANT: "is constant",
}


class _Shortcut(NamedTuple):
    """A confounder's display title, and the keys of its measurements in `Dataset.traits`."""

    title: str
    trait_names: tuple[str, ...]


class _Fold(NamedTuple):
    """The training and test row indices of a cross-validation fold, and the 1-based repeat."""

    training_rows: np.ndarray
    test_rows: np.ndarray
    repeat: int


_SHORTCUTS = {
    "size": _Shortcut("Image size", ("size",)),
    "format": _Shortcut("File format", ("format",)),
    "compression": _Shortcut("Compression", ("codec", "compression")),
    "colour": _Shortcut("Colour or brightness", ("colour",)),
    "scanner": _Shortcut("The scanner", ("scanner",)),
    "site": _Shortcut("The site", ("site",)),
    "instances": _Shortcut("The number of tiles, slices or images", ("instances",)),
    "marks": _Shortcut("A border or burnt-in mark", ("marks",)),
}
_STRONG_AUC = 0.8
# These margins above chance allow for eight comparisons, and for cross-validation's extra variance.
_MIN_SIGNIFICANT_AUC, _MIN_Z_SCORE = 0.55, 3.2
# A moderate shortcut causes a warning if its AUC is within this margin of the model's.
_MODEL_AUC_MARGIN = 0.1
_FOLD_COUNT = 5
_KNOT_COUNT = 5
_MAX_CATEGORIES = 100


def score_shortcuts(
    dataset: Dataset,
    config: Config,
    model_auc: Estimate | None = None,
    splits: Sequence[Split] = (),
) -> dict[str, dict[str, Any]]:
    """Return each confounder's "title", cross-validated "auc", "verdict" and "warning", by name.

    If the run's `splits` test every case, "auc" is computed on `splits`. Otherwise the test set is
    too small, so "auc" is computed on new folds of all patients, and an additional "test_auc" is
    computed on `splits`, for comparison with `model_auc`.
    """
    dataset = dataset.take(dataset.cases["label"].to_numpy() != "")
    patient_counts = count_patients(dataset.labels, dataset.groups, len(dataset.classes))
    if np.sum(patient_counts >= 2) < 2:
        return {}
    run_folds = [
        _Fold(split.development, split.test, config.split.get_repeat_number(number))
        for number, split in enumerate(splits, 1)
    ]
    tests_every_case = len({row for split in splits for row in split.test}) == len(dataset.cases)
    folds = run_folds if tests_every_case else _build_folds(dataset, config.seed)
    null_std = _compute_null_auc_std(dataset.labels, dataset.groups)

    def score_design(title: str, design: np.ndarray) -> dict[str, Any]:
        strength = ShortcutStrength.CONSTANT
        entry: dict[str, Any] = {"title": title, "auc": None, "verdict": strength, "warning": ""}
        if not design.size:
            return entry
        outcomes = _cross_validate(design, dataset, folds)
        entry["auc"] = estimate_auc(outcomes, np.random.default_rng(config.seed))
        entry["verdict"] = _classify_auc(entry["auc"], null_std)
        if run_folds and not tests_every_case:
            outcomes = _cross_validate(design, dataset, run_folds)
            weights = np.ones((1, len(outcomes.labels)))
            entry["test_auc"] = float(compute_pooled_auc(outcomes, weights)[0])
        return entry | {"warning": _format_warning(entry, model_auc)}

    traits, entries = _collect_traits(dataset), {}
    for name, (title, trait_names) in _SHORTCUTS.items():
        if traits.keys() >= set(trait_names):
            design = np.hstack([_build_design_matrix(traits[key]) for key in trait_names])
            entries[name] = score_design(title, design)
    return entries


def _build_folds(dataset: Dataset, seed: int) -> list[_Fold]:
    """Return stratified folds of `dataset`, with all cases of a patient in the same test fold."""
    rng = np.random.default_rng(seed)
    fold_indices = assign_folds(dataset.labels, dataset.groups, _FOLD_COUNT, rng)
    return [
        _Fold(np.flatnonzero(fold_indices != index), np.flatnonzero(fold_indices == index), 1)
        for index in np.unique(fold_indices)
    ]


def _collect_traits(dataset: Dataset) -> dict[str, np.ndarray]:
    """Return the values [cases, k] of each trait that `dataset` has, including the site."""
    traits = dict(dataset.traits)
    if "scanner" in traits and not traits["scanner"].any():  # No header names a scanner.
        del traits["scanner"]
    if dataset.has_column("site"):
        traits["site"] = pd.factorize(dataset.cases["site"])[0][:, None]
    return traits


def _compute_null_auc_std(labels: np.ndarray, groups: np.ndarray) -> float:
    """Return the Mann-Whitney standard deviation of the AUC, at Kish's effective sample size."""
    group_sizes = [np.bincount(groups[labels == label]) for label in np.unique(labels)]
    effective_count = 1 / np.mean([np.sum(sizes**2) / sizes.sum() ** 2 for sizes in group_sizes])
    return float(np.sqrt((2 * effective_count + 1) / 12) / effective_count)


def _classify_auc(auc: Estimate, null_std: float) -> ShortcutStrength:
    """Return the strength of a shortcut with `auc`, whose null standard deviation is `null_std`."""
    # With few patients in a class, even a nearly perfect AUC has an interval that includes 0.5.
    exceeds_chance = (
        auc["low"] > _MIN_SIGNIFICANT_AUC or auc["value"] > 0.5 + _MIN_Z_SCORE * null_std
    )
    if exceeds_chance and auc["value"] > _MIN_SIGNIFICANT_AUC:
        return ShortcutStrength.STRONG if auc["value"] >= _STRONG_AUC else ShortcutStrength.MODERATE
    if auc["high"] >= _STRONG_AUC:
        return ShortcutStrength.INCONCLUSIVE
    return ShortcutStrength.WEAK if auc["low"] > 0.5 else ShortcutStrength.NEGLIGIBLE


def _format_warning(entry: dict[str, Any], model_auc: Estimate | None) -> str:
    """Return a warning if the shortcut `entry` is strong, or moderate and close to `model_auc`."""
    model_value = model_auc["value"] if model_auc else np.inf
    is_near_model = entry.get("test_auc", entry["auc"]["value"]) >= model_value - _MODEL_AUC_MARGIN
    is_strong = entry["verdict"] is ShortcutStrength.STRONG
    is_moderate = entry["verdict"] is ShortcutStrength.MODERATE
    if not (is_strong or (is_moderate and is_near_model)):
        return ""
    text = (
        f"{entry['title']} is a confounder: by itself, it predicts the class with an AUC of "
        f"{format_estimate(entry['auc'])}."
    )
    if is_near_model:
        text += f" The model (AUC {model_value:.3f}) is little or no better, and may rely on it."
    return text


def _build_design_matrix(values: np.ndarray) -> np.ndarray:
    """Return the design matrix [n, D] of an additive model of `values` [n, k].

    Labels are not used, and constant columns are dropped. Integer columns are categories, and are
    one-hot encoded. Each float column is standardised and expanded in a linear spline basis with
    knots at quantiles, because the column's effect need not be monotonic.
    """
    columns: list[np.ndarray] = []
    for trait in values.T[np.ptp(values, axis=0) > 0]:
        if values.dtype.kind == "f":
            knots = np.unique(np.quantile(trait, np.linspace(0, 1, _KNOT_COUNT)))
            columns.append((trait - trait.mean()) / trait.std())
            columns += [np.interp(trait, knots, basis) for basis in np.eye(len(knots))]
        else:
            categories = pd.Series(trait).value_counts().index[:_MAX_CATEGORIES]
            columns += [trait == category for category in categories]
    return np.array(columns, float).reshape(-1, len(values)).T


def _cross_validate(design: np.ndarray, dataset: Dataset, folds: Sequence[_Fold]) -> Outcomes:
    """Return the pooled test outcomes of a ridge regression on `design` [n, D] in each fold."""
    # Rounding makes cases with identical traits tie exactly.
    scores = np.concatenate([_predict_test_rows(design, dataset, fold) for fold in folds]).round(9)
    rows = np.concatenate([fold.test_rows for fold in folds])
    fold_indices = np.repeat(np.arange(len(folds)), [len(fold.test_rows) for fold in folds])
    repeats = np.array([fold.repeat for fold in folds])[fold_indices]
    labels, groups = dataset.labels[rows], dataset.groups[rows]
    return Outcomes(labels, scores.argmax(1), scores, scores, fold_indices, repeats, groups, groups)


def _predict_test_rows(design: np.ndarray, dataset: Dataset, fold: _Fold) -> np.ndarray:
    """Fit a ridge regression on the training rows of `fold`, and return the test scores.

    The scores have the shape [test rows, classes].

    The classes have equal weight, so that the scores of different folds are comparable.
    """
    labels = dataset.labels[fold.training_rows]
    weights = 1 / np.bincount(labels)[labels]
    # The weights sum to the patient count, because one patient's images are strongly correlated.
    weights *= len(np.unique(dataset.groups[fold.training_rows])) / weights.sum()
    mean = np.average(design[fold.training_rows], axis=0, weights=weights)
    centred = design[fold.training_rows] - mean
    weighted = centred.T * weights
    targets = np.eye(len(dataset.classes))[labels]
    coefficients = np.linalg.solve(weighted @ centred + np.eye(len(mean)), weighted @ targets)
    return (design[fold.test_rows] - mean) @ coefficients
