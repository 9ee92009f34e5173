"""Select and read the tiles of a whole-slide image or another large image."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jbc.config.tiles import MAX_TILES, TileOptions
from jbc.imaging.content import erase_fills
from jbc.imaging.foreground import Foreground, find_body, find_tissue
from jbc.imaging.tissue import estimate_mpp
from jbc.io.images import ImageRef
from jbc.io.lesions import get_frame
from jbc.io.slides import DamagedRegionError, FlatImage, Pyramid
from jbc.io.slides.pyramid import Overview
from jbc.io.tiling import (
    crop_to_tissue,
    get_declared_scale,
    get_overview,
    open_pyramid,
    require_resolution,
)

# The minimum foreground fraction of a tile, by `tiles.kind`. It is lower for scans, because a
# lesion can lie at the skin line or the image's edge.
_MIN_FOREGROUND_FRACTION = {"tissue": 0.25, "scan": 0.1}
_MAX_PEN_FRACTION = 0.02


class Tiling(NamedTuple):
    """An open image and its selected tiles."""

    pyramid: Pyramid
    overview: Overview
    foreground: Foreground
    boxes: np.ndarray
    """Each tile's left, top, right and bottom in level-0 pixels, [n, 4], by descending priority."""
    candidate_count: int
    """The number of tiles with enough foreground, before the limit `tiles.most` is applied."""
    mpp: float
    """The image's native microns per pixel, or 0 for a scan."""
    estimated: bool
    """Whether `mpp` was estimated from the nuclei."""

    def compute_richness(self, boxes: np.ndarray) -> np.ndarray:
        """Return the mean of `foreground.priority` in each of `boxes`, a subset of `self.boxes`."""
        lefts, columns = np.unique(boxes[:, 0] - self.pyramid.bounds[0], return_inverse=True)
        tops, rows = np.unique(boxes[:, 1] - self.pyramid.bounds[1], return_inverse=True)
        span_px = boxes[0, 2] - boxes[0, 0]
        means = _average_tiles(self.foreground.priority, lefts, tops, span_px, self.pyramid.size)
        return means[rows, columns]

    def read(self, box: Sequence[float], size_px: int) -> np.ndarray | None:
        """Return the region `box` as uint8 [size_px, size_px, 3], or None if decoding fails."""
        left, top = box[:2]
        right, bottom = np.minimum(box[2:], self.pyramid.bounds[2:]).tolist()
        visible_fractions = (right - left) / (box[2] - left), (bottom - top) / (box[3] - top)
        width, height = (max(1, round(size_px * fraction)) for fraction in visible_fractions)
        try:
            image = self.pyramid.read_region_with_fallback(
                (left, top, right, bottom), (width, height)
            )
        except DamagedRegionError:
            return None
        # An image smaller than a tile is padded by reflection, which preserves its texture.
        padding = [(0, size_px - height), (0, size_px - width), (0, 0)]
        return np.pad(np.asarray(image), padding, "symmetric")


@dataclass(frozen=True)
class Tiler:
    """Selects the tiles of a regular grid that contain enough foreground."""

    options: TileOptions
    """The resolved `[tiles]` table."""
    default_mpp: float = 0
    """The microns per pixel of images that declare no scale, or 0 to estimate the scale."""
    robust_mpp: float = 0
    """The microns per pixel that each tile declares to the encoders.

    It equals `robust.mpp`, so that the robust encoder does not resample the tiles.
    """
    remove_borders: bool = False
    """Whether only an image's content is tiled. This does not apply to whole-slide images."""

    @contextmanager
    def open(self, image: ImageRef) -> Iterator[Tiling]:
        """Open `image`, detect its foreground on an overview, and yield the selected tiles."""
        options = self.options
        with open_pyramid(image) as pyramid:
            if self.remove_borders and isinstance(pyramid, FlatImage):
                pyramid.image, pyramid.bounds = erase_fills(pyramid.image)
            if options.kind == "tissue":
                mpp, is_estimated = self._resolve_mpp(image, pyramid)
                overview = get_overview(image, pyramid)
                foreground = find_tissue(overview.image, options.keep_pen)
                if not isinstance(pyramid, FlatImage):
                    # This raises an error if the slide has no usable tissue.
                    crop_to_tissue(pyramid, overview, foreground.mask)
                exact_span_px = options.side * options.mpp / mpp
            else:
                mpp, is_estimated = 0, False
                overview = get_overview(image, pyramid)
                foreground = find_body(overview.image)
                exact_span_px = options.side * max(pyramid.size) / options.long_side
            span_px = max(1, round(exact_span_px))
            corners = rank_tile_corners(
                foreground, pyramid.size, span_px, _MIN_FOREGROUND_FRACTION[options.kind]
            )
            max_tiles = MAX_TILES if options.most == "all" else options.most
            boxes = np.hstack([corners, corners + span_px])[:max_tiles]
            boxes = boxes + np.tile(pyramid.bounds[:2], 2)
            yield Tiling(pyramid, overview, foreground, boxes, len(corners), mpp, is_estimated)

    def _resolve_mpp(self, image: ImageRef, pyramid: Pyramid) -> tuple[float, bool]:
        """Return the native microns per pixel of `image`, and whether that value is estimated."""
        manifest_mpp, declared_scale = get_frame(image).mpp, get_declared_scale(pyramid)
        if not isinstance(pyramid, FlatImage):
            mpp = declared_scale.resolve_mpp(manifest_mpp, self.default_mpp)
            require_resolution(mpp, self.options.mpp, declared_scale.min_downsample)
            return mpp, False
        known_mpp = manifest_mpp or declared_scale.mpp or self.default_mpp
        if known_mpp:
            return known_mpp, False
        return estimate_mpp(np.asarray(pyramid.image.crop(pyramid.bounds).convert("RGB"))), True


def rank_tile_corners(
    foreground: Foreground, size: tuple[int, int], span_px: int, min_foreground_fraction: float
) -> np.ndarray:
    """Return the left and top [n, 2] of the grid tiles with enough foreground, by priority.

    The grid covers an image of `size` (width, height) with squares of `span_px`. If no tile
    reaches `min_foreground_fraction`, the one with the most foreground is returned. A tile that
    extends beyond the image is scored on its overlap, and is then shifted inside the image.
    """
    width, height = size
    grid_lefts, grid_tops = np.arange(0, width, span_px), np.arange(0, height, span_px)
    lefts = grid_lefts.clip(max=max(width - span_px, 0))
    tops = grid_tops.clip(max=max(height - span_px, 0))

    average = partial(_average_tiles, span_px=span_px, size=size)
    foreground_fractions = average(foreground.mask, grid_lefts, grid_tops)
    priorities = average(foreground.priority, grid_lefts, grid_tops)
    pen_fractions = average(foreground.pen_mask, lefts, tops)
    candidates = np.flatnonzero(
        (foreground_fractions >= min_foreground_fraction) & (pen_fractions <= _MAX_PEN_FRACTION)
    )
    if len(candidates):
        ranked = candidates[np.argsort(-priorities.flat[candidates], kind="stable")]
    else:
        ranked = np.array([foreground_fractions.argmax()])
    rows, columns = np.divmod(ranked, len(lefts))
    return np.column_stack([lefts[columns], tops[rows]])


def _average_tiles(
    values: np.ndarray, lefts: np.ndarray, tops: np.ndarray, span_px: int, size: tuple[int, int]
) -> np.ndarray:
    """Return the mean of the overview map `values` in each tile, [len(tops), len(lefts)]."""
    width, height = size
    vertical = _build_averaging_matrix(tops, span_px, height, values.shape[0])
    horizontal = _build_averaging_matrix(lefts, span_px, width, values.shape[1])
    return vertical @ values.astype(np.float32) @ horizontal.T


def _build_averaging_matrix(
    starts: np.ndarray, span_px: int, length_px: int, cell_count: int
) -> sparse.csr_array:
    """Return the matrix [tiles, cell_count] that averages overview pixels into tiles on one axis.

    Each entry is the fraction of a tile's `span_px` that overlaps one overview pixel.
    """
    edges = np.linspace(0, length_px, cell_count + 1, dtype=np.float32)
    ends = np.minimum(edges[1:], (starts + span_px)[:, None])
    overlaps = (ends - np.maximum(edges[:-1], starts[:, None])).clip(0)
    return sparse.csr_array(overlaps / span_px, dtype=np.float32)
