"""Measure the non-diagnostic properties of an image, which the audit tests as confounders."""

import zlib
from typing import NamedTuple

import numpy as np
from PIL import Image

from jbc.io.frames import Provenance
from jbc.io.images.colour import compute_chroma, is_coloured, sample_pixels

_MAX_SAMPLE_SIZE_PX = 1024
# An annotation pixel is within _SATURATION_MARGIN of black or white, and differs from a neighbour
# by more than _MIN_ANNOTATION_CONTRAST. Both are in 8-bit levels.
_SATURATION_MARGIN, _MIN_ANNOTATION_CONTRAST = 32, 100
_MAX_BORDER_RANGE = 4
_JPEG_BLOCK_PX = 8


class Traits(NamedTuple):
    """The potential confounders of one image.

    Each field is a float vector of measurements, or an integer vector that contains one category
    id.
    """

    size: np.ndarray
    """The logarithms of the height, the width and the aspect ratio."""
    format: np.ndarray
    codec: np.ndarray
    compression: np.ndarray
    """Two measures of compression: log(1 + the JPEG quantisation step), and the blockiness."""
    colour: np.ndarray
    """The means and the standard deviations of red, green and blue."""
    scanner: np.ndarray
    marks: np.ndarray
    """The four border widths, four annotation densities and the colour overlay density, [9]."""


def measure_traits(image: Image.Image, provenance: Provenance) -> Traits:
    """Return the potential confounders of `image`, whose file metadata is `provenance`."""
    sample = sample_pixels(image)
    channels = sample.reshape(-1, 3).T.astype(np.float64, order="C")
    gray = np.asarray(image if image.mode == "L" else image.convert("L"))
    # Without quantisation tables, blocking artefacts may still reveal an earlier JPEG compression.
    blockiness = 0.0
    if not provenance.quantisation:
        blockiness = _measure_blockiness(gray[:_MAX_SAMPLE_SIZE_PX, :_MAX_SAMPLE_SIZE_PX])
    step = 1 + (max(gray.shape) - 1) // _MAX_SAMPLE_SIZE_PX
    gray = gray[::step, ::step]
    marks = [*_measure_borders(gray), *_measure_annotations(gray), _measure_colour_overlay(image)]
    return Traits(
        size=np.log([image.height, image.width, image.width / image.height]),
        format=_encode_category(provenance.format),
        codec=_encode_category(provenance.codec),
        compression=np.array([np.log1p(provenance.quantisation), blockiness]),
        colour=np.concatenate([channels.mean(1), channels.std(1)]),
        scanner=_encode_category(provenance.scanner),
        marks=np.array(marks),
    )


def is_histology_image(image: Image.Image) -> bool:
    """Return whether `image` is coloured and bright, as stained bright-field microscopy is.

    An ultrasound image may be tinted or have a colour Doppler box, but is dark overall.
    """
    sample = sample_pixels(image)
    red, green, blue = np.moveaxis(sample, -1, 0)
    brightness = np.maximum(np.maximum(red, green), blue)
    coloured_fraction = np.mean(is_coloured(compute_chroma(sample)))
    black_fraction = np.mean(brightness < _SATURATION_MARGIN)
    return bool(coloured_fraction > 0.25 and np.median(brightness) > 127 and black_fraction < 0.05)


def _encode_category(name: str) -> np.ndarray:
    """Return the CRC-32 of `name` as int64 [1]. The result for an empty name is 0."""
    return np.array([zlib.crc32(name.encode(errors="replace"))], np.int64)


def _measure_blockiness(gray: np.ndarray) -> float:
    """Return the relative excess of the gradient at JPEG block boundaries in `gray` [H, W].

    The result is 0 unless the excess is more than three standard errors along both axes.
    """
    if min(gray.shape) < 4 * _JPEG_BLOCK_PX:
        return 0
    excesses = []
    for lines in (gray, gray.T):
        gradients = np.abs(np.diff(lines[:: 1 + len(lines) // 128].astype(np.int16))).mean(0)
        is_boundary = np.arange(len(gradients)) % _JPEG_BLOCK_PX == _JPEG_BLOCK_PX - 1
        excess = gradients[is_boundary].mean() - gradients[~is_boundary].mean()
        is_significant = excess > 3 * gradients[~is_boundary].std() / np.sqrt(is_boundary.sum())
        excesses.append(excess / (gradients.mean() + 1e-6) if is_significant else 0)
    return float(min(excesses))


def _measure_borders(gray: np.ndarray) -> list[float]:
    """Return the relative widths of the uniform left, right, top and bottom borders of `gray`."""
    fractions = []
    for axis in (0, 1):
        is_uniform = np.ptp(gray, axis=axis) <= _MAX_BORDER_RANGE
        for from_edge in (is_uniform, is_uniform[::-1]):
            fractions.append(float(np.cumprod(from_edge).mean()))
    return fractions


def _measure_annotations(gray: np.ndarray) -> list[float]:
    """Return the log densities of saturated, high-contrast edges, as in text and calipers.

    The four values are for white edges in the margin and in the interior of `gray` [H, W], and then
    for black edges.
    """
    if min(gray.shape) < 2 * _JPEG_BLOCK_PX:
        return [0] * 4
    center = gray[1:-1, 1:-1]
    above, below, left, right = gray[:-2, 1:-1], gray[2:, 1:-1], gray[1:-1, :-2], gray[1:-1, 2:]
    min_neighbor = np.minimum(np.minimum(above, below), np.minimum(left, right))
    max_neighbor = np.maximum(np.maximum(above, below), np.maximum(left, right))
    margin_rows, margin_columns = (size // 8 for size in center.shape)
    densities = []
    for is_edge in (
        (center > 255 - _SATURATION_MARGIN) & (min_neighbor < center - _MIN_ANNOTATION_CONTRAST),
        (center < _SATURATION_MARGIN) & (max_neighbor > center + _MIN_ANNOTATION_CONTRAST),
    ):
        interior = is_edge[margin_rows:-margin_rows, margin_columns:-margin_columns]
        interior_count = np.count_nonzero(interior)
        margin_count = np.count_nonzero(is_edge) - interior_count
        for count in (margin_count, interior_count):
            densities.append(_compute_log_density(count / is_edge.size))
    return densities


def _measure_colour_overlay(image: Image.Image) -> float:
    """Return the log density of high-chroma pixels in a scan, or 0 for histology."""
    if image.mode == "L" or is_histology_image(image):
        return 0
    chroma = compute_chroma(sample_pixels(image, 512))
    return _compute_log_density(float(np.mean(chroma > 2 * _SATURATION_MARGIN)))


def _compute_log_density(pixel_fraction: float) -> float:
    """Return log(1 + the count per 100,000 pixels) for `pixel_fraction`."""
    return float(np.log1p(1e5 * pixel_fraction))
