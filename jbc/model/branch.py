"""A branch is a sequence of feature stages and a head. The gate combines the branches' scores."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from jbc.classifiers.decision import combine_hierarchical_log_probs
from jbc.classifiers.head import Head, HeadState
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.robust import POOLED
from jbc.model.branch_scores import RESIDUAL, ROBUST
from jbc.model.context import FitContext
from jbc.model.heads import BranchHead, ConfiguredHead, RidgeHead
from jbc.model.stages.base import FeatureStage
from jbc.model.stages.registry import list_feature_stages


@dataclass(frozen=True)
class BranchState:
    """The fitted state of one branch."""

    stages: tuple[FeatureStage, ...]
    head: HeadState
    malignancy_head: HeadState = field(default_factory=dict)
    """The state of a binary head that separates all malignant classes from the other classes.

    The state is empty unless there are several malignant classes.
    """

    @property
    def heads(self) -> tuple[HeadState, ...]:
        """The state of `head`, followed by the state of `malignancy_head` if fitted."""
        return (self.head, self.malignancy_head) if self.malignancy_head else (self.head,)


@dataclass(frozen=True)
class Branch:
    """The definition of a branch (feature stages and a classifier head), without fitted state."""

    name: str
    stages: tuple[type[FeatureStage], ...]
    head: BranchHead
    enabling_features: frozenset[str] = frozenset()
    """The encoder outputs that the data must have for the branch to be fitted."""

    def is_enabled(self, context: FitContext) -> bool:
        """Return whether the branch applies to the data of `context`."""
        return self.enabling_features.issubset(context.development.cases.features.arrays)

    def fit(self, context: FitContext) -> tuple[BranchState, np.ndarray]:
        """Fit the branch, and return the `BranchState` and the out-of-fold log-probabilities.

        The log-probabilities have the shape [validation rows, 1, classes].
        """
        stages, context = fit_feature_stages(self.stages, context)
        head = self.head.tune(context)
        head_state, log_probs, report = head.fit(context)
        context.report.update(report)

        malignant = context.development.population.malignant
        binary_folds = context.folds.collapse_to_binary(malignant)
        if binary_folds is None:
            return BranchState(stages, head_state), log_probs[:, None]
        # Each subtype may have few patients, so malignancy is learned from all of them together.
        step_store = context.step_store.create_scope("malignancy")
        binary_fit = head.fit(replace(context, folds=binary_folds, step_store=step_store))
        log_probs = combine_hierarchical_log_probs(binary_fit.log_probs, log_probs, malignant)
        return BranchState(stages, head_state, binary_fit.state), log_probs[:, None]

    def predict_log_probs(
        self, state: BranchState, features: FeatureSet, malignant: np.ndarray
    ) -> np.ndarray:
        """Return log-probabilities [n, labels, classes]. `malignant` is a mask [classes]."""
        features = apply_feature_stages(state.stages, features)
        log_probs = self.head.predict_log_probs(state.head, features)
        if not state.malignancy_head:
            return log_probs
        binary_log_probs = self.head.predict_log_probs(state.malignancy_head, features)
        return combine_hierarchical_log_probs(binary_log_probs, log_probs, malignant)

    def get_required_features(self, state: BranchState) -> set[str]:
        """Return the names of the arrays that the branch reads."""
        names = {name for stage in state.stages for name in stage.get_required_features()}
        for head_state in state.heads:
            names |= self.head.get_required_features(head_state)
        return names


def build_branches(head: Head) -> tuple[Branch, ...]:
    """Return the branches of a model whose configured classifier is `head`."""
    return (
        Branch(RESIDUAL, list_feature_stages(RESIDUAL), ConfiguredHead(head)),
        Branch(ROBUST, list_feature_stages(ROBUST), RidgeHead(), frozenset({POOLED})),
    )


def fit_feature_stages(
    stage_types: Iterable[type[FeatureStage]], context: FitContext
) -> tuple[tuple[FeatureStage, ...], FitContext]:
    """Fit the enabled `stage_types` in order. Return the fitted stages and the final context."""
    stages = []
    for stage_type in stage_types:
        if stage_type.is_enabled(context):
            stage, context = stage_type.fit(context)
            stages.append(stage)
    return tuple(stages), context


def apply_feature_stages(stages: Iterable[FeatureStage], features: FeatureSet) -> FeatureSet:
    """Return `features` transformed by each of the fitted `stages` in order."""
    for stage in stages:
        features = stage.transform(features)
    return features
