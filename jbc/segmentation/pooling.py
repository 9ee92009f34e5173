"""Lesion features: the mean of a trunk's tokens, weighted by the predicted mask."""

from collections.abc import Sequence
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbc.data.dataset import Dataset
from jbc.data.ground_truth_masks import list_case_masks, read_mask
from jbc.encoders.feature_set import FeatureSet
from jbc.encoders.tokens import GRID_BOX, GRIDS
from jbc.imaging.content import crop_to_content
from jbc.imaging.planes import resize
from jbc.runtime.cache import allocate_scratch_array
from jbc.runtime.threads import map_in_threads
from jbc.segmentation.network import CELL_SIZE, Params
from jbc.segmentation.token_head import (
    GROUND_TRUTH_MASKS,
    MASK_THRESHOLD,
    predict_mask_probabilities,
)

LESION = "lesion"
"""The name of the head's lesion feature: pooled tokens of the trunk's middle and last blocks."""
ROBUST_LESION = "lesion.robust"
"""The name of the robust branch's lesion feature.

The feature contains the mask's peak probability and the pooled tokens of the middle block, which
are less sensitive to domain shift.
"""
# Ridge regression penalises all columns equally, and only the peak probability identifies a scan
# without a lesion. Repeating that column increases its weight.
_PEAK_COLUMN_COUNT = 30


def add_ground_truth_masks(features: FeatureSet, dataset: Dataset) -> FeatureSet:
    """Return `features` with the masks of `dataset` resized for training the token head."""
    size = tuple(CELL_SIZE * cell_count for cell_count in features.arrays[GRIDS].shape[2:4])
    mask_paths, images = list_case_masks(dataset), dataset.image_refs

    def read_resized_mask(row: int) -> np.ndarray | float:
        if not mask_paths[row]:
            return np.nan
        mask = read_mask(mask_paths[row], images[row], dataset.mask_values)
        return resize(crop_to_content(mask, features.arrays[GRID_BOX][row]), size)

    masks = allocate_scratch_array((len(mask_paths), *size), np.dtype(np.float16))
    for row, mask in enumerate(map_in_threads(read_resized_mask, range(len(mask_paths)))):
        masks[row] = mask
    return replace(features, arrays={**features.arrays, GROUND_TRUTH_MASKS: masks})


def add_lesion_features(features: FeatureSet, states: Sequence[Params]) -> FeatureSet:
    """Return `features` with `LESION` and `ROBUST_LESION`. `states` has one token head per case."""
    grids = features.arrays[GRIDS]
    vectors = np.zeros((len(grids), grids.shape[-1]), np.float32)
    peaks = np.zeros((len(grids), _PEAK_COLUMN_COUNT), np.float32)
    for row, state in zip(features.rows, states, strict=True):
        case_grids = np.asarray(grids[row])
        probabilities = predict_mask_probabilities([state], case_grids)
        vectors[row] = _pool_tokens(case_grids, probabilities)
        peaks[row] = probabilities.max()
    robust_vectors = np.hstack([vectors[:, : vectors.shape[1] // 2], peaks])
    arrays = {**features.arrays, LESION: vectors, ROBUST_LESION: robust_vectors}
    return replace(features, arrays=arrays)


def compute_lesion_tokens(state: Params, grids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one image's tokens [rows, columns, D] and attribution weights [rows, columns].

    `grids` [2, rows, columns, D] contains the tokens of the original and the mirrored image. The
    weights approach uniformity as the peak probability falls, so a lesion-free scan has a flat
    heatmap.
    """
    tokens = (grids[0].astype(np.float32) + grids[1, :, ::-1]) / 2
    probabilities = predict_mask_probabilities([state], grids)
    weights = np.asarray(_compute_token_weights(probabilities))
    confidence = min(1, probabilities.max() / MASK_THRESHOLD) ** 2
    return tokens, confidence * weights + (1 - confidence) / weights.size


@jax.jit
def _compute_token_weights(probabilities: Array) -> Array:
    """Convert mask `probabilities` to one pooling weight per token, [rows, columns].

    The weights sum to 1, so even in a scan without a lesion the region of highest probability
    dominates the pooled vector.
    """
    rows, columns = (size // CELL_SIZE for size in probabilities.shape)
    cell_means = probabilities.reshape(rows, CELL_SIZE, columns, CELL_SIZE).mean((1, 3))
    # Squaring reduces the weight of the lesion's boundary and of uncertain regions.
    weights = (cell_means + 1e-4) ** 2
    return weights / weights.sum()


@jax.jit
def _pool_tokens(grids: Array, probabilities: Array) -> Array:
    """Return the mean token [D], weighted by the mask `probabilities`.

    `grids` [2, ..., D] contains the tokens of an image and of its horizontal flip.
    """
    weights = _compute_token_weights(probabilities)
    return jnp.tensordot(jnp.stack([weights, weights[:, ::-1]]), grids.astype(jnp.float32), 3) / 2
