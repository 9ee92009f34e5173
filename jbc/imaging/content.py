"""Extraction of an image's content: the image without borders, flat fills and scale bars."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from jbc.imaging.borders import MIN_CONTENT_SIZE_PX, Box, find_content_box, trim_blended_lines
from jbc.imaging.fills import find_fills
from jbc.imaging.inpainting import inpaint_by_reflection
from jbc.imaging.planes import resize

_SAMPLES_PER_SIDE = 64
# Thresholds for detecting stained tissue, in 8-bit levels. Stained tissue is translucent, so it has
# few dark pixels and many colored ones.
_MAX_DARK_LEVEL, _MIN_STAINED_LEVEL, _MAX_GRAY_CHROMA = 48, 112, 6
_MAX_DIM_FRACTION, _MIN_COLORED_FRACTION = 0.1, 0.25
# Coarse maps are upsampled, because a border may be narrower than one of their elements.
_MAP_UPSAMPLING = 4


class Content(NamedTuple):
    """An image without borders and fills, and the image's position in the source image."""

    image: Image.Image
    """The source image, cropped to `box` and inpainted. An unchanged image is not copied."""
    box: Box
    """The bounds of the content in the source image."""
    source_size: tuple[int, int]
    """The width and height of the source image."""
    fill_mask: np.ndarray | None = None
    """A mask [height, width] of the inpainted pixels of `image`, or None if there are none."""

    @property
    def relative_box(self) -> np.ndarray:
        """The top, left, bottom and right of `box`, as fractions of the source image's size."""
        left, top, right, bottom = self.box
        return np.array([top, left, bottom, right]) / np.tile(self.source_size[::-1], 2)


def extract_content(image: Image.Image, remove_borders: bool = True) -> Content:
    """Return the `Content` of a grayscale or RGB `image`.

    Borders are cropped and fills are inpainted only if `remove_borders` is true.
    """
    if not remove_borders or min(image.size) < MIN_CONTENT_SIZE_PX:
        return Content(image, (0, 0, *image.size), image.size)
    pixels = np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    left, top, right, bottom = box = find_content_box(pixels)
    is_stained = _is_stained(pixels[top:bottom, left:right])
    if is_stained:
        left, top, right, bottom = box = trim_blended_lines(pixels, box)
    pixels = pixels[top:bottom, left:right]
    fill_mask = find_fills(pixels, is_stained)
    rows, columns = (np.flatnonzero(~fill_mask.all(axis)) for axis in (1, 0))
    if not fill_mask.any() or min(len(rows), len(columns)) < MIN_CONTENT_SIZE_PX:
        is_uncropped = box == (0, 0, *image.size)
        return Content(image if is_uncropped else image.crop(box), box, image.size)
    first_row, last_row, first_column, last_column = map(int, (*rows[[0, -1]], *columns[[0, -1]]))
    window = np.s_[first_row : last_row + 1, first_column : last_column + 1]
    box = left + first_column, top + first_row, left + last_column + 1, top + last_row + 1
    inpainted = Image.fromarray(inpaint_by_reflection(pixels[window], fill_mask[window]))
    return Content(inpainted.convert(image.mode), box, image.size, fill_mask[window])


def erase_fills(image: Image.Image) -> tuple[Image.Image, Box]:
    """Return the uncropped `image` with fills inpainted, and the box that excludes the borders."""
    content = extract_content(image)
    if content.fill_mask is not None:
        image = image.copy()
        image.paste(content.image, content.box)
    return image, content.box


def segment_content(
    segment: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray, remove_borders: bool
) -> np.ndarray:
    """Apply `segment` to the content of uint8 `pixels` [H, W, 3], and return a mask [H, W].

    With `remove_borders`, the mask is False on borders and fills.
    """
    content = extract_content(Image.fromarray(pixels), remove_borders)
    mask = np.zeros(pixels.shape[:2], bool)
    inner = crop_to_content(mask, content.relative_box)
    inner[:] = segment(np.asarray(content.image))
    if content.fill_mask is not None:
        inner[content.fill_mask] = False
    return mask


def crop_to_content(values: np.ndarray, relative_box: np.ndarray) -> np.ndarray:
    """Crop `values` [rows, columns], a map of the source image, to the content's `relative_box`."""
    top, left, bottom, right = np.rint(relative_box * np.tile(values.shape, 2)).astype(int)
    return values[top:bottom, left:right]


def pad_to_source(values: np.ndarray, relative_box: np.ndarray) -> np.ndarray:
    """Zero-pad `values` [rows, columns], a map of `relative_box`, to cover the source image."""
    extent = relative_box[2:] - relative_box[:2]
    if np.all(extent == 1):
        return values
    padded = np.zeros(np.rint(_MAP_UPSAMPLING * np.array(values.shape) / extent).astype(int))
    inner = crop_to_content(padded, relative_box)
    inner[:] = resize(values, inner.shape)
    return padded


def _is_stained(pixels: np.ndarray) -> bool:
    """Return whether `pixels` [H, W, 3] are an image of stained tissue, ignoring black fills."""
    row_step, column_step = (1 + size // _SAMPLES_PER_SIDE for size in pixels.shape[:2])
    samples = pixels[::row_step, ::column_step].reshape(-1, 3)
    samples = samples[samples.max(1) > _MAX_DARK_LEVEL]
    if not len(samples):
        return False
    # H&E absorbs green most. A tinted scan is blue or sepia, with green between red and blue.
    red, green, blue = samples.T.astype(np.int16)
    if np.median(np.minimum(red, blue) - green) > _MAX_GRAY_CHROMA:
        return True
    is_bright = np.quantile(samples.max(1), _MAX_DIM_FRACTION) > _MIN_STAINED_LEVEL
    is_colored = np.mean(np.ptp(samples, axis=1) > _MAX_GRAY_CHROMA) > _MIN_COLORED_FRACTION
    return bool(is_bright and is_colored)
