"""Describe a fitted model's classifier and inputs in text.

The description is derived from the fitted weights, because fitting may drop a configured input.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from jbc.classifiers.scaling import Scaling
from jbc.config.schema import Config
from jbc.config.trunk import TrunkOptions
from jbc.encoders.feature_keys import FIRST_VIEW_MAPS, PIXELS, THUMBNAILS, format_view_name
from jbc.encoders.feature_set import FEATURES
from jbc.model.fold import FoldModel
from jbc.model.mil.pooled import POOLED_SCORES
from jbc.model.model import Model
from jbc.model.stages.mil_pooling import get_primary_pooling_name
from jbc.nn.trunks import is_always_trained
from jbc.segmentation.pooling import LESION

_HEAD_NAMES = {
    "network": "a linear classifier",
    "mlp": "a multilayer perceptron with one hidden layer",
    "wavelet": "an ensemble of wavelet networks",
    "boosted": "an ensemble of boosted trees",
    "tree": "a decision tree",
    "knn": "a nearest-neighbour classifier",
    "svm": "a support vector machine",
    "naive-bayes": "a naive Bayes classifier",
    "lda": "a linear discriminant",
    "logistic": "a logistic regression",
}
_TRUNK_NAMES = {
    "cascaded": "cascaded residual network",
    "psownn-cnn": "small CNN",
    "ga-cnn": "nine-layer CNN",
    "lstm": "LSTM",
}
_POOLING_NAMES = {
    "mean": "mean pooling",
    "top-k": "top-k pooling",
    "attention": "attention pooling",
}
_TILING_DESCRIPTIONS = {
    "tissue": "The stained tissue of each image is divided into tiles, which",
    "scan": "Each radiograph is divided into tiles, which",
}
_UNTILED_INSTANCES = "The instances of a bag, such as its slices or images,"
_FAMILY_NAMES = {
    "dwt": "wavelet",
    "modwt": "undecimated wavelet",
    "glcm": "grey-level co-occurrence",
    "surf": "SURF",
    "surf_weighted": "weighted SURF",
    "nuclei": "nuclear shape",
    "graph": "nuclear graph",
}


def describe_model(model: Model) -> dict[str, Any]:
    """Return the entry "model" of `details.json`.

    Its key "reads" states the classifier and its inputs, "text" is the full description, and
    "features" lists the named features that any fold uses.
    """
    first_fold, fold_count = model.folds[0], len(model.folds)
    is_robust_only = first_fold.has_robust_branch and model.config.robust.alone
    if is_robust_only:
        features_by_fold = []
        overview = f"The model is a linear classifier on {_describe_robust_inputs(model)}."
    else:
        features_by_fold = [_list_used_features(model, fold) for fold in model.folds]
        inputs = _describe_inputs(model, [len(names) for names in features_by_fold])
        overview = f"The model is {_describe_head(model.config)}. It uses {inputs}."
    used_features = {name for names in features_by_fold for name in names}

    sentences = []
    if model.clinical:
        covariates = _join_phrases(model.clinical_names, " and ")
        overview += f" A logistic regression combines its score with {covariates}."
        sentences.append("A missing covariate is imputed with its training mean.")
    if POOLED_SCORES in first_fold.pooling:
        sentences.append(_describe_pooling(model))
    pools_features = any(FEATURES in pooling.input_names for pooling in first_fold.pooling.values())
    if model.columns and not (used_features or pools_features or is_robust_only):
        sentences.append(
            f"The {_describe_feature_source(model)} did not improve the validation loss, and were "
            "excluded."
        )
    if first_fold.has_robust_branch and not is_robust_only:
        sentences.append(
            "As an input's distance from the training distribution increases, a gate shifts its "
            f"score to a robust branch, which uses {_describe_robust_inputs(model)}."
        )
    if fold_count > 1:
        sentences.append(f"Predictions on new data average {fold_count} such models, one per fold.")
    return {
        "reads": overview,
        "text": " ".join([overview, *sentences]),
        "features": [name for name in model.columns if name in used_features],
    }


def describe_segmenter(config: Config) -> dict[str, Any]:
    """Return the entry "model" of `details.json` for a segmentation run with `config`."""
    inputs = "the image's pixels"
    if config.masks.network == "tokens":
        inputs = f"the patch tokens of {_describe_trunk(config.robust.trunk_options)}"
    text = f"The model is a small segmentation network that predicts masks from {inputs}."
    return {"reads": text, "text": text, "features": []}


def _list_used_features(model: Model, fold: FoldModel) -> list[str]:
    """Return the names in `model.columns` on which the residual branch of `fold` depends."""
    if FEATURES not in model.head.get_required_features(fold.head):
        return list(model.columns) if FEATURES in _get_input_names(model, fold) else []
    scaling = Scaling.from_state(fold.head)
    if scaling.projects:
        is_used = np.abs(scaling.scale).sum(1) != 0
    else:
        is_used = model.head.get_used_columns(fold.head)
    return [model.columns[index] for index in np.flatnonzero(is_used[scaling.get_slice(FEATURES)])]


def _get_input_names(model: Model, fold: FoldModel) -> set[str]:
    """Return the names of the feature arrays that `fold`'s head uses, directly or by pooling."""
    names = set(model.head.get_required_features(fold.head))
    if POOLED_SCORES in names:
        names.update(fold.pooling[POOLED_SCORES].input_names)
    return names


def _describe_pooling(model: Model) -> str:
    """Return a sentence on the MIL poolings that the folds selected."""
    name = get_primary_pooling_name(model.folds[0].pooling, model.config.robust.alone)
    kinds = (fold.pooling[name].kind for fold in model.folds if name in fold.pooling)
    methods = " or ".join(dict.fromkeys(_POOLING_NAMES.get(kind, kind) for kind in kinds))
    instances = _TILING_DESCRIPTIONS.get(model.config.tiles.kind, _UNTILED_INSTANCES)
    return f"{instances} are aggregated by {methods}."


def _describe_inputs(model: Model, feature_counts: Sequence[int]) -> str:
    """Return a phrase that lists the residual branch's inputs.

    `feature_counts` is the number of named features in each fold.
    """
    fold_counts = Counter(
        phrase for fold in model.folds for phrase in _list_fold_inputs(model, fold, feature_counts)
    )
    total = len(model.folds)
    phrases = [
        phrase if count == total else f"{phrase} in {count} of its {total} folds"
        for phrase, count in fold_counts.items()
    ]
    return _join_phrases(phrases) or "no inputs"


def _list_fold_inputs(model: Model, fold: FoldModel, feature_counts: Sequence[int]) -> list[str]:
    """Return a distinct noun phrase for each input of the head of `fold`."""
    config, input_names = model.config, _get_input_names(model, fold)
    phrases, frozen_views = [], config.all_views
    if PIXELS in input_names:
        phrases.append(_describe_tuned_trunk(config, fold))
        frozen_views = frozen_views[1:]
    phrases_by_name = {
        format_view_name(index): f"embeddings from {_describe_trunk(view)}"
        for index, view in enumerate(frozen_views)
    } | {
        FIRST_VIEW_MAPS: "a trained cascaded block on that network's feature maps",
        LESION: "embeddings pooled within the predicted lesion mask",
        THUMBNAILS: "the eigen-image coefficients of a greyscale thumbnail",
        FEATURES: _describe_named_features(model, feature_counts),
    }
    phrases += [phrase for name, phrase in phrases_by_name.items() if name in input_names]
    return list(dict.fromkeys(phrases))


def _describe_named_features(model: Model, feature_counts: Sequence[int]) -> str:
    """Return the folds' named-feature count, as in "3 to 5 of 12 columns of the table"."""
    total = len(model.columns)
    # If no head uses a feature directly, MIL pooling uses all of them.
    nonzero_counts = [count for count in feature_counts if count] or [total]
    min_count, max_count = min(nonzero_counts), max(nonzero_counts)
    if min_count == total:
        quantity = "all"
    elif min_count == max_count:
        quantity = f"{max_count} of"
    else:
        quantity = f"{min_count} to {max_count} of"
    return f"{quantity} {total} {_describe_feature_source(model)}"


def _describe_feature_source(model: Model) -> str:
    """Return a plural noun phrase for `model.columns`."""
    if not model.takes_images:
        return "columns of the table"
    families = ", ".join(_FAMILY_NAMES.get(name, name) for name in model.config.features.families)
    return f"handcrafted features ({families})"


def _describe_head(config: Config) -> str:
    """Return a noun phrase for the classifier of `config`."""
    kind = config.classifier.kind
    text = _HEAD_NAMES.get(kind, f"a classifier of type {kind}")
    if kind == "network" and config.network.fuzzy:
        text += " with a fuzzy scoring layer"
    if config.reduction.pca:
        text += " on principal components"
    return text


def _describe_tuned_trunk(config: Config, fold: FoldModel) -> str:
    """Return a noun phrase for the embeddings of the trunk that `fold` trains."""
    # Formats 1 and 2 do not record whether early stopping selected the initial weights.
    is_trained = fold.head.get("trained", True)
    text = f"embeddings from {_describe_trunk(config.network, is_trained)}"
    if not is_trained:
        text += " (early stopping selected the initial weights)"
    if config.network.cascade_width:
        text += ", with a cascaded block"
    return text


def _describe_trunk(options: TrunkOptions, is_trained: bool = False) -> str:
    """Return a noun phrase for a trunk's architecture and the origin of its weights."""
    name = re.sub(r"^resnet(?=\d+$)", "ResNet-", options.trunk).replace("dinov2-", "DINOv2-")
    name = _TRUNK_NAMES.get(name, name.removeprefix("hf:").partition("@")[0])
    is_random = options.weights == "random" or is_always_trained(options.trunk)
    if is_trained:
        return f"a custom {name} trained from scratch" if is_random else f"a fine-tuned {name}"
    return f"a frozen {name} with random weights" if is_random else f"a frozen, pretrained {name}"


def _describe_robust_inputs(model: Model) -> str:
    """Return a noun phrase for the embeddings that the robust branch classifies."""
    options = model.config.robust
    embeddings, region = "embeddings", "lesion" if model.has_mask_head else "whole image"
    if options.view == "tissue":
        region = "tiles with the highest nuclear density"
        if options.directions > 0:
            embeddings = "stain-invariant embeddings"
    trunks = dict.fromkeys(_describe_trunk(view.trunk_options) for view in options.all_views)
    return f"{embeddings} of the {region} from {' and '.join(trunks)}"


def _join_phrases(phrases: Sequence[str], last_separator: str = ", and ") -> str:
    """Join `phrases` with commas, and with `last_separator` before the last one."""
    if len(phrases) < 2:
        return "".join(phrases)
    return ", ".join(phrases[:-1]) + last_separator + phrases[-1]
