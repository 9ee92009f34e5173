"""Feature projection: standardise or PCA-reduce the head's input, and drop outliers."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from jbc.classifiers.scaling import Scaling
from jbc.encoders.feature_set import FEATURES, FeatureSet
from jbc.errors import InputError
from jbc.model.context import FitContext, split_inner_folds
from jbc.model.stages.base import FeatureStage
from jbc.model.stages.feature_selection import report_selected_columns, select_columns
from jbc.selection.pca import ReductionOptions, compute_pca_axes, find_outliers

_THUMBNAILS = "thumbnails.grey"


@dataclass(frozen=True)
class FeatureProjectionStage(FeatureStage):
    """Fits `InnerFolds.scaling`. The head stores that scaling, so the stage has no state.

    All branches share this stage, because outliers are dropped from the folds of every branch.
    """

    name = "feature_projection"

    @classmethod
    def fit(cls, context: FitContext) -> tuple[Self, FitContext]:
        scaling, folds = _fit_scaling(context), context.folds
        if context.config.reduction.outliers:
            rows = _find_inlier_rows(context, scaling)
            cases, validation_mask = folds.cases.take(rows), context.development.validation[rows]
            folds = split_inner_folds(
                cases, validation_mask, context.head, context.config, context.key
            )
        column_mask = np.ones((len(folds.training_mask), scaling.scale.shape[-1]), bool)
        folds = replace(folds, scaling=scaling, column_mask=column_mask)
        return cls(), replace(context, folds=folds)


def fit_projection(
    features: FeatureSet, column_mask: np.ndarray, options: ReductionOptions
) -> Scaling:
    """Return one linear map that standardises, appends the eigen-image scores and applies PCA.

    `column_mask` marks the columns of `FEATURES` that may be used. The components keep their
    relative variances, with a mean of 1: whitening would amplify the noisiest ones.
    """
    thumbnail_names = _list_thumbnail_arrays(features)
    table, layout = features.concatenate_vectors(*thumbnail_names)
    standardisation = Scaling.fit(features)
    is_used = np.ones(len(standardisation.scale), bool)
    is_used[standardisation.get_slice(FEATURES)] = column_mask
    basis = sparse.diags_array(standardisation.scale).tocsc()[:, is_used]
    for name in thumbnail_names:
        axes, variances = compute_pca_axes(features[name], options.eigen_images)
        # The first eigen-image gets unit variance, like one standardised feature.
        basis = sparse.block_diag([basis, axes / np.sqrt(variances[:1])], "csc")
    mean = table.mean(0, dtype=float)
    centred = table - mean
    if options.pca:
        basis = basis @ compute_pca_axes(centred @ basis, options.pca)[0]
    else:
        basis = basis.toarray()
    components = centred @ basis
    if not components.any():
        raise InputError(
            f"Cannot apply reduction.pca={options.pca} and "
            f"reduction.eigen_images={options.eigen_images}: every feature is constant over the "
            f"{len(table)} training cases. Check the data, or set reduction.pca=0 and "
            "reduction.eigen_images=0.",
            code="constant_features",
        )
    return Scaling.from_layout(layout, mean, basis / components.std())


def _list_thumbnail_arrays(features: FeatureSet) -> list[str]:
    """Return a list with the name of the thumbnail array, or [] if `features` lacks that array."""
    return list(features.select([_THUMBNAILS]).arrays)


def _fit_scaling(context: FitContext) -> Scaling:
    """Return a projection if there is PCA or an eigen-image, and otherwise a standardisation."""
    features, options = context.features, context.config.reduction
    if not (options.pca or _list_thumbnail_arrays(features)):
        return Scaling.fit(features)
    # Components mix the columns, so all inner folds must share one selection.
    (column_mask,) = select_columns(context, np.ones((1, len(features)), bool))
    report_selected_columns(context, column_mask)
    projection = fit_projection(features, column_mask, options)
    context.report["components"] = projection.scale.shape[1]
    return projection


def _find_inlier_rows(context: FitContext, scaling: Scaling) -> np.ndarray:
    """Return the rows that remain after outliers are dropped from the training subset."""
    cases = context.folds.cases
    training_rows = np.flatnonzero(~context.development.validation)
    is_outlier = find_outliers(
        scaling.apply(cases.features)[training_rows],
        cases.labels[training_rows],
        context.config.reduction.outliers,
    )
    context.report["outliers"] = int(is_outlier.sum())
    return np.delete(np.arange(len(cases)), training_rows[is_outlier])
