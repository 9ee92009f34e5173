"""Average the predictions of a model's folds."""

from collections.abc import Sequence

import numpy as np

from jbc.classifiers.decision import normalise_log_probs
from jbc.classifiers.head import Head
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.robust import SCALE
from jbc.encoders.tiles import TILING_METADATA, count_damaged_tiles
from jbc.model.fold import FoldModel
from jbc.model.scores import DAMAGED_TILES, Scores

Columns = dict[str, np.ndarray]


def _build_tiling_columns(features: FeatureSet) -> Columns:
    return {DAMAGED_TILES: count_damaged_tiles(features)}


def _build_scale_columns(features: FeatureSet) -> Columns:
    mpp, is_estimated = features[SCALE].T
    return {"mpp": mpp, "mpp_estimated": is_estimated > 0}


# The encoder outputs that add columns to the table of predictions.
_COLUMN_BUILDERS = {TILING_METADATA: _build_tiling_columns, SCALE: _build_scale_columns}


def score_folds(
    folds: Sequence[FoldModel],
    head: Head,
    features: FeatureSet,
    malignant: np.ndarray,
    is_encoder_verified: bool,
) -> Scores:
    """Return the scores of `features`, with log-probabilities and thresholds averaged over `folds`.

    A case is out of distribution if at least half of the folds flag that case.
    """
    fold_scores = [fold.score(head, features, malignant) for fold in folds]
    fold_columns = [scores.to_columns() for scores in fold_scores]
    details = {
        name: np.mean([columns[name] for columns in fold_columns], axis=0)
        for name in fold_columns[0]
    }
    flags = [fold.detect_out_of_distribution(features, is_encoder_verified) for fold in folds]
    calibrations = [fold.calibration for fold in folds]
    return Scores(
        normalise_log_probs(np.mean([scores.combine() for scores in fold_scores], axis=0)),
        np.mean(flags, axis=0) >= 0.5,
        float(np.mean([calibration.threshold for calibration in calibrations])),
        float(np.mean([calibration.patient_threshold for calibration in calibrations])),
        float(np.mean([calibration.refer_below for calibration in calibrations])),
        details | _build_input_columns(features),
    )


def _build_input_columns(features: FeatureSet) -> Columns:
    """Return the columns [n] that describe the inputs: bag size, damaged tiles and scale."""
    columns = {"instances": features.sizes} if features.ragged else {}
    for name, build_columns in _COLUMN_BUILDERS.items():
        if name in features:
            columns |= build_columns(features)
    return columns
