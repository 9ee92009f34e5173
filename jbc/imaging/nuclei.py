"""Threshold-based nuclei segmentation, in NumPy so that a new image size needs no compilation."""

import numpy as np
import scipy
import skimage
from numpy.typing import ArrayLike

from jbc.imaging.planes import apply_binary_opening, label_components, remove_small_components
from jbc.imaging.saliency import SaliencyMethod, compute_saliency_map

_LEVELS = np.arange(1, 257, dtype=np.float32)
_BLUR_SIGMA_PX = 2.0
# Otsu's method always finds a threshold, even in the noise of bare glass. A mask is discarded if
# the means of its foreground and background differ by less than this.
_MIN_CONTRAST = 0.04
_MAX_OPENING_RADIUS_PX = 8


def compute_haematoxylin_density(
    pixels: np.ndarray, background: ArrayLike = (255, 255, 255)
) -> np.ndarray:
    """Return the haematoxylin optical density [H, W] of uint8 `pixels` [H, W, 3].

    This is the colour deconvolution of Ruifrok and Johnston (2001). `background` is the RGB colour
    of bare glass, whose density is 0.
    """
    density = np.zeros(pixels.shape[:2], np.float32)
    transmittance = np.minimum(_LEVELS / (np.asarray(background, np.float32)[:, None] + 1), 1)
    density_tables = -np.log(transmittance)
    for channel, weight in enumerate(skimage.color.hed_from_rgb[:, 0].tolist()):
        # The indices are always in range; mode="wrap" only skips the bounds check.
        density += (weight * density_tables[channel]).take(pixels[..., channel], mode="wrap")
    return np.maximum(density, 0, out=density)


def segment_nuclei_by_stain(pixels: np.ndarray) -> np.ndarray:
    """Return a nuclei mask of uint8 H&E `pixels` [H, W, 3], by Otsu's method on haematoxylin."""
    density = scipy.ndimage.gaussian_filter(compute_haematoxylin_density(pixels), _BLUR_SIGMA_PX)
    return _clean_mask(density > skimage.filters.threshold_otsu(density), density)


def segment_nuclei_by_saliency(
    grey: np.ndarray, method: SaliencyMethod = "frequency_tuned"
) -> np.ndarray:
    """Return a mask of the dark salient objects in `grey` [H, W], by Otsu's method on saliency."""
    # A white lumen is salient too, so pixels brighter than the mean are excluded.
    saliency = compute_saliency_map(grey, method) * (grey < grey.mean())
    return _clean_mask(saliency > skimage.filters.threshold_otsu(saliency), grey)


def _clean_mask(mask: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return `mask` after hole filling, morphological opening and removal of small objects.

    Each operation is scaled to the median object area. Holes larger than the median object may be
    gland lumens, and are not filled. The result is empty if `values` [H, W] have too little
    contrast between foreground and background.
    """
    is_uniform = mask.all() or not mask.any()
    if is_uniform or abs(values[mask].mean() - values[~mask].mean()) < _MIN_CONTRAST:
        return np.zeros_like(mask)
    _, areas = label_components(mask)
    median_area = float(np.median(areas))
    radius = int(np.clip(round(np.sqrt(median_area / np.pi) / 4), 1, _MAX_OPENING_RADIUS_PX))
    filled = ~remove_small_components(~mask, median_area, connectivity=1)
    return remove_small_components(apply_binary_opening(filled, radius), median_area / 4)
