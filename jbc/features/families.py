"""The registry of feature families, and the functions that compute and name their columns.

Each family is compiled separately, so that different sets of families share compiled programs.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

import jbc_kernels as kernels
from jbc.errors import InputError
from jbc.features import texture
from jbc.features.graph import GRAPH_FEATURE_NAMES, compute_graph_features
from jbc.features.shapes import (
    NUCLEAR_FEATURE_NAMES,
    Nuclei,
    compute_nuclear_features,
    measure_nuclei,
)
from jbc.features.surf import SURF_FEATURE_NAMES, Keypoints, compute_mean_descriptor, find_keypoints
from jbc.imaging.colour import to_grey
from jbc.imaging.nuclei import segment_nuclei_by_saliency, segment_nuclei_by_stain
from jbc.imaging.preprocess import PreprocessOptions, preprocess
from jbc.imaging.saliency import compute_saliency_map

if TYPE_CHECKING:
    from jbc.features.options import FeatureOptions

Size = tuple[int, int]
_KeypointsAndImages = list[tuple[Keypoints, np.ndarray]]


class _Batch(NamedTuple):
    """The decoded `pixels` [B, H, W, 3] and their preprocessed greyscale images [B, H, W]."""

    pixels: ArrayLike
    grey: Array
    options: FeatureOptions


def _get_grey_images(batch: _Batch) -> Array:
    return batch.grey


def _find_batch_keypoints(batch: _Batch) -> _KeypointsAndImages:
    """Return a pair of SURF keypoints and greyscale image for each image in `batch`."""
    keypoints, images = jax.device_get((find_keypoints(batch.grey), batch.grey))
    return [
        (Keypoints(*(field[index] for field in keypoints)), image)
        for index, image in enumerate(images)
    ]


def _measure_batch_nuclei(batch: _Batch) -> list[Nuclei]:
    """Segment the nuclei of each image in `batch`, and return each image's measurements."""
    images = np.asarray(batch.grey)
    if batch.options.nuclei == "stain":
        # Stain unmixing reads the decoded pixels, because preprocessing may remove colour.
        masks = [segment_nuclei_by_stain(pixels) for pixels in np.asarray(batch.pixels)]
    else:
        masks = [segment_nuclei_by_saliency(image, batch.options.saliency) for image in images]
    return [measure_nuclei(mask, image) for mask, image in zip(masks, images, strict=True)]


def _compute_surf(inputs: _KeypointsAndImages, options: FeatureOptions) -> list[np.ndarray]:
    return [compute_mean_descriptor(keypoints) for keypoints, _ in inputs]


def _compute_weighted_surf(
    inputs: _KeypointsAndImages, options: FeatureOptions
) -> list[np.ndarray]:
    return [
        compute_mean_descriptor(keypoints, compute_saliency_map(image, options.saliency))
        for keypoints, image in inputs
    ]


def _compute_morphology(inputs: list[Nuclei], options: FeatureOptions) -> list[np.ndarray]:
    return [compute_nuclear_features(nuclei) for nuclei in inputs]


def _compute_graphs(inputs: list[Nuclei], options: FeatureOptions) -> list[np.ndarray]:
    return [compute_graph_features(nuclei.centroids, nuclei.size) for nuclei in inputs]


class Family(NamedTuple):
    """A group of feature columns that one function computes."""

    compute: Callable[[Any, FeatureOptions], Any]
    """The function that computes features [B, columns] from the family's input and the options."""
    get_names: Callable[[Size, FeatureOptions], Sequence[str]]
    """The function that returns unprefixed column names, given the image size and options."""
    compute_input: Callable[[_Batch], Any] = _get_grey_images
    """The function that derives the input of `compute` from a batch.

    The function is called once per batch, even if several families use the same function.
    """


FAMILIES = {
    "dwt": Family(
        texture.compute_dwt_statistics,
        lambda _, options: texture.list_wavelet_feature_names(options),
    ),
    "modwt": Family(
        texture.compute_modwt_statistics,
        lambda _, options: texture.list_wavelet_feature_names(options),
    ),
    "curvelet": Family(
        lambda grey, _: kernels.curvelet_statistics(grey),
        lambda size, _: texture.list_band_feature_names(kernels.curvelet_band_names(size)),
    ),
    "shearlet": Family(
        lambda grey, _: kernels.shearlet_statistics(grey),
        lambda size, _: texture.list_band_feature_names(kernels.shearlet_band_names(size)),
    ),
    "glcm": Family(
        texture.compute_glcm_features, lambda _, options: texture.list_glcm_feature_names(options)
    ),
    "surf": Family(_compute_surf, lambda *_: SURF_FEATURE_NAMES, _find_batch_keypoints),
    "surf_weighted": Family(
        _compute_weighted_surf, lambda *_: SURF_FEATURE_NAMES, _find_batch_keypoints
    ),
    "nuclei": Family(_compute_morphology, lambda *_: NUCLEAR_FEATURE_NAMES, _measure_batch_nuclei),
    "graph": Family(_compute_graphs, lambda *_: GRAPH_FEATURE_NAMES, _measure_batch_nuclei),
}


@partial(jax.jit, static_argnums=1)
def _preprocess_to_grey(pixels: Array, options: PreprocessOptions) -> Array:
    return to_grey(preprocess(pixels, options))


def image_features(
    pixels: ArrayLike, prepare: PreprocessOptions, options: FeatureOptions
) -> np.ndarray:
    """Compute the hand-crafted features of a batch of images.

    Args:
        pixels: Decoded images, uint8 [B, H, W, 3]. They are not resized.
        prepare: The stain normalisation and filters to apply before the conversion to greyscale.
        options: The feature families and their parameters.

    Returns:
        A float32 array [B, columns], with the columns in the order of `feature_names`.

    Example:
        >>> from jbc.imaging.preprocess import PreprocessOptions
        >>> pixels = np.zeros((2, 16, 16, 3), np.uint8)
        >>> options = FeatureOptions(families=["glcm"], glcm="five")
        >>> image_features(pixels, PreprocessOptions(), options).shape
        (2, 5)
    """
    batch = _Batch(pixels, _preprocess_to_grey(pixels, prepare), options)
    families = [FAMILIES[name] for name in options.families]
    input_functions = {family.compute_input for family in families}
    inputs = {compute_input: compute_input(batch) for compute_input in input_functions}
    # Every family is dispatched before the first transfer to the host, which blocks.
    outputs = [family.compute(inputs[family.compute_input], options) for family in families]
    image_count = len(batch.grey)
    columns = [np.asarray(output, np.float32).reshape(image_count, -1) for output in outputs]
    return np.concatenate([np.empty((image_count, 0), np.float32), *columns], axis=1)


def masked_glcm_features(
    pixels: ArrayLike, masks: ArrayLike, prepare: PreprocessOptions, options: FeatureOptions
) -> np.ndarray:
    """Compute the GLCM features of a region of each image.

    Only pairs with both pixels inside the mask are counted. Preprocessing applies to the whole
    image, so pad a crop by reflection rather than with a constant.

    Args:
        pixels: Decoded images, uint8 [B, H, W, 3].
        masks: The regions, bool [B, H, W].
        prepare: The stain normalisation and filters to apply before the conversion to greyscale.
        options: The GLCM parameters `grey_levels` and `glcm`. `families` is ignored.

    Returns:
        A float32 array [B, columns], with the columns of the `glcm` family.

    Raises:
        InputError: If a mask has no pixel pair in one of the four directions.

    Example:
        >>> from jbc.imaging.preprocess import PreprocessOptions
        >>> pixels, masks = np.zeros((1, 16, 16, 3), np.uint8), np.ones((1, 16, 16), bool)
        >>> options = FeatureOptions(glcm="five")
        >>> masked_glcm_features(pixels, masks, PreprocessOptions(), options).shape
        (1, 5)
    """
    grey = _preprocess_to_grey(pixels, prepare)
    features = np.asarray(texture.compute_glcm_features(grey, options, masks))
    if np.isnan(features).any():
        index = np.isnan(features).any(axis=1).argmax()
        raise InputError(
            f"The region in masks[{index}] is too thin for GLCM features, which need pixel pairs "
            "in four directions. Use regions of at least 2×2 pixels.",
            code="glcm_region_too_thin",
        )
    return features


def feature_names(size: Size, options: FeatureOptions) -> tuple[str, ...]:
    """List the names of the columns that `image_features` returns.

    Args:
        size: The images' height and width, which determine the curvelet and shearlet bands.
        options: The feature families and their parameters.

    Returns:
        One name per column, in the form FAMILY_FEATURE.

    Example:
        >>> from jbc.features import FeatureOptions
        >>> feature_names((64, 64), FeatureOptions(families=["glcm"], glcm="five"))[:2]
        ('glcm_energy', 'glcm_correlation')
    """
    return tuple(
        f"{family}_{name}"
        for family in options.families
        for name in FAMILIES[family].get_names(size, options)
    )
