"""Foreground segmentation for tiling: tissue in a whole-slide image, or the body in a scan."""

from typing import NamedTuple

import numpy as np
import scipy
from PIL import Image

from jbc.imaging.nuclei import compute_haematoxylin_density
from jbc.imaging.planes import remove_small_components

# These thresholds are in optical density, the negative natural logarithm of transmittance.
_MIN_STAIN_CHROMA = 0.03
_MAX_BACKGROUND_TINT = 0.025
# Glass is sampled within this many intensity levels of the brightest fraction of the pixels.
_BRIGHTEST_FRACTION = 0.02
_GLASS_LEVEL_RANGE = 8
_MIN_GLASS_LEVEL = 170
# Filter sizes in pixels of the overview.
_SMOOTHING_PX = 3
_MIN_STROKE_WIDTH_PX = 5
_STROKE_DILATION_PX = 11
_MAJORITY_FILTER_PX = 7
_AIR_LEVEL_RANGE = 8
_MIN_BODY_FRACTION = 0.05


class Foreground(NamedTuple):
    """The segmentation of an overview image, as maps [rows, columns]."""

    mask: np.ndarray
    """A boolean mask that is True on tissue, or on the body in a scan."""
    pen_mask: np.ndarray
    """A boolean mask that is True on pen marks."""
    priority: np.ndarray
    """The score that ranks tiles: haematoxylin density on a slide, or brightness in a scan."""


def find_tissue(overview: Image.Image, keep_pen: bool = False) -> Foreground:
    """Return the tissue segmentation of a slide's RGB `overview`.

    Pen marks are excluded unless `keep_pen` is true.

    Tissue is detected by chroma in optical density, since glass, dust and shadows are achromatic.
    The threshold is fixed, because pen marks or a dark tumour would raise Otsu's threshold above
    pale tissue.
    """
    pixels = np.asarray(overview)
    background = _estimate_background_colour(pixels[::4, ::4].reshape(-1, 3))
    red, green, blue = (
        _compute_smoothed_density(pixels[..., channel], background_level)
        for channel, background_level in enumerate(background.tolist())
    )
    max_density = np.maximum(np.maximum(red, green), blue)
    chroma = max_density - np.minimum(np.minimum(red, green), blue)
    is_black_ink = (max_density > 0.7) & (chroma < 0.17 * max_density)
    is_ink = (_is_coloured_ink(red, green, blue) | is_black_ink) & (not keep_pen)
    strokes = scipy.ndimage.minimum_filter(is_ink, _MIN_STROKE_WIDTH_PX)
    pen_mask = scipy.ndimage.maximum_filter(strokes, _MIN_STROKE_WIDTH_PX + _STROKE_DILATION_PX - 1)
    is_stained = (chroma > _MIN_STAIN_CHROMA) & (chroma > 0.1 * max_density)
    # A local vote removes isolated pixels and fills the gaps between cells.
    stained_fraction = scipy.ndimage.uniform_filter(
        is_stained.astype(np.float32), _MAJORITY_FILTER_PX
    )
    mask = (stained_fraction > 0.4) & ~pen_mask
    return Foreground(mask, pen_mask, compute_haematoxylin_density(pixels, background) * mask)


def _compute_smoothed_density(channel: np.ndarray, background_level: float) -> np.ndarray:
    """Return the smoothed optical density of a uint8 `channel` against `background_level`."""
    levels = np.arange(1, 257, dtype=np.float32)
    density_table = np.log((background_level + 1) / levels).clip(0)
    return scipy.ndimage.uniform_filter(density_table[channel], _SMOOTHING_PX)


def _is_coloured_ink(red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> np.ndarray:
    """Return a mask of green, blue and red ink, from the optical density of each channel.

    Haematoxylin and eosin absorb far more green than red or blue, and DAB absorbs more red than
    red ink does.
    """
    is_green = (red - green > 0.1) & (blue > 0.75 * green)
    is_blue = red - green > 0.3
    is_light_red = (green > 0.35) & (blue > 0.93 * green) & (red < 0.3 * green)
    is_medium_red = (green > 0.5) & (blue > 0.85 * green) & (red < 0.15 * green)
    is_dark_red = (green > 1.5) & (blue > 0.7 * green) & (red < 0.15 * green)
    return is_green | is_blue | is_light_red | is_medium_red | is_dark_red


def find_body(overview: Image.Image) -> Foreground:
    """Return the body segmentation of a scan's `overview`, without air, markers or film edge."""
    grey = np.asarray(overview.convert("L"), np.float32)
    grey = scipy.ndimage.uniform_filter(grey, _SMOOTHING_PX)
    air_level = np.quantile(grey[::4, ::4], 0.01)
    is_bright = grey > min(air_level + _AIR_LEVEL_RANGE, 8 * _AIR_LEVEL_RANGE)
    window_px = 1 + max(grey.shape) // 25
    bright_fraction = scipy.ndimage.uniform_filter(
        is_bright.astype(np.float32), window_px, mode="constant"
    )
    candidates = bright_fraction > 0.4
    mask = remove_small_components(candidates, _MIN_BODY_FRACTION * candidates.sum())
    if mask.mean() < _MIN_BODY_FRACTION:
        # The image contains no air, so the threshold has selected only its brightest structures.
        mask[:] = True
    return Foreground(mask, np.zeros_like(mask), grey * mask)


def _estimate_background_colour(colours: np.ndarray) -> np.ndarray:
    """Estimate the RGB colour of bare glass from the pixel `colours` [n, 3].

    The result is white if no glass is visible. Pure white pixels are ignored, because scanners set
    unscanned regions to white.
    """
    scanned = colours[colours.min(1) < 254]
    white = np.full(3, 255.0)
    if not len(scanned):
        return white
    brightness = scanned.mean(1)
    # The brightest pixels alone would be the coloured JPEG ringing at the tissue's edge.
    is_glass = brightness >= np.quantile(brightness, 1 - _BRIGHTEST_FRACTION) - _GLASS_LEVEL_RANGE
    background = np.median(scanned[is_glass], axis=0)
    red, green, blue = background
    is_pink = np.log((min(red, blue) + 1) / (green + 1)) > _MAX_BACKGROUND_TINT
    # If the glass is pure white, the brightest remaining colour may be that of pale tissue.
    has_pure_white = len(scanned) < 0.99 * len(colours)
    if background.min() < _MIN_GLASS_LEVEL or (is_pink and has_pure_white):
        return white
    return background
