"""The gate: weight the two branches by each case's similarity to the training site.

It is a Takagi-Sugeno system with two rules. The residual branch scores a case that resembles the
training site, and the robust branch scores a case that does not.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.robust import POOLED
from jbc.model.branch_scores import RESIDUAL, ROBUST, BranchScores
from jbc.model.context import FitContext
from jbc.model.site_membership import (
    SITE_SIGNATURE,
    SiteDistribution,
    compute_site_membership,
    fit_site_distribution,
)
from jbc.model.stages.base import ScoreStage


@dataclass(frozen=True)
class GateStage(ScoreStage):
    """Sets `BranchScores.weights` from the fuzzy membership of the training site."""

    name = "gate"
    enabling_features = frozenset({POOLED})

    site: SiteDistribution

    @classmethod
    def fit(cls, scores: BranchScores, context: FitContext) -> tuple[Self, BranchScores]:
        signatures, training_mask = context.features[SITE_SIGNATURE], context.folds.training_mask
        site, membership = fit_site_distribution(signatures, training_mask)
        if context.config.robust.alone:
            site, membership = replace(site, edges=np.full(2, -np.inf)), np.zeros_like(membership)
        return cls(site), _set_weights(scores, membership)

    def transform(self, scores: BranchScores, features: FeatureSet) -> BranchScores:
        return _set_weights(scores, self.compute_residual_weight(features))

    def get_required_features(self) -> frozenset[str]:
        return frozenset({SITE_SIGNATURE})

    def compute_residual_weight(self, features: FeatureSet) -> np.ndarray:
        """Return the weight [n] of the residual branch, between 0 and 1."""
        return compute_site_membership(self.site, features[SITE_SIGNATURE])


def _set_weights(scores: BranchScores, residual_weight: np.ndarray) -> BranchScores:
    return replace(scores, weights={RESIDUAL: residual_weight, ROBUST: 1 - residual_weight})
