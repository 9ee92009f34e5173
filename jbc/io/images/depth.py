"""Scale pixel values of any bit depth to uint8.

A 16-bit file often contains 8, 10 or 12 significant bits, but does not declare the bit count. In a
single image, a low bit depth is indistinguishable from a dark exposure, so the depth is inferred
from the training set and stored in the model.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jbc.io.frames import Raster, UnreadableImageError, map_to_uint8

# Without a known depth, the white level is a piecewise-linear function of the peak intensity. It is
# constant over the top three quarters of the 12-bit and 16-bit ranges, and it is continuous, so
# that similar images are scaled similarly.
_PEAK_KNOTS = (2**8 - 1, 2**10, 2**12 - 1, 2**14)
_WHITE_LEVEL_KNOTS = (2**8 - 1, 2**12 - 1, 2**12 - 1, 2**16 - 1)
# Interpolation can overshoot the range [0, 1] of a floating-point image by this much.
_MAX_OVERSHOOT = 0.25
_SAMPLE_SIZE_PX = 512
# The strength of the contrast stretch decreases linearly to 0 at this multiple of
# `Raster.stretch_fraction`, so that output brightness is a continuous function of the input.
_STRETCH_CUTOFF_FACTOR = 1.5


class ScaledPixels(NamedTuple):
    """The uint8 pixels of a raster, and the parameters of the scaling."""

    pixels: np.ndarray
    white_level: float
    used_bits: int
    """The number of bits that the peak intensity needs, rounded up to an even number.

    The value is 0 if the white level is known.
    """
    is_stretched: bool


def scale_to_uint8(raster: Raster, bits: int) -> ScaledPixels:
    """Return `raster` scaled to uint8, with contrast stretch, inversion and padding applied.

    `bits` is the bit depth to assume if the raster has no white level. If `bits` is 0, the white
    level is estimated from the pixel values.
    """
    values = raster.values
    if values.ndim == 3 and values.shape[-1] in (2, 4):
        alpha_raster = Raster(values[..., -1], float(values[..., -1].max()) or 1)
        alpha = scale_to_uint8(alpha_raster, 0).pixels
        scaled = scale_to_uint8(raster._replace(values=values[..., :-1]), bits)
        return scaled._replace(pixels=np.dstack([scaled.pixels, alpha]))
    if values.ndim == 3 and values.shape[-1] == 1:
        values = values[..., 0]

    black_level, used_bits = 0.0, 0
    white_level = raster.white_level or _get_implied_white_level(values)
    if not white_level:
        black_level = min(0.0, float(values.min()))
        white_level, used_bits = _estimate_white_level(values, black_level, bits)
    stretch = _compute_stretch(
        values, black_level, black_level + white_level, raster.stretch_fraction
    )
    offset, span = stretch or (black_level, white_level)

    pixels = values
    if values.dtype != np.uint8 or (offset, span) != (0, 255):
        pixels = map_to_uint8(values, lambda chunk: (chunk - offset) / span)
    if raster.is_inverted:
        pixels = 255 - pixels
    if raster.padding is not None:
        pixels = pixels * ~raster.padding
    return ScaledPixels(pixels, white_level, used_bits, stretch is not None)


def infer_bit_depth(used_bits: Sequence[int] | Sequence[np.ndarray]) -> int:
    """Return a dataset's bit depth: the 90th percentile of `used_bits`, which ignores outliers."""
    return int(np.quantile(used_bits, 0.9, method="higher"))


def _get_implied_white_level(values: np.ndarray) -> float:
    """Return the white level implied by the dtype and range of `values`, or 0 if undetermined.

    The result is 255 for uint8, 1 for booleans and floats in [0, 1], and 0 for other integer
    values.

    Raises:
        UnreadableImageError: `values` are floats that are neither in [0, 1] nor integers.
    """
    if values.dtype == np.uint8:
        return 255
    if values.dtype.kind != "f":
        return 1 if values.dtype.kind == "b" else 0
    low, high = values.min(), values.max()
    if low >= -_MAX_OVERSHOOT and high <= 1 + _MAX_OVERSHOOT:
        return 1
    if np.isfinite([low, high]).all() and not (_sample_intensities(values) % 1).any():
        return 0
    raise UnreadableImageError(
        f"the pixel values range from {low:g} to {high:g}, but floating-point values must lie in "
        "[0, 1] or be integers; rescale the image",
        code="float_pixels_out_of_range",
    )


def _estimate_white_level(values: np.ndarray, black_level: float, bits: int) -> tuple[float, int]:
    """Return the white level above `black_level`, and the significant bit count of `values`."""
    sample = _sample_intensities(values) - black_level
    intensities = sample[sample > 0]
    if not sample.any():
        intensities = np.array([float(values.max()) - black_level])
    # A quantile, unlike the maximum, is insensitive to hot pixels and burnt-in text.
    peak = float(np.quantile(intensities, 0.999, method="lower"))
    for multiplier in (257, 256):  # The two conventions for converting 8 bits to 16.
        if 0 < peak <= 255 * multiplier and np.mean(intensities % multiplier == 0) > 0.99:
            return 255 * multiplier, 16
    white_level = 2**bits - 1 if bits else float(np.interp(peak, _PEAK_KNOTS, _WHITE_LEVEL_KNOTS))
    peak_bits = int(peak).bit_length()
    return max(white_level, peak), int(np.clip(peak_bits + peak_bits % 2, 8, 16))


def _compute_stretch(
    values: np.ndarray, black_level: float, white_level: float, stretch_fraction: float
) -> tuple[float, float] | None:
    """Return the offset and span of a contrast stretch, or None if no stretch is needed.

    The stretch is complete if `values` span at most `stretch_fraction` of the range from
    `black_level` to `white_level`.
    """
    if not stretch_fraction:
        return None
    low, sample = float(values.min()), _sample_intensities(values)
    if not (sample > low).any():
        return None
    high = float(np.quantile(sample[sample > low], 0.999, method="higher"))
    used_fraction = (high - low) / (white_level - black_level)
    knots = stretch_fraction, _STRETCH_CUTOFF_FACTOR * stretch_fraction
    strength = float(np.interp(used_fraction, knots, (1, 0)))
    if not strength:
        return None
    black_level += strength * (low - black_level)
    white_level += strength * (high - white_level)
    return black_level, white_level - black_level


def _sample_intensities(values: np.ndarray) -> np.ndarray:
    """Return the maximum over the channels of `values`, as float64 on a strided grid."""
    row_step, column_step = (1 + size // _SAMPLE_SIZE_PX for size in values.shape[:2])
    return np.atleast_3d(values[::row_step, ::column_step]).max(-1).astype(np.float64)
