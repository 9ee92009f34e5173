"""Calibration: turn the scores into probabilities, and set the decision thresholds."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from jbc.classifiers.calibration import Calibration, fit_calibration
from jbc.encoders.feature_set import FeatureSet
from jbc.model.branch_scores import BranchScores
from jbc.model.context import FitContext
from jbc.model.stages.base import ScoreStage


@dataclass(frozen=True)
class CalibrationStage(ScoreStage):
    """Fits one calibration to the combined out-of-fold scores."""

    name = "calibration"

    calibration: Calibration

    @classmethod
    def fit(cls, scores: BranchScores, context: FitContext) -> tuple[Self, BranchScores]:
        calibration, is_sensitivity_assured = fit_calibration(
            scores.combine()[:, -1],
            context.validation_cases,
            context.development.population,
            context.config.decision,
        )
        threshold = calibration.threshold
        context.report["threshold"] = threshold if np.isfinite(threshold) else None
        context.report["promises_sensitivity"] = is_sensitivity_assured
        return cls(calibration), scores.map(lambda values: calibration.apply(values)[:, -1:])

    def transform(self, scores: BranchScores, features: FeatureSet) -> BranchScores:
        """Return `scores` with each branch calibrated.

        The calibration is affine, so the weighted mean of the branches is calibrated too.
        """
        return scores.map(self.calibration.apply)

    def shift_log_odds(self, shift: float) -> Self:
        return type(self)(self.calibration.shift(shift))
