"""The registry of stages. To add a stage, add its class to `STAGES`."""

from jbc.model.stages.base import FeatureStage, ScoreStage, Stage
from jbc.model.stages.calibration import CalibrationStage
from jbc.model.stages.clinical_fusion import ClinicalFusionStage
from jbc.model.stages.feature_projection import FeatureProjectionStage
from jbc.model.stages.feature_selection import FeatureSelectionStage
from jbc.model.stages.gate import GateStage
from jbc.model.stages.lesion_pooling import LesionPoolingStage
from jbc.model.stages.mil_pooling import MilPoolingStage
from jbc.model.stages.out_of_distribution import OutOfDistributionStage
from jbc.model.stages.stain_projection import StainProjectionStage

STAGES: list[type[Stage]] = [
    # Feature stages that all branches share. The projection fixes the layout of the head's input,
    # so a stage that adds or changes a vector must precede it.
    LesionPoolingStage,
    MilPoolingStage,
    FeatureProjectionStage,
    # Feature stages of one branch.
    FeatureSelectionStage,
    StainProjectionStage,
    # Score stages. Calibration sets the thresholds, so a stage that changes scores must precede it.
    GateStage,
    ClinicalFusionStage,
    CalibrationStage,
    OutOfDistributionStage,
]


def list_feature_stages(branch: str | None = None) -> tuple[type[FeatureStage], ...]:
    """Return the feature stages of `branch` in order, or the shared stages if `branch` is None."""
    return tuple(
        stage for stage in STAGES if issubclass(stage, FeatureStage) and stage.branch == branch
    )


def list_score_stages() -> tuple[type[ScoreStage], ...]:
    """Return the score stages in order."""
    return tuple(stage for stage in STAGES if issubclass(stage, ScoreStage))
