"""Nuclear morphology features: size, shape and mean intensity.

The measurements match `skimage.measure.regionprops`, but are vectorised over the nuclei, because
the per-region loop of `regionprops` is slower than all other features of an image together.
"""

from typing import NamedTuple

import numpy as np
import scipy

from jbc.imaging.planes import label_components

MEASURES = (
    "area",
    "perimeter",
    "circularity",
    "eccentricity",
    "major_axis",
    "minor_axis",
    "solidity",
    "extent",
    "grey",
)
NUCLEAR_FEATURE_NAMES = (
    *(f"{measure}_{statistic}" for measure in MEASURES for statistic in ("mean", "std")),
    "count",
    "area_fraction",
)
# A border pixel's contribution to the perimeter, indexed by its numbers of orthogonal (row) and
# diagonal (column) neighbours on the border (Benkrid et al. 2000).
_STEP_LENGTHS = np.zeros((5, 5))
_STEP_LENGTHS[2:4, :3] = 1
_STEP_LENGTHS[0, 2] = _STEP_LENGTHS[1, 3] = np.sqrt(2)
_STEP_LENGTHS[1, 1:3] = (1 + np.sqrt(2)) / 2
_ORTHOGONAL_OFFSETS = (0, 1), (1, 0), (0, -1), (-1, 0)
_DIAGONAL_OFFSETS = (1, 1), (1, -1), (-1, 1), (-1, -1)


class Nuclei(NamedTuple):
    """The measurements of the n nuclei in one image."""

    measures: np.ndarray
    """The values of `MEASURES` for each nucleus, [n, 9]."""
    centroids: np.ndarray
    """The row and column of each centroid, [n, 2]."""
    size: tuple[int, ...]
    """The image's height and width in pixels."""


def measure_nuclei(mask: np.ndarray, grey: np.ndarray) -> Nuclei:
    """Return the measurements of each 8-connected component of `mask` [H, W].

    `grey` [H, W] supplies the intensities.
    """
    if not mask.any():
        return Nuclei(np.empty((0, len(MEASURES))), np.empty((0, 2)), mask.shape)
    labels, area = label_components(mask)
    rows, columns = np.nonzero(mask)
    nucleus_indices = labels[mask] - 1

    def average_by_nucleus(pixel_values: np.ndarray) -> np.ndarray:
        return np.bincount(nucleus_indices, pixel_values) / area

    centroids = np.stack([average_by_nucleus(rows), average_by_nucleus(columns)], axis=1)
    dy, dx = rows - centroids[nucleus_indices, 0], columns - centroids[nucleus_indices, 1]
    # The eigenvalues of each covariance matrix are half_trace ± half_gap.
    half_trace = average_by_nucleus(dy**2 + dx**2) / 2
    half_gap = np.hypot(average_by_nucleus(dy**2 - dx**2) / 2, average_by_nucleus(dy * dx))
    major_axis = 4 * np.sqrt(half_trace + half_gap)
    minor_axis = 4 * np.sqrt(np.maximum(half_trace - half_gap, 0))
    perimeter = _compute_perimeters(labels, len(area))
    box_areas = [labels[box].size for box in scipy.ndimage.find_objects(labels)]
    measures = [
        area,
        perimeter,
        _divide_or_zero(4 * np.pi * area, perimeter**2),
        np.sqrt(_divide_or_zero(major_axis**2 - minor_axis**2, major_axis**2)),
        major_axis,
        minor_axis,
        area / _compute_convex_areas(nucleus_indices, rows, columns),
        area / box_areas,
        average_by_nucleus(grey[mask]),
    ]
    return Nuclei(np.stack(measures, axis=1), centroids, mask.shape)


def compute_nuclear_features(nuclei: Nuclei) -> np.ndarray:
    """Return the features `NUCLEAR_FEATURE_NAMES` of `nuclei`, or zeros if there are no nuclei."""
    measures = nuclei.measures
    if not len(measures):
        return np.zeros(len(NUCLEAR_FEATURE_NAMES))
    moments = np.stack([measures.mean(0), measures.std(0)], axis=1)
    area_fraction = measures[:, 0].sum() / np.prod(nuclei.size)
    return np.append(moments, [len(measures), area_fraction])


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return `numerator / denominator` elementwise, with 0 where `denominator` is 0."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


def _compute_perimeters(labels: np.ndarray, nucleus_count: int) -> np.ndarray:
    """Return the perimeter in pixels of each nucleus in the label map `labels` [H, W]."""
    mask = np.pad(labels > 0, 2)
    is_interior = mask[:-2, 1:-1] & mask[2:, 1:-1] & mask[1:-1, :-2] & mask[1:-1, 2:]
    is_border = mask[1:-1, 1:-1] & ~is_interior
    rows, columns = np.nonzero(is_border)

    def count_border_neighbours(offsets: tuple[tuple[int, int], ...]) -> np.ndarray:
        return np.sum([is_border[rows + dy, columns + dx] for dy, dx in offsets], axis=0)

    step_lengths = _STEP_LENGTHS[
        count_border_neighbours(_ORTHOGONAL_OFFSETS), count_border_neighbours(_DIAGONAL_OFFSETS)
    ]
    return np.bincount(labels[rows - 1, columns - 1] - 1, step_lengths, nucleus_count)


def _compute_convex_areas(
    nucleus_indices: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> np.ndarray:
    """Return the number of pixel centres inside each nucleus's convex hull.

    Each argument has one element for each foreground pixel.
    """
    # Offset each nucleus by `row_stride` rows, so that one sorted array holds all the scanlines.
    row_stride = rows.max() + 3
    scanlines = nucleus_indices.astype(np.int64) * row_stride + rows + 1
    order = np.argsort(scanlines, kind="stable")
    scanlines, starts = np.unique(scanlines[order], return_index=True)
    right = _find_hull_boundary(scanlines, np.maximum.reduceat(columns[order], starts), row_stride)
    negated_left = _find_hull_boundary(
        scanlines, np.maximum.reduceat(-columns[order], starts), row_stride
    )
    return np.bincount(scanlines // row_stride, right + negated_left + 1)


def _find_hull_boundary(
    scanlines: np.ndarray, last_columns: np.ndarray, row_stride: int
) -> np.ndarray:
    """Return the column of the convex hull's right boundary on each of `scanlines`.

    `last_columns` contains the column of the nucleus's last pixel on each scanline.
    """
    # The hull passes through the midpoints of the pixels' edges.
    y, vertex_indices = np.unique(
        np.concatenate([scanlines - 0.5, scanlines, scanlines + 0.5]), return_inverse=True
    )
    x = np.full(len(y), -np.inf)
    np.maximum.at(
        x, vertex_indices, np.concatenate([last_columns, last_columns + 0.5, last_columns])
    )
    while True:
        dy, dx, nucleus_indices = np.diff(y), np.diff(x), y // row_stride
        is_same_nucleus = nucleus_indices[:-2] == nucleus_indices[2:]
        is_concave = is_same_nucleus & (dx[:-1] * dy[1:] <= dx[1:] * dy[:-1])
        if not is_concave.any():
            return np.floor(np.interp(scanlines, y, x) + 1e-9)
        is_retained = np.concatenate([[True], ~is_concave, [True]])
        y, x = y[is_retained], x[is_retained]
