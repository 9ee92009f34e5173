"""Colour and texture descriptors of an image's two halves, used for appearance clustering."""

import math

import numpy as np
from PIL import Image

from jbc.io.images import ensure_mode

_MIN_SIZE_PX, _MAX_SIZE_PX = 64, 1024
_QUANTILES = np.array([0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])


def compute_half_descriptors(image: Image.Image) -> np.ndarray:
    """Return the descriptors [2, d] of the left and the right half of `image`.

    Each descriptor consists of colour, texture and vertical profile features.
    """
    if max(image.size) > _MAX_SIZE_PX:
        image = image.reduce(math.ceil(max(image.size) / _MAX_SIZE_PX))
    if min(image.size) < _MIN_SIZE_PX:
        image = image.resize([max(size_px, _MIN_SIZE_PX) for size_px in image.size])
    image = ensure_mode(image, "RGB")
    grey = image.convert("L")
    descriptors = [
        _measure_colour(image),
        _measure_texture(grey),
        _measure_colour_texture(image),
        np.asarray(grey.resize((2, 8), Image.Resampling.BOX)).T / 64,
    ]
    return np.hstack(descriptors, dtype=np.float32)


def _split_halves(image: Image.Image) -> np.ndarray:
    """Return the left and right halves of `image` as float32 [2, H, W / 2] or [2, H, W / 2, C]."""
    pixels, half_width = np.asarray(image), image.width // 2
    return np.stack([pixels[:, :half_width], pixels[:, -half_width:]], dtype=np.float32)


def _measure_colour(image: Image.Image) -> np.ndarray:
    """Return colour features [2, d] for the two halves of `image`.

    The features are quantiles of log intensity and hue, and hue statistics per intensity bin.
    """
    sample = _split_halves(image.resize((64, 64), Image.Resampling.NEAREST)).reshape(2, -1, 3)
    red, green, blue = np.moveaxis(np.log(sample + 8), -1, 0)
    channels = np.stack([(red + green + blue) / 3, red - green, blue - green, red - blue], 1)
    quantiles = np.sort(channels)[..., (_QUANTILES * sample.shape[1]).astype(int)]
    intensity_order = np.argsort(channels[:, :1], kind="stable")
    by_intensity = np.take_along_axis(channels[:, :3], intensity_order, -1)
    means = by_intensity.reshape(2, 24, -1).mean(-1)
    log_stds = np.log(by_intensity[:, 1:].reshape(2, 8, -1).std(-1) + 0.005)
    return np.hstack([quantiles.reshape(2, -1), means, log_stds])


def _measure_texture(grey: Image.Image) -> np.ndarray:
    """Return texture features [2, 15] for the two halves of the image `grey`.

    The features are the log mean and log RMS of the absolute gradients at five scales.
    """
    columns, level = [], grey.convert("F")
    for _ in range(5):
        halves = _split_halves(level)
        gradients = [np.diff(halves, axis=axis).reshape(2, -1) for axis in (1, 2)]
        columns += [np.abs(gradient, out=gradient).mean(1) for gradient in gradients]
        mean_square = sum(np.vecdot(values, values) / values.shape[1] for values in gradients)
        columns.append(np.sqrt(mean_square))
        level = level.reduce(2)
    return np.log(np.column_stack(columns) + 0.1)


def _measure_colour_texture(image: Image.Image) -> np.ndarray:
    """Return colour texture features [2, 6] for the two halves of `image`.

    The features are the log mean absolute vertical gradients of R − G and B − G at three scales.
    """
    columns = []
    for _ in range(3):
        image = image.reduce(2)
        red, green, blue = np.moveaxis(np.diff(_split_halves(image), axis=1), -1, 0)
        columns += [abs(channel - green).mean((1, 2)) for channel in (red, blue)]
    return np.log(np.column_stack(columns) + 0.1)
