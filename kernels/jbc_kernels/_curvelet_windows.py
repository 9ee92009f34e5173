"""The frequency windows and wrapping indices of the curvelet transform, cached per image shape."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jbc_kernels._arrays import check_image_shape
from jbc_kernels._spectral import Floats, compute_meyer_taper, compute_signed_frequencies

Integers = NDArray[np.int64]
MIN_IMAGE_SIZE = 33


class Wedge(NamedTuple):
    """The frequency window of one curvelet band, wrapped onto a rectangular grid.

    At each grid point, `rows` and `columns` are the signed frequencies, and `window` is the weight.
    """

    rows: Integers
    columns: Integers
    window: Floats


def count_wedges(shape: tuple[int, ...]) -> list[int]:
    """Return the number of bands at each scale, coarsest first, for images of `shape`."""
    scales = math.ceil(math.log2(min(check_image_shape(shape, MIN_IMAGE_SIZE))) - 3)
    return [1, *(16 * 2 ** (ring // 2) for ring in range(1, scales - 1)), 1]


def _compute_pseudo_angle(row_frequency: Floats, column_frequency: Floats) -> Floats:
    """Return a pseudo-angle in [0, 8], linear in the slope, for each non-zero frequency."""
    is_horizontal = np.abs(column_frequency) >= np.abs(row_frequency)
    slope = np.where(is_horizontal, row_frequency, -column_frequency) / np.where(
        is_horizontal, column_frequency, row_frequency
    )
    return slope + np.where(
        is_horizontal, np.where(column_frequency > 0, 1, 5), np.where(row_frequency > 0, 3, 7)
    )


def _wrap(rows: Integers, columns: Integers, window: Floats, radial_axis: int) -> Wedge:
    """Wrap the support of `window` onto the smallest rectangle on which no two points collide."""
    radial, tangential = (rows, columns) if radial_axis == 0 else (columns, rows)
    line = radial - radial.min()
    length = line.max() + 1
    first, last = np.full(length, tangential.max()), np.full(length, tangential.min())
    np.minimum.at(first, line, tangential)
    np.maximum.at(last, line, tangential)
    width = (last - first).max() + 1
    shape = (length, width) if radial_axis == 0 else (width, length)
    wedge = Wedge(np.zeros(shape, np.int64), np.zeros(shape, np.int64), np.zeros(shape))
    for grid, values in zip(wedge, (rows, columns, window), strict=True):
        grid[rows % shape[0], columns % shape[1]] = values
    return wedge


def _split_ring(ring: Floats, count: int) -> list[Wedge]:
    """Split the annular frequency window `ring` into `count` angular wedges.

    Return only the first half of the wedges, because each remaining wedge is the point reflection
    of a returned wedge.
    """
    height, width = ring.shape
    i, j = np.nonzero(ring)
    rows = compute_signed_frequencies(height)[i]
    columns = compute_signed_frequencies(width)[j]
    radial = ring[i, j]
    position = _compute_pseudo_angle(rows / height, columns / width) * count / 8 - 0.5
    # Each frequency contributes only to the two wedges whose centres are adjacent to it.
    lower_wedge = np.floor(position)
    wedge_indices = np.concatenate([lower_wedge, lower_wedge + 1]).astype(np.int16) % count
    weights = np.concatenate(
        [
            compute_meyer_taper(position - lower_wedge),
            compute_meyer_taper(lower_wedge + 1 - position),
        ]
    )
    rows, columns, weights = np.tile(rows, 2), np.tile(columns, 2), np.tile(radial, 2) * weights
    wedge_indices[weights == 0] = -1
    supports = (np.flatnonzero(wedge_indices == wedge) for wedge in range(count // 2))
    return [
        _wrap(rows[support], columns[support], weights[support], radial_axis=1 - 4 * wedge // count)
        for wedge, support in enumerate(supports)
    ]


@lru_cache(maxsize=8)
def build_curvelet_windows(shape: tuple[int, int]) -> tuple[list[list[Wedge]], Floats]:
    """Build the frequency windows of the curvelet transform for images of `shape`.

    Return the distinct wedges of every scale except the finest, and the finest scale's window on
    the real FFT grid.
    """
    counts = count_wedges(shape)
    rows, columns = (compute_signed_frequencies(length) for length in shape)

    def compute_low_pass(scale: int) -> Floats:
        cutoff = 2.0 ** (scale - len(counts) + 2) / 6
        return np.outer(
            *(compute_meyer_taper(np.abs(k) / len(k) / cutoff - 1) for k in (rows, columns))
        )

    inner = compute_low_pass(0)
    i, j = np.nonzero(inner)
    scales = [[_wrap(rows[i], columns[j], inner[i, j], radial_axis=0)]]
    for scale, count in enumerate(counts[1:-1], start=1):
        outer = compute_low_pass(scale)
        scales.append(_split_ring(np.sqrt(np.maximum(outer**2 - inner**2, 0)), count))
        inner = outer
    return scales, np.sqrt(1 - inner[:, : shape[1] // 2 + 1] ** 2)
