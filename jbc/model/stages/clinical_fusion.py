"""Clinical fusion: combine the image scores with the clinical columns by logistic regression.

Each branch has a separate regression, because the clinical columns can add little to the residual
branch, which may be nearly perfect at the training site, yet improve the robust branch elsewhere.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jbc.classifiers.calibration import fit_calibration
from jbc.classifiers.decision import to_log_odds
from jbc.encoders.feature_set import FeatureSet
from jbc.model.branch_scores import ROBUST, BranchScores
from jbc.model.clinical_regression import (
    CLINICAL,
    CovariateEncoder,
    Regression,
    cross_fit_regression,
)
from jbc.model.context import FitContext
from jbc.model.stages.base import ScoreStage

IMAGES, COLUMNS = "images", "columns"
"""The two sources of a score. The table of predictions has a column `log_odds_SOURCE` for each."""


@dataclass(frozen=True)
class SourceCalibration:
    """The calibration of the image scores alone, or of the clinical scores alone.

    The report uses these calibrations to compare the two sources.
    """

    slope: float
    offsets: np.ndarray
    """The logit offset of each class, [classes], including the log of its prevalence."""

    def compute_logits(self, log_probs: np.ndarray) -> np.ndarray:
        """Return the calibrated logits [n, classes] of `log_probs` [n, classes]."""
        return self.slope * log_probs + self.offsets

    def shift(self, log_odds: float) -> Self:
        """Return a copy with `log_odds` added to the offset of the positive class."""
        offsets = self.offsets.copy()
        offsets[-1] += log_odds
        return replace(self, offsets=offsets)


@dataclass(frozen=True)
class ClinicalFusionStage(ScoreStage):
    """Replaces each branch's scores with a regression on the scores and the clinical columns."""

    name = "clinical_fusion"
    enabling_features = frozenset({CLINICAL})

    encoder: CovariateEncoder
    column_regression: Regression
    """The regression whose only inputs are the clinical columns."""
    branch_regressions: Mapping[str, Regression]
    source_calibrations: Mapping[str, SourceCalibration]

    @classmethod
    def fit(cls, scores: BranchScores, context: FitContext) -> tuple[Self, BranchScores]:
        """Fit a clinical-only regression, and then one fusion regression for each branch.

        Return the stage and the fused out-of-fold scores. A fusion regression starts from the sum
        of
        the image and clinical log-odds, which is exact under conditional independence, and learns
        the
        redundancy between the two sources.
        """
        cases, rows = context.folds.cases, context.folds.validation_rows
        encoder = CovariateEncoder.fit(cases.features[CLINICAL], context.development.categorical)
        covariates = encoder.apply(cases.features[CLINICAL])
        no_scores = np.zeros((0, len(cases), cases.classes))
        column_regression, column_log_probs = cross_fit_regression(
            cases, covariates, no_scores, [], context.rng
        )
        covariates, column_log_probs = covariates[rows], column_log_probs[rows]
        source_calibrations = {
            IMAGES: _fit_source_calibration(scores.combine()[:, -1], context),
            COLUMNS: _fit_source_calibration(column_log_probs, context),
        }
        regressions, fused_log_probs = {}, {}
        for branch, log_probs in scores.log_probs.items():
            # The robust branch may be uninformative at the training site, yet needed elsewhere.
            min_slopes = [1 if branch == ROBUST else 0, 0]
            source_log_probs = np.stack([log_probs[:, -1], column_log_probs])
            regressions[branch], fused = cross_fit_regression(
                context.validation_cases, covariates, source_log_probs, min_slopes, context.rng
            )
            fused_log_probs[branch] = fused[:, None]
        stage = cls(encoder, column_regression, regressions, source_calibrations)
        return stage, replace(scores, log_probs=fused_log_probs)

    def transform(self, scores: BranchScores, features: FeatureSet) -> BranchScores:
        """Return the fused scores of the last label, with the log-odds of each separate source."""
        covariates = self.encoder.apply(features[CLINICAL])
        source_log_probs = self.compute_source_log_probs(scores, features)
        fused_log_probs, image_log_odds = {}, {}
        for branch, log_probs in scores.log_probs.items():
            inputs = np.stack([log_probs[:, -1], source_log_probs[COLUMNS]])
            fused = log_probs.astype(float)
            fused[:, -1] = self.branch_regressions[branch].predict_log_probs(covariates, inputs)
            fused_log_probs[branch] = fused
            image_log_odds[branch] = self._compute_log_odds(IMAGES, log_probs[:, -1])
        details = {
            f"log_odds_{source}": self._compute_log_odds(source, log_probs)
            for source, log_probs in source_log_probs.items()
        }
        scores = replace(scores, log_probs=fused_log_probs, image_log_odds=image_log_odds)
        return scores.add_details(**details)

    def shift_log_odds(self, shift: float) -> Self:
        calibrations = {
            source: calibration.shift(shift)
            for source, calibration in self.source_calibrations.items()
        }
        return replace(self, source_calibrations=calibrations)

    def compute_source_log_probs(
        self, scores: BranchScores, features: FeatureSet
    ) -> dict[str, np.ndarray]:
        """Return each source's uncalibrated log-probabilities [n, classes], from unfused scores."""
        covariates = self.encoder.apply(features[CLINICAL])
        return {
            IMAGES: scores.combine()[:, -1],
            COLUMNS: self.column_regression.predict_log_probs(covariates),
        }

    def _compute_log_odds(self, source: str, log_probs: np.ndarray) -> np.ndarray:
        return to_log_odds(self.source_calibrations[source].compute_logits(log_probs))


def _fit_source_calibration(log_probs: np.ndarray, context: FitContext) -> SourceCalibration:
    """Return a calibration fitted to one source's out-of-fold `log_probs` [n, classes]."""
    calibration, _ = fit_calibration(
        log_probs, context.validation_cases, context.development.population, context.config.decision
    )
    return SourceCalibration(float(calibration.slope[-1]), calibration.offsets[-1])
