"""A fitted pooling, which replaces the instances of each bag with a few scores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from jbc.encoders.feature_set import FeatureSet
from jbc.model.mil.attention import AttentionScorer
from jbc.model.mil.sample import iterate_bags
from jbc.model.mil.top_k import TopKScorer

POOLED_SCORES, ROBUST_POOLED_SCORES = "bag", "robust.bag"
"""The names of the bag-score arrays [n, 2 * classes] of the residual and the robust branch."""
InstanceScorer = TopKScorer | AttentionScorer


@dataclass(frozen=True)
class Pooling:
    """A fitted MIL pooling: top-k, attention, or the mean if both scorer fields are None."""

    layout: Mapping[str, np.ndarray]
    """The start and stop column of each input array in the concatenated instances."""
    top_k: TopKScorer | None = None
    attention: AttentionScorer | None = None

    @property
    def kind(self) -> str:
        """The name of the pooling method, as a value of `bags.pooling`."""
        return self.scorer.kind if self.scorer else "mean"

    @property
    def scorer(self) -> InstanceScorer | None:
        """The model that scores and weights the instances, or None for mean pooling."""
        return self.top_k or self.attention

    @property
    def input_names(self) -> list[str]:
        """The names of the input arrays, in column order."""
        return sorted(self.layout, key=lambda name: int(self.layout[name][0]))

    def score_bags(self, features: FeatureSet) -> np.ndarray:
        """Return the bag scores [n, 2 * classes]. Requires top-k or attention pooling."""
        assert self.scorer is not None
        bags = iterate_bags(features, self.input_names)
        return np.array([summarise_bag(*self.scorer.score_instances(bag)) for bag in bags])


def summarise_bag(scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted sum of the instance `scores` [N, classes], then the unweighted mean.

    The mean lets a head correct for effects on the whole bag, such as the staining.
    """
    return np.append(np.sum(scores * weights, 0), scores.mean(0))


def add_bag_scores(features: FeatureSet, name: str, scores: np.ndarray) -> FeatureSet:
    """Return `features` with `scores` [n, columns] as a new first array called `name`."""
    array = np.zeros((features.rows.max() + 1, scores.shape[1]), np.float32)
    array[features.rows] = scores
    return replace(features, arrays={name: array, **features.arrays})
