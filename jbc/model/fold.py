"""The model of one cross-validation fold: shared feature stages, branches and score stages."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np
from jax import Array

from jbc.classifiers.calibration import Calibration
from jbc.classifiers.cases import InnerFolds
from jbc.classifiers.head import Head, HeadState, Report
from jbc.config.schema import Config
from jbc.encoders.feature_set import FeatureSet
from jbc.model.branch import (
    Branch,
    BranchState,
    apply_feature_stages,
    build_branches,
    fit_feature_stages,
)
from jbc.model.branch_scores import RESIDUAL, ROBUST, BranchScores
from jbc.model.context import DevelopmentSet, FitContext
from jbc.model.heads import RidgeHead
from jbc.model.linear_models import LinearTerm
from jbc.model.mil.pooled import Pooling
from jbc.model.stages.base import FeatureStage, ScoreStage, Stage
from jbc.model.stages.calibration import CalibrationStage
from jbc.model.stages.feature_projection import FeatureProjectionStage
from jbc.model.stages.feature_selection import FeatureSelectionStage
from jbc.model.stages.gate import GateStage
from jbc.model.stages.lesion_pooling import LesionPoolingStage
from jbc.model.stages.mil_pooling import MilPoolingStage
from jbc.model.stages.registry import list_feature_stages, list_score_stages
from jbc.runtime.step_store import NULL_STEP_STORE, StepCheckpointStore
from jbc.segmentation.network import Params

StageT = TypeVar("StageT", bound=Stage)


@dataclass(frozen=True)
class FoldModel:
    """The fitted state of one fold. The stateless classifier is passed to methods as `head`."""

    feature_stages: tuple[FeatureStage, ...]
    branches: Mapping[str, BranchState]
    score_stages: tuple[ScoreStage, ...]

    def score(
        self,
        head: Head,
        features: FeatureSet,
        malignant: np.ndarray,
        stop_before: type[ScoreStage] | None = None,
    ) -> BranchScores:
        """Return the branch scores of the cases whose encoder outputs are `features`.

        `malignant` [classes] marks the malignant classes. If `stop_before` is a score stage's
        type, return the scores that this stage would receive.
        """
        features = apply_feature_stages(self.feature_stages, features)
        log_probs = {
            branch.name: branch.predict_log_probs(state, features, malignant)
            for branch, state in self._iterate_branches(head)
        }
        scores = BranchScores(log_probs)
        for stage in self.score_stages:
            if type(stage) is stop_before:
                break
            scores = stage.transform(scores, features)
        return scores

    def detect_out_of_distribution(
        self, features: FeatureSet, is_encoder_verified: bool = False
    ) -> np.ndarray:
        """Return a mask [n] of the cases that any score stage flags as out of distribution."""
        is_flagged = np.zeros(len(features), bool)
        for stage in self.score_stages:
            is_flagged |= stage.detect_out_of_distribution(features, is_encoder_verified)
        return is_flagged

    def get_required_features(self, head: Head) -> set[str]:
        """Return the names of the arrays that the stages and the heads read."""
        names: set[str] = set()
        for stage in (*self.feature_stages, *self.score_stages):
            names |= stage.get_required_features()
        for branch, state in self._iterate_branches(head):
            names |= branch.get_required_features(state)
        return names

    def shift_log_odds(self, shift: float) -> Self:
        """Return a copy with `shift` added to all log-odds and decision thresholds."""
        stages = tuple(stage.shift_log_odds(shift) for stage in self.score_stages)
        return replace(self, score_stages=stages)

    def find_stage(self, stage_type: type[StageT]) -> StageT | None:
        """Return the shared feature stage or score stage of `stage_type`, or None if absent."""
        stages = (*self.feature_stages, *self.score_stages)
        return next((stage for stage in stages if isinstance(stage, stage_type)), None)

    def get_stage(self, stage_type: type[StageT]) -> StageT:
        """Return the stage of `stage_type`, or raise `LookupError` if the fold has none."""
        stage = self.find_stage(stage_type)
        if stage is None:
            raise LookupError(f"The fold has no stage named {stage_type.name!r}.")
        return stage

    def update_stage(self, stage_type: type[StageT], update: Callable[[StageT], StageT]) -> Self:
        """Return a copy with `update` applied to the stage of `stage_type`, if present."""

        def update_stages(stages: tuple) -> tuple:
            return tuple(
                update(stage) if isinstance(stage, stage_type) else stage for stage in stages
            )

        return replace(
            self,
            feature_stages=update_stages(self.feature_stages),
            score_stages=update_stages(self.score_stages),
        )

    def replace_head(self, head: HeadState) -> Self:
        """Return the fold with `head` as the state of the residual branch's head."""
        residual = replace(self.branches[RESIDUAL], head=head)
        return replace(self, branches={**self.branches, RESIDUAL: residual})

    @property
    def head(self) -> HeadState:
        """The state of the residual branch's head, which every fold has."""
        return self.branches[RESIDUAL].head

    @property
    def malignancy_head(self) -> HeadState:
        """The state of the residual branch's binary malignancy head; empty if not fitted."""
        return self.branches[RESIDUAL].malignancy_head

    @property
    def calibration(self) -> Calibration:
        """The calibration and the decision thresholds, which every fold has."""
        return self.get_stage(CalibrationStage).calibration

    @property
    def pooling(self) -> Mapping[str, Pooling]:
        """The fitted MIL poolings by output array name; empty unless the cases are bags."""
        stage = self.find_stage(MilPoolingStage)
        return stage.poolings if stage else {}

    @property
    def mask_head(self) -> Params:
        """The parameters of the mask head; empty unless the training data had masks."""
        stage = self.find_stage(LesionPoolingStage)
        return stage.mask_head if stage else {}

    @property
    def has_robust_branch(self) -> bool:
        """Whether the fold has a robust branch, and therefore a gate."""
        return ROBUST in self.branches

    def get_robust_terms(self, for_malignancy: bool = False) -> dict[str, LinearTerm]:
        """Return the robust head's linear terms by input array name, or {} without that branch.

        With `for_malignancy`, return the terms of the robust branch's binary malignancy head.
        """
        if not self.has_robust_branch:
            return {}
        branch = self.branches[ROBUST]
        return RidgeHead.get_linear_weights(
            branch.malignancy_head if for_malignancy else branch.head
        )

    def compute_residual_weight(self, features: FeatureSet) -> np.ndarray:
        """Return the weight [n] of the residual branch in each case's score."""
        gate = self.find_stage(GateStage)
        return gate.compute_residual_weight(features) if gate else np.ones(len(features))

    def _iterate_branches(self, head: Head) -> Iterator[tuple[Branch, BranchState]]:
        for branch in build_branches(head):
            if branch.name in self.branches:
                yield branch, self.branches[branch.name]


def fit_fold(
    development: DevelopmentSet,
    head: Head,
    config: Config,
    key: Array,
    step_store: StepCheckpointStore = NULL_STEP_STORE,
) -> tuple[FoldModel, Report]:
    """Fit every enabled stage and branch to `development`.

    Return the model, and the fold's entry in `details.json`.
    """
    context = FitContext.create(development, head, config, key, step_store)
    feature_stages, context = fit_feature_stages(list_feature_stages(), context)

    branches, log_probs = {}, {}
    for branch in build_branches(head):
        if branch.is_enabled(context):
            branches[branch.name], log_probs[branch.name] = branch.fit(context)

    scores, score_stages = BranchScores(log_probs), []
    for stage_type in list_score_stages():
        if stage_type.is_enabled(context):
            stage, scores = stage_type.fit(scores, context)
            score_stages.append(stage)
    return FoldModel(feature_stages, branches, tuple(score_stages)), context.report


def plan_inner_folds(
    development: DevelopmentSet,
    head: Head,
    config: Config,
    key: Array,
    step_store: StepCheckpointStore = NULL_STEP_STORE,
) -> tuple[InnerFolds, Report]:
    """Return the inner folds for a hyperparameter search, and the report of the fitted stages.

    Only the feature projection and the feature selection are fitted, so bags are read as means.
    """
    context = FitContext.create(development, head, config, key, step_store)
    _, context = fit_feature_stages([FeatureProjectionStage, FeatureSelectionStage], context)
    return context.folds, context.report
