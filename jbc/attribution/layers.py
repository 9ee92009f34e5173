"""Decompose the logit of each branch of a fold into spatial attribution layers, for one image.

A layer is a 2-D map whose mean is one embedding's contribution to the difference between two
classes' logits. The contribution is zero for the average training image. Handcrafted features,
covariates and the cascaded block have no layer.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jbc.classifiers.head import HeadState
from jbc.classifiers.scaling import Scaling
from jbc.config.trunk import select_stages
from jbc.encoders.feature_keys import PIXELS, FeatureKey
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.robust import (
    RobustEncoder,
    format_numbered_name,
    list_pooling_specs,
    normalise_tile_weights,
)
from jbc.encoders.tokens import GRIDS
from jbc.encoders.trunk_encoder import TrunkEncoder, get_stage_grids
from jbc.imaging.attribution import FULL_IMAGE_BOX, AttributionLayer, distribute_logit
from jbc.model.fold import FoldModel
from jbc.model.model import Model
from jbc.nn.fuzzy import compute_rule_slope
from jbc.nn.pooling import attribute_spread_pooling, build_centre_window
from jbc.nn.trunks import Trunk
from jbc.nn.weights import Variables
from jbc.runtime.traces import cache_trace
from jbc.segmentation.pooling import (
    LESION,
    ROBUST_LESION,
    add_lesion_features,
    compute_lesion_tokens,
)

ClassPair = tuple[int, int]
"""Two class indices. Attribution is negative for the first, and positive for the second."""


class _Contrast(NamedTuple):
    """The difference between two logits of one head."""

    pair: ClassPair
    uses_malignancy_head: bool
    """Whether `pair` indexes the benign-versus-malignant head instead of the multiclass head."""

    @classmethod
    def from_classes(cls, model: Model, fold: FoldModel, pair: ClassPair) -> Self:
        """Return the contrast between the two classes in `pair`.

        The malignancy head is used if `fold` has that head and exactly one class is malignant.
        """
        first, second = model.population.malignant[list(pair)].astype(int)
        if fold.malignancy_head and first != second:
            return cls((first, second), uses_malignancy_head=True)
        return cls(pair, uses_malignancy_head=False)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Return the last label's class difference [...] of `values` [..., labels, classes]."""
        return values[..., -1, self.pair[1]] - values[..., -1, self.pair[0]]


def compute_head_layers(
    model: Model, fold: FoldModel, features: FeatureSet, frame: np.ndarray, pair: ClassPair
) -> Iterator[AttributionLayer]:
    """Yield the attribution layers of the residual branch of `fold` for the classes in `pair`.

    `frame` is the box that the trunks' input covers, from `Framing.compute_content_frame`.
    """
    contrast = _Contrast.from_classes(model, fold, pair)
    state = fold.malignancy_head if contrast.uses_malignancy_head else fold.head
    dense, scaling = model.head.get_linear_weights(state), Scaling.from_state(state)
    assert dense is not None
    gain = _compute_logit_gain(model, state)
    input_weights, trunk_weights = np.split(gain * contrast(dense.kernel), [len(scaling.scale)])
    if fold.mask_head:
        features = add_lesion_features(features, [fold.mask_head])
    contributions = input_weights * scaling.apply(features)[0]
    slopes = input_weights * scaling.scale
    for name, encoder in model.extractor.encoders:
        if not isinstance(encoder, TrunkEncoder):
            continue
        columns = scaling.get_slice(name)
        if slopes[columns].any():
            column_terms = np.stack([contributions, slopes, scaling.mean])[:, columns]
            grids = get_stage_grids(features, name)
            for attribution in _attribute_frozen_trunk(encoder, grids, column_terms):
                yield AttributionLayer(attribution, frame)
    if LESION in scaling.layout:
        columns = scaling.get_slice(LESION)
        yield _compute_lesion_layer(fold, features, contributions[columns].sum(), slopes[columns])
    if model.config.network.fine_tunes:
        bias = gain * contrast(dense.bias)
        for attribution in _attribute_tuned_trunk(model, state, features, trunk_weights, bias):
            yield AttributionLayer(attribution, frame)


def compute_robust_layers(
    model: Model, fold: FoldModel, features: FeatureSet, pair: ClassPair
) -> Iterator[AttributionLayer]:
    """Yield the attribution layers of the robust branch of `fold` for the classes in `pair`.

    A branch that reads lesion features has one layer. Otherwise there is one layer for each
    combination of embedding, trunk stage and tile.
    """
    contrast = _Contrast.from_classes(model, fold, pair)

    def evaluate_term(name: str, inputs: FeatureSet) -> tuple[float, np.ndarray]:
        """Return the logit of the ridge term `name` on `inputs`, and its slopes [D]."""
        term = fold.get_robust_terms(contrast.uses_malignancy_head)[name]
        slopes = contrast(term.kernel)
        return inputs[name][0] @ slopes + contrast(term.bias), slopes

    if ROBUST_LESION in fold.get_robust_terms():
        lesion_features = add_lesion_features(features, [fold.mask_head])
        total, slopes = evaluate_term(ROBUST_LESION, lesion_features)
        token_width = features.arrays[GRIDS].shape[-1] // 2
        yield _compute_lesion_layer(fold, features, total, slopes[:token_width])
        return
    for name, encoder in model.extractor.encoders:
        if not isinstance(encoder, RobustEncoder):
            continue
        padded_boxes = features[FeatureKey(name, "boxes").name][0]
        boxes = padded_boxes[padded_boxes.any(1)]
        tile_weights = features[FeatureKey(name, "weights").name][0, : len(boxes)]
        grids = get_stage_grids(features, name)
        for index, spec in enumerate(list_pooling_specs(encoder.trunk_encoder)):
            key = FeatureKey(name, format_numbered_name("pooled", index))
            total, slopes = evaluate_term(key.name, features)
            weights = np.ones_like(tile_weights) if spec.pooling == "token" else tile_weights
            yield from _compute_tile_layers(grids[spec.levels], weights, boxes, total, slopes)


def compute_class_separation(model: Model, fold: FoldModel) -> float:
    """Return the distance, in log-odds, between the classes' mean logits in training."""
    centres = fold.head["variables"]["params"]["scoring"]["rules"]["centres"][-1]
    return float(2 * np.ptp(centres[:, -1]) * _compute_logit_gain(model, fold.head))


def _compute_logit_gain(model: Model, state: HeadState) -> float:
    """Return the change in log-odds per unit of the dense layer's logits."""
    rules = state["variables"]["params"]["scoring"]["rules"]
    fuzzy_slope = compute_rule_slope(rules["centres"][-1], rules["raw_widths"][-1])
    return (fuzzy_slope if model.config.network.fuzzy else 1) / float(state["temperature"])


def _attribute_frozen_trunk(
    encoder: TrunkEncoder, grids: list[np.ndarray], column_terms: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield an attribution [H, W] for each pooling and stage of `encoder`.

    `grids` are the stages' feature maps [flips, H, W, C]. `column_terms` [3, D] has each embedding
    column's contribution to the logit, its slope and its training mean.
    """
    for pooling in encoder.pooling:
        # A class token has no spatial extent, so the last layer's patch tokens approximate it.
        stages = grids[-1:] if pooling == "token" else select_stages(grids, encoder.stages)
        for flips in stages:
            stage_terms, column_terms = np.split(column_terms, [flips.shape[-1]], axis=1)
            contributions, slopes, means = stage_terms
            if pooling == "spread":
                flip_logits = [attribute_spread_pooling(grid, slopes, means) for grid in flips]
                logits = np.mean(flip_logits, axis=0)
            else:
                logits = flips.mean(0) @ slopes
            window = build_centre_window(*logits.shape) if pooling == "centre" else 1.0
            yield distribute_logit(contributions.sum(), logits, window)


def _compute_lesion_layer(
    fold: FoldModel, features: FeatureSet, total: float, slopes: np.ndarray
) -> AttributionLayer:
    """Return a layer that distributes the logit `total` over the tokens in the predicted mask."""
    tokens, weights = compute_lesion_tokens(fold.mask_head, features[GRIDS][0])
    logits = tokens[..., : len(slopes)] @ slopes
    return AttributionLayer(distribute_logit(total, logits, weights), FULL_IMAGE_BOX)


def _compute_tile_layers(
    grids: list[np.ndarray],
    weights: np.ndarray,
    boxes: np.ndarray,
    total: float,
    slopes: np.ndarray,
) -> Iterator[AttributionLayer]:
    """Yield an attribution layer for each stage in `grids` and each tile in `boxes`.

    The logit `total` is distributed over these layers.
    """
    for tile_grids in grids:
        stage_slopes, slopes = np.split(slopes, [tile_grids.shape[-1]])
        logits = tile_grids[: len(boxes)] @ stage_slopes
        cell_weights = np.stack([normalise_tile_weights(row, logits.shape[1:]) for row in weights])
        tile_totals = np.sum(cell_weights * logits, axis=(1, 2))
        tile_totals += total / len(grids) - tile_totals.mean()
        for index, box in enumerate(boxes):
            attribution = distribute_logit(tile_totals[index], logits[index], cell_weights[index])
            yield AttributionLayer(attribution, box)


def _attribute_tuned_trunk(
    model: Model, state: HeadState, features: FeatureSet, weights: np.ndarray, bias: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield a class activation map [H, W] for each pooled stage of the fine-tuned trunk."""
    options = model.config.network
    variables = {
        collection: modules["trunk"]
        for collection, modules in state["variables"].items()
        if "trunk" in modules
    }
    trunk = model.trunks[0].trunk
    grids = _compute_tuned_grids(trunk, options.high_pass, variables, features[PIXELS])
    stages = select_stages(jax.device_get(grids), options.stages)
    for grid in stages:
        stage_weights, weights = np.split(weights, [grid.shape[-1]])
        logits = grid[0] @ stage_weights
        yield distribute_logit(logits.mean() + bias / len(stages), logits)


@partial(jax.jit, static_argnums=(0, 1))
@cache_trace
def _compute_tuned_grids(trunk: Trunk, high_pass: int, variables: Variables, pixels: Array) -> Any:
    """Return the feature maps of every stage of `trunk` for uint8 `pixels` [n, H, W, 3]."""
    outputs: Any = trunk.build_module(high_pass).apply(variables, pixels / 255)
    return outputs.grids
