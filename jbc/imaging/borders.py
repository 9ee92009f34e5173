"""Border detection: uniform bands along an image's sides that end in a straight edge."""

from itertools import product
from typing import NamedTuple

import numpy as np

Box = tuple[int, int, int, int]
"""The left, top, right and bottom of a rectangle in pixels, in `PIL.Image.crop` order."""

MIN_CONTENT_SIZE_PX = 24
# Tolerances on a band's color, in 8-bit levels: for rounding, then mild to strong JPEG ringing.
_TOLERANCES = 1, 4, 12, 32
# A line inside a band may contain a caption, so this fraction of it may exceed the tolerance.
_MAX_OUTLIER_FRACTION = 0.2
# The minimum increase in the fraction of outlier pixels at a band's inner edge. The threshold is
# lower for a frame, which has a band on all four sides.
_MIN_EDGE_FRACTION = 0.6
_MIN_FRAME_EDGE_FRACTION = 0.25
# Many scanners produce one or two uniform lines at the image's edge, which are not a border.
_MIN_BORDER_PX = 3
_MAX_SAMPLES_PER_LINE = 128
_MAX_NESTED_BORDERS = 4
_FADE_LINES, _MAX_FADE_START = 8, 8
_MAX_BLENDED_LINES, _MAX_LINE_COLOR_STEP = 3, 16
_MAX_BACKGROUND_LEVEL, _BACKGROUND_STRIP_PX = 16, 8
_JPEG_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


class _Band(NamedTuple):
    """A run of `width` lines of one `color` at one side of an image."""

    color: np.ndarray
    width: int
    edge_fraction: float
    """The fraction of the band's length along which its inner edge is an abrupt color change."""
    adjoins_black: bool = False
    """Whether the lines after the band are mostly black."""


def find_content_box(pixels: np.ndarray) -> Box:
    """Return the box of uint8 `pixels` [H, W, 3] that excludes all borders."""
    left, top, right, bottom = 0, 0, pixels.shape[1], pixels.shape[0]
    for _ in range(_MAX_NESTED_BORDERS):
        widths = _find_border_widths(pixels[top:bottom, left:right])
        inner = left + widths[0], top + widths[1], right - widths[2], bottom - widths[3]
        inner_size = min(inner[2] - inner[0], inner[3] - inner[1])
        if max(widths) < _MIN_BORDER_PX or inner_size < MIN_CONTENT_SIZE_PX:
            break
        left, top, right, bottom = inner
    return left, top, right, bottom


def trim_blended_lines(pixels: np.ndarray, box: Box) -> Box:
    """Return `box` without the lines that resampling or JPEG blended with the adjacent border.

    The method assumes a uniform texture, so is unsuitable for ultrasound, which has horizontal
    tissue layers.
    """
    left, top, right, bottom = box
    rows, columns = pixels[:, left:right], pixels[top:bottom].swapaxes(0, 1)
    return (
        left + _count_blended_lines(columns, left),
        top + _count_blended_lines(rows, top),
        right - _count_blended_lines(columns[::-1], len(columns) - right),
        bottom - _count_blended_lines(rows[::-1], len(rows) - bottom),
    )


def _count_blended_lines(lines: np.ndarray, border_width: int) -> int:
    """Return the number of blended lines that follow the first `border_width` of `lines`.

    A line is blended if the mean colors of that line and the next line differ.
    """
    if not border_width:
        return 0
    colors = lines[border_width : border_width + _MAX_BLENDED_LINES + 1].mean(1)
    return int(np.argmax(np.abs(np.diff(colors, axis=0)).max(1) <= _MAX_LINE_COLOR_STEP))


def _find_border_widths(pixels: np.ndarray) -> list[int]:
    """Return the widths of the outermost border on the left, top, right and bottom."""
    columns = pixels.swapaxes(0, 1)
    bands = [_measure_band(lines) for lines in (columns, pixels, columns[::-1], pixels[::-1])]
    # Black padding is indistinguishable from the air in a mammogram or an MR slice. The bottom band
    # is excluded, because ultrasound attenuates to black there.
    has_black_background = any(band.adjoins_black for band in bands[:3])
    widths = []
    for band in bands:
        is_background = has_black_background and band.color.max() <= _MAX_BACKGROUND_LEVEL
        is_border = band.edge_fraction >= _MIN_EDGE_FRACTION and not is_background
        widths.append(band.width if is_border else 0)
    if all(widths):
        return widths
    # A frame merges with a background of the same color, so its narrowest side gives its width.
    narrowest = min(bands, key=lambda band: (band.width, -band.edge_fraction))
    color_range = np.ptp([band.color for band in bands], axis=0).max()
    if narrowest.edge_fraction >= _MIN_FRAME_EDGE_FRACTION and color_range <= _TOLERANCES[-1]:
        return [narrowest.width] * 4
    return widths


def _measure_band(lines: np.ndarray) -> _Band:
    """Return the color, width and edge fraction of the uniform border that starts at `lines[0]`.

    `lines` has the shape [line_count, length, 3]. The most plausible inner edge over all color
    tolerances determines the width.
    """
    samples = lines[:, :: 1 + lines.shape[1] // _MAX_SAMPLES_PER_LINE]
    band = _Band(np.median(samples[0], axis=0).round().astype(np.float32), 0, 0.0)
    if np.median(np.abs((samples[0] - band.color) @ _JPEG_LUMA_WEIGHTS)) <= _TOLERANCES[-1] / 4:
        differences = samples - band.color
        # JPEG blurs chroma across an edge, but luma alone misses a band as bright as the tissue.
        measures = np.abs(differences) @ _JPEG_LUMA_WEIGHTS, differences @ _JPEG_LUMA_WEIGHTS
        for tolerance, deviations in product(_TOLERANCES, np.abs(measures)):
            candidate = _Band(band.color, *_find_edge(deviations, tolerance))
            if _is_better_edge(candidate, band):
                band = candidate
    start = band.width if band.edge_fraction >= _MIN_FRAME_EDGE_FRACTION else 0
    strip = samples[start : start + _BACKGROUND_STRIP_PX]
    return band._replace(adjoins_black=bool(np.median(strip.max(-1)) <= _MAX_BACKGROUND_LEVEL))


def _is_better_edge(candidate: _Band, current: _Band) -> bool:
    """Return whether the band `candidate` has a more plausible inner edge than the band `current`.

    `current` was measured at a lower color tolerance than `candidate`.
    """
    if current.edge_fraction >= _MIN_EDGE_FRACTION:
        # The start of JPEG ringing is a straight edge too, a few lines before the true one.
        return candidate.edge_fraction >= _MIN_EDGE_FRACTION and candidate.width > current.width + 1
    return candidate.edge_fraction > current.edge_fraction or not current.width


def _find_edge(deviations: np.ndarray, tolerance: int) -> tuple[int, float]:
    """Return the `width` and `edge_fraction` of a `_Band`, or zeros if there is no band.

    `deviations` [lines, samples] contains each pixel's distance from the band's color. The band
    consists of the leading lines whose deviations are mostly within `tolerance`.
    """
    outlier_fractions = np.mean(deviations > tolerance, axis=1)
    width = int(np.argmax(outlier_fractions > _MAX_OUTLIER_FRACTION))
    if not width or np.median(deviations[:width]) > tolerance / 4:
        return 0, 0.0
    # A fade to black crosses a low tolerance along a straight line too, but then keeps rising.
    near, far = np.median(deviations.take([width + 1, width + _FADE_LINES], 0, mode="clip"), axis=1)
    if near <= _MAX_FADE_START and far > 2 * near + tolerance:
        return 0, 0.0
    # Resampling may spread the edge over two lines.
    edge_fractions = np.mean(deviations[width : width + 2] > 2 * tolerance, axis=1)
    if edge_fractions[0] < edge_fractions[-1] / 2:
        width += 1
    return width, float(edge_fractions.max() - outlier_fractions[max(width - 2, 0)])
