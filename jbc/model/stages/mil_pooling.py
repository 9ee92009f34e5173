"""Multiple-instance learning (MIL) pooling: reduce each bag of instances to one row."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

import jax
import numpy as np

from jbc.classifiers.cases import InnerFolds
from jbc.classifiers.head import Report, build_cross_validation_mask
from jbc.classifiers.scaling import Scaling
from jbc.config.schema import Config
from jbc.encoders.feature_keys import FIRST_VIEW_MAPS
from jbc.encoders.feature_set import FEATURES, FeatureSet
from jbc.encoders.robust import find_robust_parts
from jbc.model.context import MIL_POOLING_STREAM, FitContext
from jbc.model.linear_models import StainProjection
from jbc.model.mil.choice import choose_pooling
from jbc.model.mil.pooled import POOLED_SCORES, ROBUST_POOLED_SCORES, Pooling, add_bag_scores
from jbc.model.mil.sample import FitProjection
from jbc.model.stages.base import FeatureStage
from jbc.runtime.randomness import create_numpy_rng

_MAX_RESTAINED_TILES = 2048


@dataclass(frozen=True)
class MilPoolingStage(FeatureStage):
    """Fits one MIL pooling per branch. The robust branch's pooling is stain-invariant."""

    name = "mil_pooling"

    poolings: Mapping[str, Pooling]
    """The fitted poolings, keyed by the name of the bag-score array that each produces."""

    @classmethod
    def is_enabled(cls, context: FitContext) -> bool:
        return bool(context.features.ragged)

    @classmethod
    def fit(cls, context: FitContext) -> tuple[Self, FitContext]:
        """Fit each pooling, and return the stage and a context with out-of-fold bag scores.

        The bag scores replace the input arrays of the pooling.
        """
        config, cases, features = context.config, context.folds.cases, context.features
        key = jax.random.fold_in(context.key, MIL_POOLING_STREAM)
        rng = create_numpy_rng(key)
        training_mask = build_cross_validation_mask(cases, config.training.inner_folds, rng)
        patient_balance = config.training.patient_balance
        folds = InnerFolds(
            cases, Scaling(), training_mask, training_mask[:, :0], patient_balance, key
        )

        inputs = _list_pooling_inputs(features, config.robust.directions)
        is_residual_unused = get_primary_pooling_name(inputs, config.robust.alone) != POOLED_SCORES
        poolings, report, replaced_names = {}, {}, {FIRST_VIEW_MAPS}
        for name, (input_names, fit_projection) in inputs.items():
            options = config.bags
            if name == POOLED_SCORES and is_residual_unused:
                # This branch contributes to no score, so the search is skipped.
                options = options.model_copy(update={"pooling": "mean"})
            choice = choose_pooling(folds, input_names, options, rng, fit_projection)
            poolings[name], report[name] = choice.pooling, choice.report
            if choice.scores is not None:
                features = add_bag_scores(features, name, choice.scores)
                replaced_names.update(input_names)
        context.report["pooling"] = report
        features = features.select(features.arrays.keys() - replaced_names)
        return cls(poolings), context.replace_features(features)

    def transform(self, features: FeatureSet) -> FeatureSet:
        """Return `features` with each pooling's bag scores added, unless already present."""
        for name, pooling in self.poolings.items():
            if pooling.scorer is not None and name not in features:
                features = add_bag_scores(features, name, pooling.score_bags(features))
        return features

    def get_required_features(self) -> frozenset[str]:
        return frozenset(name for pooling in self.poolings.values() for name in pooling.input_names)


def get_primary_pooling_name(names: Collection[str], is_robust_alone: bool) -> str:
    """Return which of the poolings `names` determines the score of a bag from the training site."""
    if is_robust_alone and ROBUST_POOLED_SCORES in names:
        return ROBUST_POOLED_SCORES
    return POOLED_SCORES


def describe_pooling_choice(report: Report, config: Config) -> str:
    """Return a log message on the chosen pooling, from the entry `pooling` of a fold's report."""
    choice = report[get_primary_pooling_name(report, config.robust.alone)]
    losses = ", ".join(f"{kind} {loss:.2f}" for kind, loss in choice["losses"].items())
    pooling_name = format_pooling_name(choice["kind"], choice.get("top", 0))
    return f"Bags are pooled by {pooling_name}. Validation log-loss: {losses}."


def format_pooling_name(kind: str, top_fraction: float) -> str:
    """Return the name of a value of `bags.pooling` for use in a sentence."""
    names = {"mean": "the mean", "attention": "gated attention"}
    return names.get(kind, f"top-k (the highest {100 * top_fraction:g}%)")


def _list_pooling_inputs(
    features: FeatureSet, stain_rank: int
) -> dict[str, tuple[list[str], FitProjection]]:
    """Map each pooling's name to the input array names and the `FitProjection` function."""
    vector_names = [name for name in features.vector_names if name in features.ragged]
    # With a trunk, the named features remain bag means, so that feature selection can use them.
    trunk_names = [name for name in vector_names if name != FEATURES]
    inputs: dict[str, tuple[list[str], FitProjection]] = {
        POOLED_SCORES: (trunk_names or vector_names, StainProjection.fit)
    }
    robust_parts = find_robust_parts(features.arrays)
    if robust_parts:
        shifts = _compute_stain_shifts(features, robust_parts.values())
        fit_projection = partial(StainProjection.fit, shifts=shifts, rank=stain_rank)
        inputs[ROBUST_POOLED_SCORES] = list(robust_parts), fit_projection
    return inputs


def _compute_stain_shifts(
    features: FeatureSet, name_pairs: Collection[tuple[str, str]]
) -> np.ndarray | None:
    """Return the change [m, D] in sampled tile vectors under restaining, or None if not encoded.

    `name_pairs` contains the restained and the original array name of each robust embedding.
    """
    if not all(restained_name in features for restained_name, _ in name_pairs):
        return None
    paired_features = features.select([name for pair in name_pairs for name in pair])
    tiles, _ = paired_features.sample_instances(max(1, _MAX_RESTAINED_TILES // len(features)))
    return np.hstack([tiles[restained] - tiles[original] for restained, original in name_pairs])
