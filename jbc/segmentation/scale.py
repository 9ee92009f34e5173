"""Resample images to the scale at which a pixel network was trained.

The network's receptive field is fixed in pixels, so the network fails on objects whose size differs
from the training size.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image
from scipy import ndimage

from jbc.errors import InputError
from jbc.imaging.planes import resize
from jbc.io.frames import MAX_PIXELS

TrainingScale = dict[str, np.ndarray]
"""The scale of a fold's training images. `mpp` is the median declared microns per pixel, or 0.
`polarity` is 1 if objects are brighter than the background, and otherwise -1. `octaves` contains
the minimum, median and maximum of the log2 blob sizes.
"""

_CROP_SIZE_PX, _MIN_LEVEL_SIZE_PX = 512, 8
_PYRAMID_OCTAVES, _BLUR_STD = np.arange(0, 4.5, 0.5), 1.2
# Below this Hessian determinant (in squared gray levels) a blob is noise.
_MIN_BLOB_RESPONSE = 4.0
# Blob sizes that differ by fewer octaves are biological variation, and cause no resampling.
_BLOB_TOLERANCE_OCTAVES = 0.75
# A resolution within this many octaves of the training resolution causes no resampling. This is
# approximately the range of the scale augmentation in training.
_MPP_TOLERANCE_OCTAVES = 0.25
_ZOOM_FACTORS = 2, 4, 8


def measure_training_scale(
    samples: Iterable[tuple[np.ndarray, np.ndarray]], mpps: Sequence[float]
) -> TrainingScale:
    """Return the resolution, polarity and blob sizes of the training `samples`.

    Each sample is an image (uint8 [H, W, 3]) and a mask (bool [H, W]). `mpps` are the images'
    microns per pixel, with 0 for an unknown value.
    """
    contrast = 0.0
    candidates: dict[int, list[float]] = {1: [], -1: []}
    for pixels, mask in samples:
        if mask.any() and not mask.all():
            contrast += pixels[mask].mean() - pixels[~mask].mean()
        for polarity, blob_octaves in candidates.items():
            blob_octaves.append(measure_blob_octave(pixels, polarity))
    polarity = 1 if contrast > 0 else -1
    octaves = np.array(candidates[polarity])
    octaves = octaves[np.isfinite(octaves)]
    return {
        "mpp": np.array(np.median(mpps) if all(mpps) else 0.0),
        "polarity": np.array(polarity),
        "octaves": np.quantile(octaves, (0, 0.5, 1)) if len(octaves) else np.full(3, np.nan),
    }


def choose_zoom(pixels: np.ndarray, mpp: float, scale: TrainingScale) -> float:
    """Return the zoom factor that resamples `pixels` [H, W, 3] to the training `scale`.

    `mpp` is the image's microns per pixel, or 0 if unknown.
    """
    if mpp and scale["mpp"]:
        zoom = mpp / float(scale["mpp"])
        return zoom if abs(math.log2(zoom)) > _MPP_TOLERANCE_OCTAVES else 1
    polarity, (low, median, high) = int(scale["polarity"]), scale["octaves"]
    octave = measure_blob_octave(pixels, polarity)
    if math.isnan(octave + median):  # The image or the training set has no blobs.
        return 1
    if low <= octave <= high or abs(octave - median) < _BLOB_TOLERANCE_OCTAVES:
        return 1
    best_zoom, best_error = 1.0, abs(octave - median)
    for factor in _ZOOM_FACTORS:
        zoom = factor if octave < median else 1 / factor
        error = abs(measure_blob_octave(pixels, polarity, zoom) - median)
        if error < best_error:
            best_zoom, best_error = zoom, error
    return best_zoom


def resample_image(pixels: np.ndarray, zoom: float) -> np.ndarray:
    """Return uint8 `pixels` [H, W, 3] resized by the factor `zoom`.

    Raise `InputError` if the result would exceed `MAX_PIXELS`.
    """
    if zoom == 1:
        return pixels
    height, width = (max(1, round(size * zoom)) for size in pixels.shape[:2])
    if height * width > MAX_PIXELS:
        raise InputError(
            f"An image of {pixels.shape[1]}×{pixels.shape[0]} must be enlarged {zoom:.3g} times to "
            f"the mask network's training scale, but the result ({width}×{height}) exceeds the "
            f"limit of {MAX_PIXELS:,} pixels. Crop the image.",
            code="resampled_image_too_large",
        )
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BICUBIC))


def measure_blob_octave(pixels: np.ndarray, polarity: int, zoom: float = 1) -> float:
    """Return log2 of the typical blob size in a crop resized by `zoom`; NaN without blobs.

    The size is the mean pyramid level, weighted by the squared Hessian determinant of each level.
    """
    crop = resample_image(_select_crop(pixels, round(_CROP_SIZE_PX / zoom)), zoom)
    gray = polarity * crop.mean(-1, dtype=np.float32)
    weights = np.zeros(len(_PYRAMID_OCTAVES))
    for index, octave in enumerate(_PYRAMID_OCTAVES):
        shape = tuple(round(size / 2**octave) for size in gray.shape)
        if min(shape) >= _MIN_LEVEL_SIZE_PX:
            # Dividing by the level's size keeps glands and clusters from outweighing nuclei.
            weights[index] = np.mean(_compute_blob_response(resize(gray, shape)) ** 2) / 2**octave
    return float(np.average(_PYRAMID_OCTAVES, weights=weights)) if weights.any() else math.nan


def _select_crop(pixels: np.ndarray, size_px: int) -> np.ndarray:
    """Return the most textured of nine evenly spaced crops of `pixels`, each of side `size_px`.

    Selecting by texture avoids crops that contain only the slide's background.
    """
    tops, lefts = (
        np.unique(np.linspace(0, max(0, size - size_px), 3).astype(int))
        for size in pixels.shape[:2]
    )
    crops = [pixels[top : top + size_px, left : left + size_px] for top in tops for left in lefts]
    step = 1 + size_px // 128
    return max(crops, key=lambda crop: np.abs(np.diff(crop[::step, ::step, 1].astype(int))).sum())


def _compute_blob_response(gray: np.ndarray) -> np.ndarray:
    """Return the Hessian determinant where `gray` [H, W] has a round peak, and 0 elsewhere."""
    yy, xx, xy = (
        ndimage.gaussian_filter(gray, _BLUR_STD, order) for order in ((2, 0), (0, 2), (1, 1))
    )
    determinant = yy * xx - xy**2
    return np.where((yy < 0) & (determinant > _MIN_BLOB_RESPONSE), determinant, 0)
