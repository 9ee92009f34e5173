"""Lesion pooling: average the robust trunk's tokens under a predicted lesion mask."""

from dataclasses import dataclass
from typing import Self

from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.tokens import GRIDS
from jbc.model.context import FitContext
from jbc.model.stages.base import FeatureStage
from jbc.segmentation import token_head
from jbc.segmentation.network import Params
from jbc.segmentation.pooling import add_lesion_features


@dataclass(frozen=True)
class LesionPoolingStage(FeatureStage):
    """Trains a mask head on the ground-truth masks, and adds mask-pooled token vectors."""

    name = "lesion_pooling"
    enabling_features = frozenset({token_head.GROUND_TRUTH_MASKS})

    mask_head: Params

    @classmethod
    def fit(cls, context: FitContext) -> tuple[Self, FitContext]:
        """Train the mask head, and return the stage and a context with the pooled vectors.

        Each case is pooled by a mask head that was trained without that patient's masks.
        """
        mask_head, out_of_fold_heads = token_head.fit(
            context.features, context.folds.cases.groups, context.config.masks.steps, context.rng
        )
        features = add_lesion_features(context.features, out_of_fold_heads)
        return cls(mask_head), context.replace_features(features)

    def transform(self, features: FeatureSet) -> FeatureSet:
        return add_lesion_features(features, [self.mask_head] * len(features))

    def get_required_features(self) -> frozenset[str]:
        return frozenset({GRIDS})
