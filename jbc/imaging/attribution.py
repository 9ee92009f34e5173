"""Spatial attribution of a pooled feature vector's contribution to a logit."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy

from jbc.imaging.planes import resize

FULL_IMAGE_BOX = np.array([0.0, 0.0, 1.0, 1.0])
# Within this many positions of a feature map's edge, zero padding dominates the activations.
_EDGE_WIDTH = 2
_CANVAS_SIZE_PX = 64
_BLUR_SIGMA_PX = 1.4


class AttributionLayer(NamedTuple):
    """An attribution map and the corresponding rectangle of the image."""

    attribution: np.ndarray
    """The attribution values, [rows, columns]."""
    box: np.ndarray
    """The top, left, bottom and right of the covered rectangle, as fractions of the image size.

    The values may lie outside [0, 1].
    """


def distribute_logit(
    total: float, logits: np.ndarray, weights: np.ndarray | float = 1.0
) -> np.ndarray:
    """Return an attribution map [rows, columns] that distributes `total` over a feature map.

    `total` is the pooled logit, and is the mean of the result. The deviations from the mean follow
    the per-position `logits` [rows, columns], and are tapered to 0 at the edges. `weights` are the
    pooling weights of the positions.
    """
    weights = np.broadcast_to(weights, logits.shape)
    row_count, column_count = logits.shape
    taper = np.outer(_build_edge_taper(row_count), _build_edge_taper(column_count))
    mean_logit = np.average(logits, weights=weights * taper) if taper.any() else 0
    return weights / weights.mean() * (total + taper * (logits - mean_logit))


def combine_attribution_layers(
    layers: Iterable[AttributionLayer], size: tuple[int, int]
) -> np.ndarray:
    """Return the blurred sum of `layers`, on a coarse grid with the aspect ratio of `size`.

    `size` is the image's (height, width).
    """
    shape = np.rint(_CANVAS_SIZE_PX * np.array(size) / np.sqrt(np.prod(size))).astype(int).clip(1)
    canvas = np.zeros(shape, np.float32)
    for attribution, box in layers:
        top, left, bottom, right = np.rint(box * np.tile(shape, 2)).astype(int)
        patch = resize(attribution, (max(1, bottom - top), max(1, right - left)))
        overlap = canvas[max(top, 0) : top + len(patch), max(left, 0) : left + patch.shape[1]]
        overlap += patch[max(-top, 0) :, max(-left, 0) :][: len(overlap), : overlap.shape[1]]
    return scipy.ndimage.gaussian_filter(canvas, _BLUR_SIGMA_PX)


def _build_edge_taper(length: int) -> np.ndarray:
    """Return `length` weights that rise linearly from 0 at either end to 1 in the interior."""
    indices = np.arange(length)
    edge_distances = np.minimum(indices, indices[::-1])
    return (edge_distances / np.clip(length // 4, 1, _EDGE_WIDTH)).clip(max=1)
