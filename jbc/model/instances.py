"""Attribute a bag's score to its instances, for the top tiles and the heatmaps."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jbc.classifiers.decision import to_log_odds
from jbc.encoders.feature_set import WEIGHTS, FeatureSet
from jbc.model.fold import FoldModel
from jbc.model.mil.sample import iterate_bags
from jbc.model.stages.mil_pooling import MilPoolingStage, get_primary_pooling_name

if TYPE_CHECKING:
    from jbc.model.model import Model

_CHUNK_SIZE = 1024


class InstanceAttribution(NamedTuple):
    """The attribution of one bag's score to its N instances."""

    contributions: np.ndarray
    """Each instance's additive contribution [N] to the log-odds of the bag."""
    log_odds: np.ndarray
    """The bag's log-odds [N] if each instance were the only one pooled.

    With attention pooling, the value tends to 0 for instances that receive little attention.
    """


def compute_instance_attributions(
    model: "Model", features: FeatureSet, fold: int | None = None
) -> list[InstanceAttribution]:
    """Return an attribution for each bag in `features`, by `fold` or averaged over all folds."""
    attributions = []
    for row in range(len(features)):
        bag = features.take(np.array([row]))
        by_fold = [_attribute_bag(model, fold_model, bag) for fold_model in model.get_folds(fold)]
        attributions.append(InstanceAttribution(*np.mean(by_fold, axis=0)))
    return attributions


def _attribute_bag(model: "Model", fold: FoldModel, bag: FeatureSet) -> InstanceAttribution:
    """Return the attribution of the log-odds of `bag`, under `fold`, to the bag's instances.

    Each instance is scored in place of the pooled value, with all other inputs unchanged.
    """
    stage = fold.get_stage(MilPoolingStage)
    instance_arrays, pooling_weights = _compute_instance_arrays(stage, bag)
    pooled = stage.transform(bag)
    names = fold.get_required_features(model.head) | instance_arrays.keys()
    names |= pooled.arrays.keys() - set(pooled.ragged)
    bag_arrays = {name: pooled[name] for name in pooled.arrays if name in names}

    def compute_log_odds(arrays: dict[str, np.ndarray]) -> np.ndarray:
        row_count = max(len(array) for array in arrays.values())
        repeated = {
            name: row.repeat(row_count, 0) for name, row in bag_arrays.items() if name not in arrays
        }
        features = FeatureSet.from_arrays(repeated | arrays)
        scores = fold.score(model.head, features, model.population.malignant)
        return to_log_odds(scores.combine()[:, -1])

    instance_count = max(len(array) for array in instance_arrays.values())
    chunks = [
        {name: array[start : start + _CHUNK_SIZE] for name, array in instance_arrays.items()}
        for start in range(0, instance_count, _CHUNK_SIZE)
    ]
    log_odds = np.concatenate([compute_log_odds(chunk) for chunk in chunks])

    primary_name = get_primary_pooling_name(stage.poolings, model.config.robust.alone)
    mean_weights = np.ones(instance_count)
    if WEIGHTS in bag:
        mean_weights = bag.get_instances(WEIGHTS).read(0)
    weights = pooling_weights.get(primary_name, mean_weights / mean_weights.sum())
    # The remainder that is not linear in the instances, as from the fuzzy layer, is split equally.
    remainder = compute_log_odds(bag_arrays) - weights @ log_odds
    contributions = weights * log_odds + remainder / instance_count
    if stage.poolings[primary_name].attention:
        log_odds = log_odds * np.minimum(1, instance_count * weights)
    return InstanceAttribution(contributions, log_odds)


def _compute_instance_arrays(
    stage: MilPoolingStage, bag: FeatureSet
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Return the heads' inputs with a row for each instance, and each pooling's weights [N].

    Mean pooling has no entry in the weights.
    """
    arrays, weights = {}, {}
    for name, pooling in stage.poolings.items():
        if pooling.scorer is None:
            for input_name in pooling.input_names:
                arrays[input_name] = bag.get_instances(input_name).read(0)
            continue
        (instances,) = iterate_bags(bag, pooling.input_names)
        scores, instance_weights = pooling.scorer.score_instances(instances)
        arrays[name] = np.hstack([scores, np.broadcast_to(scores.mean(0), scores.shape)])
        weights[name] = instance_weights[:, -1]
    return arrays, weights
