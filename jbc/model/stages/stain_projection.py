"""Stain projection: remove the directions along which restaining moves the robust features."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jbc.config.robust import RobustOptions
from jbc.encoders.extractor import get_encoder_name
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.robust import POOLED, find_robust_parts
from jbc.model.branch_scores import ROBUST
from jbc.model.context import FitContext
from jbc.model.linear_models import RidgeEnsemble, RidgeInput, StainProjection
from jbc.model.mil.pooled import ROBUST_POOLED_SCORES
from jbc.model.stages.base import FeatureStage
from jbc.segmentation.pooling import ROBUST_LESION

_DEFAULT_L2, _DEFAULT_TILE_L2 = 0.03, 0.1


@dataclass(frozen=True)
class StainProjectionStage(FeatureStage):
    """Selects the robust branch's input arrays, and fits a stain projection to each array.

    The ridge head multiplies the projections into its weights, so the stage has no state.
    """

    name = "stain_projection"
    branch = ROBUST

    @classmethod
    def fit(cls, context: FitContext) -> tuple[Self, FitContext]:
        options = context.config.robust
        input_name = _choose_input(context.features, options)
        inputs = fit_ridge_inputs(context.features, input_name, options.directions)
        ensemble = RidgeEnsemble(inputs, get_robust_l2(options, input_name))
        return cls(), replace(context, ridge_ensemble=ensemble)


def get_robust_l2(options: RobustOptions, input_name: str) -> float:
    """Return `robust.l2` if non-zero, or else the default L2 penalty of the array `input_name`."""
    if options.l2:
        return options.l2
    return _DEFAULT_TILE_L2 if input_name == POOLED and options.view == "tissue" else _DEFAULT_L2


def _choose_input(features: FeatureSet, options: RobustOptions) -> str:
    """Return the name of the array that the robust branch reads.

    `POOLED` denotes all embeddings of the robust trunks.
    """
    preferred_names = [ROBUST_POOLED_SCORES]
    # Tissue is read as tiles: lesion tokens have no fixed scale, and are sensitive to stain.
    if options.view != "tissue":
        preferred_names.append(ROBUST_LESION)
    return next((name for name in preferred_names if name in features), POOLED)


def fit_ridge_inputs(features: FeatureSet, input_name: str, rank: int) -> dict[str, RidgeInput]:
    """Return a `RidgeInput`, by array name, for each feature array that `input_name` selects.

    Each stain projection removes at most `rank` directions. Every encoder has the same total
    weight, which is divided equally among that encoder's embeddings.
    """
    if input_name != POOLED:
        return {input_name: RidgeInput(StainProjection.fit(features[input_name]), 1)}
    parts = find_robust_parts(features.arrays)
    part_counts = Counter(get_encoder_name(name) for name in parts)
    inputs = {}
    for name, (restained_name, original_name) in parts.items():
        shifts = None
        if restained_name in features:
            shifts = features[restained_name] - features[original_name]
            # Only a sample of the images is restained, and the other rows are NaN.
            shifts = shifts[~np.isnan(shifts[:, 0])]
        weight = 1 / len(part_counts) / part_counts[get_encoder_name(name)]
        inputs[name] = RidgeInput(StainProjection.fit(features[name], shifts, rank), weight)
    return inputs
