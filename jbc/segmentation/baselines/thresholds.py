"""Segment a tumour as the brightest of three Otsu classes, with thresholds found by HKH-ABO."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import ndimage

from jbc import swarm
from jbc.imaging.planes import apply_binary_opening, label_components

_GRAY_LEVEL_COUNT = 256
_OPENING_RADIUS_PX = 2
# Thresholding also partitions pure noise, so the foreground's mean must differ from the
# background's by at least this many gray levels.
_MIN_CONTRAST = 10


def compute_between_class_variance(thresholds: Array, histogram: Array) -> Array:
    """Return Otsu's between-class variance for a normalised gray-level `histogram`.

    Each of `thresholds` is the highest gray level of one class.
    """
    levels = jnp.arange(len(histogram))
    classes = (levels[:, None] > thresholds).sum(1)
    class_histograms = (classes == jnp.arange(len(thresholds) + 1)[:, None]) * histogram
    weights = class_histograms.sum(1)
    moments = class_histograms @ (levels - histogram @ levels)
    return jnp.sum(moments**2 / jnp.where(weights > 0, weights, 1))


def find_thresholds(gray: np.ndarray) -> np.ndarray:
    """Return the two Otsu thresholds of uint8 `gray` [H, W], in ascending order.

    The thresholds are the highest gray levels of the dark class and the middle class.
    """
    histogram = np.bincount(gray.ravel(), minlength=_GRAY_LEVEL_COUNT) / gray.size
    result = swarm.maximize(
        compute_between_class_variance,
        np.zeros(2),
        np.full(2, _GRAY_LEVEL_COUNT - 1.0),
        key=jax.random.key(0),
        optimizer="hkh-abo",
        population=30,
        steps=60,
        args=(histogram.astype(np.float32),),
    )
    return np.sort(np.asarray(result.position)).astype(int)


def segment_by_thresholds(gray: np.ndarray) -> np.ndarray:
    """Return a mask of the largest connected component of the brightest Otsu class.

    `gray` is uint8 [H, W]. Holes in the mask are filled.
    """
    # An image of two gray levels has an empty class. Clipping keeps its maximum in the foreground.
    _, upper_threshold = find_thresholds(gray).clip(int(gray.min()), int(gray.max()) - 1).tolist()
    foreground = gray > upper_threshold
    labels, areas = label_components(apply_binary_opening(foreground, _OPENING_RADIUS_PX))
    if not len(areas) or foreground.all():
        return np.zeros_like(foreground)
    if abs(gray[foreground].mean() - gray[~foreground].mean()) < _MIN_CONTRAST:
        return np.zeros_like(foreground)
    return ndimage.binary_fill_holes(labels == areas.argmax() + 1)
