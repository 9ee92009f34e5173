"""Attribute the log-odds between two classes to the regions of an image."""

from collections.abc import Iterator, Sequence
from statistics import median

import numpy as np
from PIL import Image

from jbc.attribution.layers import (
    ClassPair,
    compute_class_separation,
    compute_head_layers,
    compute_robust_layers,
)
from jbc.classifiers.decision import decide
from jbc.classifiers.scaling import Scaling
from jbc.encoders.content import CONTENT_BOX, CONTENT_FRAME, FILL_FRACTIONS
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.robust import find_robust_parts
from jbc.encoders.trunk_encoder import TrunkEncoder
from jbc.errors import InputError
from jbc.imaging.attribution import AttributionLayer, combine_attribution_layers
from jbc.imaging.content import pad_to_source
from jbc.imaging.planes import resize
from jbc.io.images import ImageRef
from jbc.model.fold import FoldModel
from jbc.model.model import Model
from jbc.model.scores import Scores

# A branch with a lower gate weight would be invisible in the heatmap, so it is skipped.
_MIN_BRANCH_WEIGHT = 0.02
# The default heatmap scale, in class separations. It matches the scales measured on histology.
_DEFAULT_SCALE_IN_SEPARATIONS = 3.5


def supports_heatmaps(model: Model) -> bool:
    """Return whether `compute_heatmap` can attribute the score of `model` within one image.

    A model that tiles its images has tile-level heatmaps instead, with any head.
    """
    return not model.takes_bags and is_linear_in_grids(model)


def is_linear_in_grids(model: Model) -> bool:
    """Return whether the head of `model` is linear in the trunks' pooled feature maps."""
    if not model.trunks or model.trunks[0].trunk.always_trained:
        return False
    has_projection = Scaling.from_state(model.folds[0].head).projects
    return model.config.classifier.kind == "network" and not has_projection


def require_heatmap_support(model: Model) -> None:
    """Raise `InputError` unless `model` or `to_instance_model(model)` supports heatmaps."""
    if not is_linear_in_grids(model):
        raise InputError(
            "Heatmaps require a model of images with a residual or transformer trunk, "
            "classifier.kind=network and no [reduction], but the model was trained on "
            f"{'images' if model.takes_images else 'feature vectors'} with "
            f"network.trunk={model.config.network.trunk}, "
            f"classifier.kind={model.config.classifier.kind}, "
            f"reduction.pca={model.config.reduction.pca} and "
            f"reduction.eigen_images={model.config.reduction.eigen_images}. For a model of bags, "
            "--by instance reports the contribution of each image or vector.",
            code="heatmaps_unsupported",
        )


def get_heatmap_scale(model: Model) -> float:
    """Return the attribution, in log-odds, at which the colours of a heatmap saturate."""
    if model.heatmap_scale:
        return model.heatmap_scale
    if not supports_heatmaps(model):
        return 1.0
    separation = median(compute_class_separation(model, fold) for fold in model.folds)
    return _DEFAULT_SCALE_IN_SEPARATIONS * separation or 1.0


def select_class_pairs(scores: Scores) -> list[ClassPair]:
    """Return each case's predicted class and most probable other class, as sorted indices."""
    log_probs = scores.log_probabilities[:, -1]
    predicted = decide(log_probs, scores.threshold, scores.refer_below).predicted
    is_predicted = predicted[:, None] == np.arange(log_probs.shape[1])
    alternatives = np.where(is_predicted, -np.inf, log_probs).argmax(1)
    pairs = zip(predicted.tolist(), alternatives.tolist(), strict=True)
    return [(min(pair), max(pair)) for pair in pairs]


def compute_heatmap(
    model: Model, features: FeatureSet, image: Image.Image, pair: ClassPair, fold: int | None = None
) -> np.ndarray:
    """Return the attribution [rows, columns] of the log-odds of the classes `pair` over `image`.

    Each value approximates the log-odds of an image that consists entirely of that region. Borders
    and inpainted regions are 0. `features` are the outputs of `model.grid_model` for this single
    image. Only the size of `image` is used.
    """
    fold_models = model.get_folds(fold)
    content_box, frame = features[CONTENT_BOX][0], features[CONTENT_FRAME][0]
    content_size = (content_box[2:] - content_box[:2]) * (image.height, image.width)
    height, width = np.rint(content_size).astype(int).clip(1).tolist()
    layers = []
    for fold_model in fold_models:
        residual_weight = _compute_residual_weight(fold_model, features)
        # The layers are generated lazily, so those of a skipped branch are never computed.
        for branch_weight, branch_layers in (
            (residual_weight, compute_head_layers(model, fold_model, features, frame, pair)),
            (1 - residual_weight, compute_robust_layers(model, fold_model, features, pair)),
        ):
            if branch_weight >= _MIN_BRANCH_WEIGHT:
                weight = branch_weight / len(fold_models)
                layers += [AttributionLayer(weight * values, box) for values, box in branch_layers]
    heatmap = combine_attribution_layers(layers, (height, width))
    heatmap *= 1 - resize(features[FILL_FRACTIONS][0], heatmap.shape)
    return pad_to_source(heatmap, content_box)


def iterate_grid_features(
    model: Model, features: FeatureSet, images: Sequence[ImageRef], folds: Sequence[int | None]
) -> Iterator[FeatureSet]:
    """Yield each image's cached `features` with the feature maps that `compute_heatmap` requires.

    `folds` has the fold that scores each image. The robust trunks run only on the images for which
    the robust branch has a visible weight.
    """
    extractor = model.grid_model.extractor
    view_extractor = extractor.select_encoders([*_list_trunk_encoder_names(model), CONTENT_BOX])
    robust_names = find_robust_parts(model.folds[0].get_robust_terms())
    robust_extractor = extractor.select_encoders(robust_names)
    batch_size = view_extractor.group_size
    for start in range(0, len(images), batch_size):
        batch = images[start : start + batch_size]
        grids = view_extractor(batch)
        for offset, image in enumerate(batch):
            image_features = features.take(np.array([start + offset]))
            arrays = {name: image_features[name] for name in image_features.arrays}
            arrays |= {name: values[[offset]] for name, values in grids.items()}
            robust_weights = (
                1 - _compute_residual_weight(fold_model, image_features)
                for fold_model in model.get_folds(folds[start + offset])
            )
            if any(weight >= _MIN_BRANCH_WEIGHT for weight in robust_weights):
                arrays |= robust_extractor([image])
            yield FeatureSet.from_arrays(arrays)


def _compute_residual_weight(fold: FoldModel, features: FeatureSet) -> float:
    """Return the gate's weight of the residual branch for the single case in `features`."""
    return float(fold.compute_residual_weight(features)[0])


def _list_trunk_encoder_names(model: Model) -> list[str]:
    return [name for name, encoder in model.extractor.encoders if isinstance(encoder, TrunkEncoder)]
