"""The base classes of a fold's pipeline stages: `FeatureStage` and `ScoreStage`.

A stage is a frozen dataclass whose fields are the fitted state. The fields are saved with the run
according to their type annotations: see `jbc.runs.serialization`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from jbc.encoders.feature_set import FeatureSet
from jbc.model.branch_scores import BranchScores
from jbc.model.context import FitContext


@dataclass(frozen=True)
class Stage(ABC):
    """The base class with the interface that `FeatureStage` and `ScoreStage` share."""

    name: ClassVar[str]
    """The key under which a run saves the stage."""
    enabling_features: ClassVar[frozenset[str]] = frozenset()
    """The encoder outputs that the data must have for the stage to be fitted."""

    @classmethod
    def is_enabled(cls, context: FitContext) -> bool:
        """Return whether the stage applies to the data and the config of `context`."""
        return cls.enabling_features.issubset(context.development.cases.features.arrays)

    def get_required_features(self) -> frozenset[str]:
        """Return the names of the encoder outputs that the stage reads at prediction time."""
        return frozenset()


@dataclass(frozen=True)
class FeatureStage(Stage):
    """A stage that runs before the classifier heads, and transforms the input features."""

    branch: ClassVar[str | None] = None
    """The name of the stage's branch, or None if all branches share the stage."""

    @classmethod
    @abstractmethod
    def fit(cls, context: FitContext) -> tuple[Self, FitContext]:
        """Return the stage fitted to `context`, and the context for the next stage.

        A stage that learns from labels must return out-of-fold features: each case transformed by
        a fit that excluded its patient. Otherwise the heads' validation scores are optimistic.
        """

    def transform(self, features: FeatureSet) -> FeatureSet:
        """Return the transformed `features` of new cases. The default is the identity."""
        return features


@dataclass(frozen=True)
class ScoreStage(Stage):
    """A stage that runs after the classifier heads, and transforms or annotates the scores."""

    @classmethod
    @abstractmethod
    def fit(cls, scores: BranchScores, context: FitContext) -> tuple[Self, BranchScores]:
        """Fit the stage to the out-of-fold `scores` of `context.validation_cases`.

        Return the stage, and the scores for the next stage.
        """

    def transform(self, scores: BranchScores, features: FeatureSet) -> BranchScores:
        """Return the transformed `scores` of cases with `features`; by default, unchanged."""
        return scores

    def detect_out_of_distribution(
        self, features: FeatureSet, is_encoder_verified: bool = False
    ) -> np.ndarray:
        """Return a mask [n] of the out-of-distribution cases; by default, all False.

        A flagged case gets no predicted class. `is_encoder_verified` is true if `features` are
        known to come from the training encoder.
        """
        return np.zeros(len(features), bool)

    def shift_log_odds(self, shift: float) -> Self:
        """Return the stage adjusted to a prevalence whose log-odds are higher by `shift`."""
        return self
