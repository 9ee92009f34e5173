"""The interface of a multi-resolution image, from which any region can be read at any size."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple, Self

from PIL import Image

from jbc.io.frames import Provenance, UnreadableImageError
from jbc.runtime.threads import raise_if_cancelled

MAX_SLIDE_SIZE_PX, MAX_SLIDE_PIXELS = 500_000, 50_000_000_000
DAMAGED_SLIDE_REASON = (
    "the slide has too many damaged tiles; copy the file again, or rescan the slide"
)
MAX_DAMAGED_FRACTION = 0.5
"""The maximum fraction of a usable slide's area that may fail to decode."""
LEVEL_TOLERANCE = 1.12
"""The maximum ratio of a selected level's downsample factor to the requested factor.

For example, a level at 4 × 0.2527 microns per pixel serves a request for 1 micron per pixel,
because the next finer level has 16 times as many pixels.
"""
Box = tuple[float, float, float, float]
"""The left, top, right and bottom of a region, in pixels of the finest level."""
_OVERVIEW_PIXELS = 1536**2
_OVERVIEW_BLOCK_PX = 1024
_MAX_FALLBACK_WIDTH_PX = 4096


class DamagedRegionError(Exception):
    """A region of a slide cannot be decoded. Other regions may still be readable."""


class Overview(NamedTuple):
    """A low-resolution image of the scanned area `box` of a slide."""

    image: Image.Image
    box: Box
    is_damaged: bool = False
    """Whether any region could not be decoded. Such regions are white."""

    @property
    def downsample(self) -> float:
        """The number of finest-level pixels per overview pixel, along one axis."""
        return (self.box[2] - self.box[0]) / self.image.width


class Pyramid(ABC):
    """A thread-safe, multi-resolution image, which excludes a slide's label and macro image."""

    downsamples: Sequence[float] = (1.0,)
    """The downsample factor of each level, in ascending order."""
    bounds: tuple[int, int, int, int]
    """The left, top, right and bottom of the scanned area, in pixels of the finest level."""
    mpp: float | None = None
    """The declared microns per pixel, 0 if unknown, or None to use the generic resolution tags."""
    magnification: float = 0
    """The objective magnification, or 0 if the vendor's resolution depends on other optics."""
    min_downsample: float = 1
    """The downsample factor of the finest level that can be decoded."""
    provenance = Provenance()

    @abstractmethod
    def read(self, level: int, left: int, top: int, width: int, height: int) -> Image.Image:
        """Read a rectangle in the pixel coordinates of `level`. Unscanned areas are white.

        Raises:
            DamagedRegionError: The rectangle cannot be decoded.
        """

    def is_damaged_at(self, left: int, top: int) -> bool:
        """Return whether the pixel at (`left`, `top`) of the finest level cannot be decoded."""
        try:
            self.read(0, left, top, 1, 1)
        except DamagedRegionError:
            return True
        return False

    def close(self) -> None:  # noqa: B027
        """Release any file handles and cached pixels."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def size(self) -> tuple[int, int]:
        """The width and height of the scanned area, in pixels of the finest level."""
        left, top, right, bottom = self.bounds
        return right - left, bottom - top

    def select_level(self, downsample: float) -> int:
        """Return the coarsest level whose factor is at most `downsample`, within the tolerance."""
        level_count = sum(factor <= downsample * LEVEL_TOLERANCE for factor in self.downsamples)
        return max(level_count - 1, 0)

    def read_region(self, box: Box, size: tuple[int, int], level: int | None = None) -> Image.Image:
        """Read `box` as an RGB image of `size` (width, height).

        `level` defaults to the coarsest level with sufficient resolution.
        """
        if level is None:
            level = self.select_level((box[2] - box[0]) / size[0])
        left, top, right, bottom = (coordinate / self.downsamples[level] for coordinate in box)
        x, y = math.floor(left), math.floor(top)
        image = self.read(level, x, y, math.ceil(right) - x, math.ceil(bottom) - y)
        subpixel_box = left - x, top - y, right - x, bottom - y
        image = image.resize(size, Image.Resampling.BICUBIC, subpixel_box, reducing_gap=2)
        return image.convert("RGB")

    def read_region_with_fallback(self, box: Box, size: tuple[int, int]) -> Image.Image:
        """Return `box` as an RGB image of `size`, retrying at finer levels if it is damaged."""
        box_width = box[2] - box[0]
        level = self.select_level(box_width / size[0])
        while level and box_width / self.downsamples[level - 1] <= _MAX_FALLBACK_WIDTH_PX:
            with suppress(DamagedRegionError):
                return self.read_region(box, size, level)
            level -= 1
        return self.read_region(box, size, level)

    def read_overview(self) -> Overview:
        """Return the scanned area, downsampled to at most about `_OVERVIEW_PIXELS` pixels.

        The area is read in blocks to bound the memory, since a file may have only the finest level.

        Raises:
            UnreadableImageError: More than `MAX_DAMAGED_FRACTION` of the area cannot be decoded.
        """
        (width, height), (left, top) = self.size, self.bounds[:2]
        downsample = max(1, math.sqrt(width * height / _OVERVIEW_PIXELS))
        image = Image.new("RGB", [max(1, round(size / downsample)) for size in self.size], "white")
        x_scale, y_scale = width / image.width, height / image.height
        overview_level = self.select_level(downsample)
        step = max(8, int(_OVERVIEW_BLOCK_PX * self.downsamples[overview_level] / downsample))
        corners = product(range(0, image.width, step), range(0, image.height, step))
        pending_blocks = [(x, y, step, overview_level) for x, y in corners]
        damaged_pixel_count = 0
        while pending_blocks:
            raise_if_cancelled()
            x, y, size_px, level = pending_blocks.pop()
            right, bottom = min(x + size_px, image.width), min(y + size_px, image.height)
            if right <= x or bottom <= y:
                continue
            box = (
                left + x * x_scale,
                top + y * y_scale,
                left + right * x_scale,
                top + bottom * y_scale,
            )
            try:
                image.paste(self.read_region(box, (right - x, bottom - y), level), (x, y))
            except DamagedRegionError:
                # Subdivide the block to isolate the damaged tile, and then try one finer level.
                if size_px > step / 6:
                    half = math.ceil(size_px / 2)
                    for corner in product((x, x + half), (y, y + half)):
                        pending_blocks.append((*corner, half, level))
                elif level == overview_level > 0:
                    pending_blocks.append((x, y, size_px, level - 1))
                else:
                    damaged_pixel_count += (right - x) * (bottom - y)
            damaged_fraction = damaged_pixel_count / (image.width * image.height)
            if damaged_fraction > MAX_DAMAGED_FRACTION:
                raise UnreadableImageError(
                    f"at least {damaged_fraction:.1%} of the scanned area cannot be decoded, which "
                    f"exceeds the limit of {MAX_DAMAGED_FRACTION:.0%}: {DAMAGED_SLIDE_REASON}",
                    code="damaged_slide",
                )
        return Overview(image, self.bounds, damaged_pixel_count > 0)


class FlatImage(Pyramid):
    """A single-level pyramid for an image that is already in memory."""

    def __init__(self, image: Image.Image) -> None:
        self.image, self.bounds = image, (0, 0, *image.size)

    def read(self, level: int, left: int, top: int, width: int, height: int) -> Image.Image:
        return self.image.crop((left, top, left + width, top + height))


def require_slide_within_limits(width: int, height: int) -> None:
    """Raise `UnreadableImageError` if a slide of `width` × `height` pixels exceeds the limits."""
    if max(width, height) > MAX_SLIDE_SIZE_PX or width * height > MAX_SLIDE_PIXELS:
        raise UnreadableImageError(
            f"the slide has {width}×{height} pixels, but the limits are {MAX_SLIDE_SIZE_PX:,} per "
            f"side and {MAX_SLIDE_PIXELS:,} in total; export the slide at a lower resolution",
            code="slide_too_large",
        )


def composite_over_white(image: Image.Image) -> Image.Image:
    """Convert an RGBA `image` to RGB on white. Dropping alpha would make unscanned areas black."""
    background = Image.new("RGB", image.size, "white")
    background.paste(image, mask=image)
    return background
