"""Feature selection: select named features in each inner fold, from that fold's training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Self

import jax
import numpy as np
from jax import Array

from jbc.classifiers.cases import Cases, InnerFolds
from jbc.config.schema import Config
from jbc.encoders.feature_set import FEATURES
from jbc.errors import InputError, format_truncated_list
from jbc.model.branch_scores import RESIDUAL
from jbc.model.context import FitContext, InnerFoldKeys
from jbc.model.stages.base import FeatureStage
from jbc.runtime.threads import raise_if_cancelled
from jbc.selection import Selection, select_features


@dataclass(frozen=True)
class FeatureSelectionStage(FeatureStage):
    """Sets `InnerFolds.column_mask`. The head's weights encode the mask, so no state is saved."""

    name = "feature_selection"
    branch = RESIDUAL

    @classmethod
    def is_enabled(cls, context: FitContext) -> bool:
        """Return False if `FeatureProjectionStage` has already selected and projected columns."""
        return not context.folds.scaling.projects

    @classmethod
    def fit(cls, context: FitContext) -> tuple[Self, FitContext]:
        """Select feature columns, and return the stage and a context with the column masks.

        The head discards the selection if a baseline validates equally well. The baseline is the
        trunk without named features or, without a trunk, all of the features.
        """
        options = context.config.selection
        column_masks = select_columns(context, context.folds.training_mask)
        report_selected_columns(context, column_masks[-1])
        folds = _mask_columns(context.folds, column_masks)
        has_trunk = context.features.vector_names != [FEATURES]
        is_searched = options.optimizer != "none" and not options.keep
        if column_masks.size and (is_searched or has_trunk):
            baseline = _mask_columns(context.folds, not has_trunk)
            folds, comparisons = context.head.choose_feature_columns(folds, baseline)
            context.report["branches"] = comparisons
        return cls(), replace(context, folds=folds)


def select_columns(context: FitContext, training_masks: np.ndarray) -> np.ndarray:
    """Return a mask [folds, columns] of named features for the `training_masks` [folds, n]."""
    columns, config = context.development.columns, context.config
    configured_mask = build_column_mask(config.selection.keep, columns)
    # MIL pooling may have replaced the named features with bag scores.
    if not columns or FEATURES not in context.features:
        return np.zeros((len(training_masks), 0), bool)
    if config.selection.keep:
        return np.tile(configured_mask, (len(training_masks), 1))

    def search_masks() -> list[list[bool]]:
        selection_key = InnerFoldKeys.from_fold_key(context.key).selection
        keys = jax.random.split(selection_key, len(training_masks))
        return [
            select_features_on_rows(context.folds.cases, rows, key, config).mask.tolist()
            for rows, key in zip(training_masks, keys, strict=True)
        ]

    return np.array(context.step_store.get_or_compute("selection", search_masks))


def report_selected_columns(context: FitContext, column_mask: np.ndarray) -> None:
    """Record the names of the features in `column_mask` [columns] in the fold's report."""
    context.report["features"] = list(compress(context.development.columns, column_mask))


def build_column_mask(names: Sequence[str], columns: Sequence[str]) -> np.ndarray:
    """Return a mask of the `columns` that are in `names`, the value of `selection.keep`."""
    missing_names = [name for name in names if name not in columns]
    if missing_names:
        raise InputError(
            "selection.keep names features that are not in the data: "
            f"{format_truncated_list(missing_names)}. Use the data that the search was run on, or "
            "pass --set selection.keep=[].",
            code="unknown_selected_features",
        )
    return np.isin(columns, names)


def select_features_on_rows(
    cases: Cases, rows: np.ndarray, key: Array, config: Config
) -> Selection:
    """Return the named features that the `config.selection` search selects on `cases` at `rows`."""
    raise_if_cancelled()
    subset = cases.take(rows)
    return select_features(
        subset.features[FEATURES], subset.labels, subset.groups, config.selection, key
    )


def _mask_columns(folds: InnerFolds, feature_mask: np.ndarray | bool) -> InnerFolds:
    """Return `folds` with the named features restricted to `feature_mask`."""
    column_mask = folds.column_mask.copy()
    column_mask[:, folds.scaling.get_slice(FEATURES)] = feature_mask
    return replace(folds, column_mask=column_mask)
