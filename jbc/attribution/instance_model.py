"""Convert a model of bags to a model of single images, so that each instance can have a heatmap."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

import numpy as np

from jbc.classifiers.head import HeadState
from jbc.classifiers.scaling import Scaling
from jbc.model.branch import BranchState
from jbc.model.branch_scores import RESIDUAL, ROBUST
from jbc.model.fold import FoldModel
from jbc.model.heads import RidgeHead
from jbc.model.linear_models import LinearTerm
from jbc.model.mil.pooled import POOLED_SCORES, ROBUST_POOLED_SCORES, Pooling
from jbc.model.model import Model
from jbc.model.stages.mil_pooling import MilPoolingStage

# The scale of the converted head's input columns. Any value is valid that keeps a column within the
# range to which `Scaling` clips.
_INPUT_SCALE = 2.0**-10


def to_instance_model(model: Model) -> Model:
    """Return a model of single images, by merging each pooling's linear scorer into the heads.

    The head must be `classifier.kind=network`. The returned model scores an image as the only
    pooled instance of an otherwise average bag.
    """
    return replace(model, folds=tuple(_remove_pooling(fold) for fold in model.folds))


def _remove_pooling(fold: FoldModel) -> FoldModel:
    """Return `fold` without the MIL pooling stage, and with heads that read single instances."""
    conversions: dict[str, tuple[str, Callable[[HeadState, Pooling], HeadState]]] = {
        RESIDUAL: (POOLED_SCORES, _convert_network_head),
        ROBUST: (ROBUST_POOLED_SCORES, _convert_ridge_head),
    }
    branches = dict(fold.branches)
    for branch_name, branch in fold.branches.items():
        pooling_name, convert = conversions[branch_name]
        pooling = fold.pooling.get(pooling_name)
        if pooling and pooling.scorer:
            heads = [convert(head, pooling) for head in branch.heads]
            branches[branch_name] = BranchState(branch.stages, *heads)
    stages = tuple(stage for stage in fold.feature_stages if not isinstance(stage, MilPoolingStage))
    return replace(fold, feature_stages=stages, branches=branches)


def _get_instance_scorer(
    pooling: Pooling, class_count: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean instance [D], and the kernel [D, classes] and bias of the instance scores."""
    scorer = pooling.scorer
    assert scorer is not None
    return scorer.mean, scorer.kernel[:, -class_count:], scorer.bias[-class_count:]


def _convert_network_head(state: HeadState, pooling: Pooling) -> HeadState:
    """Return the network head `state`, converted to read the instance features of `pooling`."""
    state, bag_scaling = deepcopy(state), Scaling.from_state(state)
    dense = state["variables"]["params"]["scoring"]["dense"]
    width = bag_scaling.get_slice(POOLED_SCORES).stop
    class_count = width // 2
    mean, kernel, bias = _get_instance_scorer(pooling, class_count)
    slopes = dense["kernel"][:class_count] * bag_scaling.scale[:class_count, None, None]
    centred_mean_scores = mean @ kernel + bias - bag_scaling.mean[:class_count]
    dense["bias"] = dense["bias"] + np.tensordot(centred_mean_scores, slopes, 1)
    instance_kernel = np.tensordot(kernel, slopes, 1) / _INPUT_SCALE
    dense["kernel"] = np.vstack([instance_kernel, dense["kernel"][width:]])
    other_columns = {
        name: bounds + len(mean) - width
        for name, bounds in bag_scaling.layout.items()
        if name != POOLED_SCORES
    }
    scaling = Scaling(
        {**pooling.layout, **other_columns},
        np.append(mean, bag_scaling.mean[width:]),
        np.append(np.full(len(mean), _INPUT_SCALE, np.float32), bag_scaling.scale[width:]),
    )
    return state | {"scaling": scaling._asdict()}


def _convert_ridge_head(state: HeadState, pooling: Pooling) -> HeadState:
    """Return the ridge head `state`, converted to read the instance features of `pooling`.

    The result has one linear term per input array. Each term is 0 for the mean instance.
    """
    bag_kernel = RidgeHead.get_linear_weights(state)[ROBUST_POOLED_SCORES].kernel
    class_count = len(bag_kernel) // 2
    mean, kernel, _ = _get_instance_scorer(pooling, class_count)
    kernel = np.tensordot(kernel, bag_kernel[:class_count], 1)
    terms = {}
    for name, bounds in pooling.layout.items():
        columns = slice(*bounds)
        terms[name] = LinearTerm(kernel[columns], -np.tensordot(mean[columns], kernel[columns], 1))
    return RidgeHead.build_state(terms)
