"""Adapt a fitted model to a new site from a few labelled cases, without retraining any head."""

from dataclasses import replace

import numpy as np

from jbc.classifiers.calibration import Calibration, fit_calibration
from jbc.classifiers.cases import Cases
from jbc.classifiers.decision import normalise_log_probs
from jbc.model.fold import FoldModel
from jbc.model.model import Model
from jbc.model.stages.calibration import CalibrationStage
from jbc.model.stages.clinical_fusion import ClinicalFusionStage, SourceCalibration
from jbc.model.stages.out_of_distribution import OutOfDistributionStage

# The standard deviation of the prior on the calibration offsets. It is large, because a new site
# can shift all log-odds by several units.
_OFFSET_STD = 2.0


def adapt_model(model: Model, cases: Cases) -> tuple[Model, bool]:
    """Return `model` recalibrated on `cases`, and whether the sensitivity target is assured.

    The out-of-distribution checks are widened to accept `cases`. The prevalence is unchanged,
    because a few cases cannot estimate prevalence. `decision.sensitivity` is assured only if
    `cases` has enough patients.
    """
    log_probs = model.score(cases.features).log_probabilities[:, -1]
    correction, is_sensitivity_assured = _fit_correction(model, cases, log_probs)
    source_corrections = _fit_source_corrections(model, cases) if model.clinical else {}
    prevalence = model.population.prevalence

    def correct_calibration(stage: CalibrationStage) -> CalibrationStage:
        return CalibrationStage(stage.calibration.compose(correction, prevalence))

    def correct_sources(stage: ClinicalFusionStage) -> ClinicalFusionStage:
        calibrations = {
            source: _compose(calibration, source_corrections[source], prevalence[-1])
            for source, calibration in stage.source_calibrations.items()
        }
        return replace(stage, source_calibrations=calibrations)

    def adapt_fold(fold: FoldModel) -> FoldModel:
        fold = fold.update_stage(CalibrationStage, correct_calibration)
        fold = fold.update_stage(ClinicalFusionStage, correct_sources)
        return fold.update_stage(OutOfDistributionStage, lambda stage: stage.widen(cases.features))

    folds = tuple(adapt_fold(fold) for fold in model.folds)
    return replace(model, folds=folds), is_sensitivity_assured


def _fit_correction(model: Model, cases: Cases, logits: np.ndarray) -> tuple[Calibration, bool]:
    """Return a correction of the calibrated `logits`, and whether sensitivity is assured.

    The correction is fitted to `logits` [n, classes] with the prevalence removed.
    """
    population = model.population
    balanced = normalise_log_probs(logits - np.log(population.prevalence[-1]))
    return fit_calibration(balanced, cases, population, model.config.decision, _OFFSET_STD)


def _fit_source_corrections(model: Model, cases: Cases) -> dict[str, Calibration]:
    """Return a calibration correction for each source: the image and the clinical scores.

    The corrections are separate because a new site may shift only one of the two sources.
    """
    fold_logits: dict[str, list[np.ndarray]] = {}
    for fold in model.folds:
        stage = fold.get_stage(ClinicalFusionStage)
        scores = fold.score(
            model.head, cases.features, model.population.malignant, stop_before=ClinicalFusionStage
        )
        for source, log_probs in stage.compute_source_log_probs(scores, cases.features).items():
            logits = stage.source_calibrations[source].compute_logits(log_probs)
            fold_logits.setdefault(source, []).append(logits)
    return {
        source: _fit_correction(model, cases, np.mean(logits, axis=0))[0]
        for source, logits in fold_logits.items()
    }


def _compose(
    calibration: SourceCalibration, correction: Calibration, prevalence: np.ndarray
) -> SourceCalibration:
    """Return the map that applies `calibration`, removes `prevalence`, and applies `correction`."""
    slope = float(correction.slope[-1])
    offsets = slope * (calibration.offsets - np.log(prevalence)) + correction.offsets[-1]
    return SourceCalibration(slope * calibration.slope, offsets)
