"""Histology utilities: tile selection by nuclear density, scale estimation and stain augmentation.

Scales are in microns per pixel (mpp).
"""

import math
from typing import NamedTuple

import numpy as np
import scipy
import skimage
from PIL import Image

from jbc.imaging.blobs import detect_blobs
from jbc.imaging.nuclei import compute_haematoxylin_density
from jbc.imaging.planes import apply_separable_filter

STANDARD_MPP = 0.84
TILE_SIZE_PX = 224
TILE_STEP_PX = 56
WEIGHT_CELL_SIZE_PX = 14
"""The size, in tile pixels, of the square that one element of `Tiles.weights` covers."""
_MAX_SEGMENTED_PIXELS = 2048**2
# Standard deviations of the log stain concentrations and of the illuminant's optical density.
_STAIN_LOG_STD = 0.35
_ILLUMINANT_STD = 0.06
_SCALE_CROP_SIZE_PX = 644
_MIN_BLOB_COUNT = 20
# The median blob scale of H&E tissue in octaves, at STANDARD_MPP and at each successive halving of
# the microns per pixel. The first increments are below 1, because chromatin texture adds small
# blobs at higher resolutions.
_TYPICAL_BLOB_OCTAVES = 1.08, 1.72, 2.65, 3.6
# The fractional octaves between which an estimate moves linearly to the next power of two.
_TRANSITION_START, _TRANSITION_END = 0.5, 0.8


class Tiles(NamedTuple):
    """A selection of k tiles from one image, in descending order of nuclear density."""

    pixels: np.ndarray
    """The tiles, uint8 [k, height, width, 3]."""
    weights: np.ndarray
    """The pooling weight of each region of each tile, [k, rows, columns]."""
    boxes: np.ndarray
    """The top, left, bottom and right of each tile [k, 4], as fractions of the image size.

    A value may exceed 1.
    """


def select_nuclei_tiles(
    pixels: np.ndarray,
    zoom: float,
    size_px: int,
    coverage: float,
    max_tiles: int,
    fill_mask: np.ndarray | None = None,
) -> Tiles:
    """Select the non-overlapping tiles with the highest nuclear density.

    Args:
        pixels: The image, uint8 [H, W, 3]. It is padded by reflection if smaller than a tile.
        zoom: The magnification of the tiles relative to `pixels`.
        size_px: The height and width of a tile after magnification.
        coverage: The approximate fraction of the image that the tiles should cover.
        max_tiles: The maximum number of tiles.
        fill_mask: A mask [H, W] of inpainted pixels, which count as containing no nuclei.

    Returns:
        At least one tile. Its weights are the area fractions of nuclei.
    """
    source_size = np.array(pixels.shape[:2])
    padding = [(0, max(0, math.ceil(size_px / zoom) - length)) for length in source_size]
    pixels = np.pad(pixels, [*padding, (0, 0)], "symmetric")
    image = Image.fromarray(pixels)
    grid_step_px, window_size = WEIGHT_CELL_SIZE_PX / zoom, size_px // WEIGHT_CELL_SIZE_PX
    rows, columns = (max(window_size, int(length / grid_step_px)) for length in pixels.shape[:2])
    grid_box = (
        0,
        0,
        min(columns * grid_step_px, image.width),
        min(rows * grid_step_px, image.height),
    )
    fractions = _measure_nuclei_fractions(image, grid_box, rows, columns)
    if fill_mask is not None:
        tissue = Image.fromarray(np.pad(~fill_mask, padding, "symmetric").astype(np.float32))
        tissue_fractions = tissue.resize((columns, rows), Image.Resampling.BOX, grid_box)
        fractions = fractions * np.asarray(tissue_fractions)
        coverage *= 1 - fill_mask.mean()

    tile_count = int(np.clip(round(coverage * rows * columns / window_size**2), 1, max_tiles))
    corners = _find_densest_windows(fractions, window_size, tile_count)
    boxes = np.hstack([corners, corners + window_size]) * grid_step_px
    boxes = np.minimum(boxes, np.tile(pixels.shape[:2], 2))
    tiles = [
        image.resize((size_px, size_px), Image.Resampling.BICUBIC, (left, top, right, bottom))
        for top, left, bottom, right in boxes.tolist()
    ]
    weights = [
        fractions[top : top + window_size, left : left + window_size] for top, left in corners
    ]
    return Tiles(np.array(tiles), np.stack(weights), boxes / np.tile(source_size, 2))


def _measure_nuclei_fractions(
    image: Image.Image, box: tuple[float, float, float, float], rows: int, columns: int
) -> np.ndarray:
    """Return the area fraction of nuclei on a grid [rows, columns] over `box` of `image`."""
    resolution = min(WEIGHT_CELL_SIZE_PX, math.sqrt(_MAX_SEGMENTED_PIXELS / (rows * columns)))
    size = round(columns * resolution), round(rows * resolution)
    resized = image.resize(size, Image.Resampling.BICUBIC, box)
    mask = Image.fromarray(_threshold_nuclei(np.asarray(resized)).astype(np.float32))
    return np.asarray(mask.resize((columns, rows), Image.Resampling.BOX))


def estimate_mpp(pixels: np.ndarray, default_mpp: float = STANDARD_MPP) -> float:
    """Estimate the microns per pixel of uint8 `pixels` [H, W, 3] from the size of the nuclei.

    With too few nuclei, the result is `default_mpp`. Otherwise the result is quantised to
    `default_mpp` times a power of two, like the levels of objectives and image pyramids, because a
    continuous estimate would rescale enlarged nuclei to the size of healthy nuclei. Linear
    transitions between the levels make the model's score a continuous function of the pixels.
    Scales coarser than `STANDARD_MPP` cannot be distinguished, because nuclei are then no larger
    than noise.
    """
    octaves, strengths = detect_blobs(_compute_relative_density(_crop_densest_region(pixels)))
    if len(octaves) < _MIN_BLOB_COUNT:
        return default_mpp
    # Weighting by count would favour noise, and weighting by area would favour whole glands.
    weights = 2 ** (1.5 * octaves) * strengths**2
    median_octave = np.quantile(octaves, 0.5, weights=weights, method="inverted_cdf")
    halvings = np.interp(median_octave, _TYPICAL_BLOB_OCTAVES, range(len(_TYPICAL_BLOB_OCTAVES)))
    if halvings < _TRANSITION_START and default_mpp > STANDARD_MPP:
        return default_mpp
    octave_offset = math.log2(STANDARD_MPP / default_mpp) - halvings
    fraction, steps = math.modf(abs(octave_offset))
    steps += np.interp(fraction, (_TRANSITION_START, _TRANSITION_END), (0, 1))
    return float(default_mpp * 2 ** math.copysign(steps, octave_offset))


def augment_stain(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return uint8 `pixels` [H, W, 3] with randomly scaled HED stains and a random illuminant."""
    stain_scales = np.exp(rng.normal(0, _STAIN_LOG_STD, 3))
    mixing = (skimage.color.hed_from_rgb * stain_scales) @ skimage.color.rgb_from_hed
    density = -np.log((pixels.astype(np.float32) + 1) / 256) @ mixing.astype(np.float32)
    values = 256 * np.exp(-density - rng.normal(0, _ILLUMINANT_STD, 3)) - 1
    return np.rint(values).clip(0, 255).astype(np.uint8)


def _compute_relative_density(pixels: np.ndarray) -> np.ndarray:
    """Return the haematoxylin density, with the 99th percentile of `pixels` as the background."""
    return compute_haematoxylin_density(pixels, np.percentile(pixels[::4, ::4], 99, axis=(0, 1)))


def _threshold_nuclei(pixels: np.ndarray) -> np.ndarray:
    """Return a mask of the nuclei in `pixels` by Otsu's threshold, without any morphology."""
    density = apply_separable_filter(_compute_relative_density(pixels), np.ones(3))
    return density > skimage.filters.threshold_otsu(density[::2, ::2])


def _find_densest_windows(fractions: np.ndarray, window_size: int, max_count: int) -> np.ndarray:
    """Return the top left corners [k, 2] of up to `max_count` non-overlapping square windows.

    The windows are chosen greedily by their mean of `fractions` [rows, columns].
    """
    rows, columns = (
        slice(window_size // 2, length - (window_size - 1) // 2) for length in fractions.shape
    )
    means = scipy.ndimage.uniform_filter(fractions, window_size)[rows, columns]
    corners: list[tuple[np.intp, np.intp]] = []
    while len(corners) < max_count and means.max() > -1:
        top, left = np.unravel_index(means.argmax(), means.shape)
        overlapping_rows = slice(max(0, top - window_size + 1), top + window_size)
        overlapping_columns = slice(max(0, left - window_size + 1), left + window_size)
        means[overlapping_rows, overlapping_columns] = -1
        corners.append((top, left))
    return np.array(corners)


def _crop_densest_region(pixels: np.ndarray) -> np.ndarray:
    """Crop `pixels` to the square of `_SCALE_CROP_SIZE_PX` with the highest nuclear density."""
    step, size_px = WEIGHT_CELL_SIZE_PX, _SCALE_CROP_SIZE_PX
    mask = _threshold_nuclei(pixels[::step, ::step]).astype(np.float32)
    corner = step * _find_densest_windows(mask, min(size_px // step, *mask.shape), 1)[0]
    top, left = np.minimum(corner, np.subtract(pixels.shape[:2], size_px).clip(0))
    return pixels[top : top + size_px, left : left + size_px]
