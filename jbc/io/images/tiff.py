"""Decode TIFF files, in which a page may be an image, a channel, a thumbnail or a slide label."""

import math
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags

from jbc.io.frames import (
    MAX_FRAMES,
    Provenance,
    Raster,
    UnreadableImageError,
    apply_exif_orientation,
    get_file_version,
    require_within_limits,
)
from jbc.io.integrity.tiff import require_intact_page
from jbc.io.slides.scenes import open_tiff

# The values of the PhotometricInterpretation tag.
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_CHANNEL_COUNTS = {_WHITE_IS_ZERO: 1, _BLACK_IS_ZERO: 1, _RGB: 3}
_ASSOCIATED_IMAGE_NAMES = {"label", "macro", "overview", "thumbnail", "label image", "macro image"}


class _MultiPageImage(NamedTuple):
    """One image that is stored on several pages, with the shape and axes of the stacked pages."""

    page_indices: list[int]
    shape: tuple[int, ...]
    axes: str


_PageLayout = dict[int, _MultiPageImage | None]
"""A mapping from a TIFF page index to the multi-page image that starts at that page.

The value is None if no image starts at the page. A page that is absent from the mapping is a
single-page image.
"""


def list_image_pages(stream: BinaryIO) -> list[int]:
    """Return the 1-based number of the first page of each full-resolution image in `stream`."""
    tiff = open_tiff(stream)
    pages: list[Any] = list(islice(tiff.pages, MAX_FRAMES + 1))
    width, height = max(((page.imagewidth, page.imagelength) for page in pages), key=np.prod)
    require_within_limits(width, height, len(pages))
    stream.seek(tiff.pages.next_page_offset or 0)
    if any(stream.read(tiff.tiff.offsetsize)):
        raise UnreadableImageError(
            f"the TIFF file is truncated after page {len(pages)}", code="corrupt_image"
        )
    layout = _read_cached_layout(stream)
    page_numbers = []
    for index, page in enumerate(pages):
        starts_image = index not in layout or layout[index] is not None
        # Some writers do not flag thumbnails and pyramid levels as reduced images.
        is_full_size = 2 * page.imagewidth > width + 1 or 2 * page.imagelength > height + 1
        if starts_image and is_full_size and not (page.is_reduced or page.is_mask):
            page_numbers.append(index + 1)
    return page_numbers or [1]


def read_raster(stream: BinaryIO, number: int) -> Raster | None:
    """Return the raster of the image that starts at the 1-based page `number` of `stream`.

    The result is None for palette, CMYK, YCbCr and sub-8-bit pages, which Pillow should decode.
    """
    multi_page_image = _read_cached_layout(stream).get(number - 1)
    pages = open_tiff(stream).pages
    page: Any = pages[number - 1]
    _validate_page(page)
    channel_count = _CHANNEL_COUNTS.get(page.photometric)
    if multi_page_image:  # Any palette is ignored, since ImageJ uses one only to tint a channel.
        values = _read_multi_page_image(pages, multi_page_image)
    elif not channel_count or page.bitspersample < 8:
        return None
    else:
        values = page.asarray(maxworkers=1)
        if page.axes.startswith("S"):
            values = np.moveaxis(values, 0, -1)
        if page.samplesperpixel == channel_count + 1 and not any(page.extrasamples):
            values = values[..., :channel_count]  # The extra sample is padding, and not alpha.
    white_level = 2**page.bitspersample - 1 if page.bitspersample % 8 else None
    values = apply_exif_orientation(values, page.tags.valueof(ExifTags.Base.Orientation, 1))
    return Raster(values, white_level, is_inverted=page.photometric == _WHITE_IS_ZERO)


def read_provenance(stream: BinaryIO) -> Provenance:
    """Read the sample format and any lossy codec from the first page of `stream`."""
    page: Any = open_tiff(stream).pages.first
    codec = getattr(page.compression, "name", "")
    is_lossy = "JPEG" in codec or "WEBP" in codec
    sample_format = f"TIFF {page.samplesperpixel} {page.bitspersample}"
    return Provenance(sample_format, codec if is_lossy else "")


def read_first_page(stream: BinaryIO) -> Any:
    """Return the first tifffile page of `stream`, or None if the stream is not a TIFF file."""
    stream.seek(0)
    return open_tiff(stream).pages.first if stream.read(2) in (b"II", b"MM") else None


def _validate_page(page: Any) -> None:
    """Raise `UnreadableImageError` if `page` is too large, truncated, corrupt or unsupported."""
    require_within_limits(page.imagewidth, page.imagelength)
    require_within_limits(page.tilewidth, page.tilelength)
    data_end = max(np.add(page.dataoffsets, page.databytecounts))
    if data_end > page.parent.filehandle.size:
        raise UnreadableImageError(
            f"the TIFF pixel data is truncated: expected at least {data_end:,} bytes, but the "
            f"file has {page.parent.filehandle.size:,}",
            code="corrupt_image",
        )
    if page.samplesperpixel > 4 or page.imagedepth > 1:
        raise UnreadableImageError(
            f"a TIFF page has {page.samplesperpixel} channels and a depth of {page.imagedepth}, "
            "but the limits are 4 and 1; export the image as grayscale or RGB",
            code="too_many_channels",
        )
    require_intact_page(page)


def _read_multi_page_image(pages: Any, image: _MultiPageImage) -> np.ndarray:
    """Return the pixels [H, W] or [H, W, 3] of `image`, decoded from `pages`.

    The stored channels are mapped, in order, to red, green and blue.
    """
    planes = []
    for index in image.page_indices:
        page = pages[index]
        _validate_page(page)
        planes.append(page.asarray(maxworkers=1))
    axis_order = [image.axes.index(axis) for axis in "YXC" if axis in image.axes]
    values = np.reshape(planes, image.shape).transpose(axis_order)
    if values.shape[2:] == (2,):
        return np.dstack([values, np.zeros_like(values[..., 0])])
    return values


def _read_cached_layout(stream: BinaryIO) -> _PageLayout:
    """Return the page layout of `stream`. The layout of a file on disk is cached.

    The metadata of a stack grows with the page count, so parsing the metadata again for each page
    would take quadratic time.
    """
    version = get_file_version(stream)
    if version is None:
        return _parse_layout(open_tiff(stream))
    return _read_file_layout(version[0], version)


@lru_cache(maxsize=16)
def _read_file_layout(path: Path, version: object) -> _PageLayout:
    """Return the page layout of the file at `path`. `version` is used only as a cache key."""
    with path.open("rb") as stream:
        return _parse_layout(open_tiff(stream))


def _parse_layout(tiff: Any) -> _PageLayout:
    """Return the page layout from the series metadata of `tiff`, or {} if there is no metadata."""
    has_series_metadata = tiff.is_ome or tiff.is_imagej or tiff.is_svs or tiff.is_qpi
    if not (has_series_metadata or '"axes"' in tiff.pages.first.description):
        return {}
    require_within_limits(1, 1, len(tiff.pages))
    layout: _PageLayout = {}
    for series in tiff.series:
        if series.is_truncated:
            raise UnreadableImageError(
                f"the TIFF stack of shape {series.shape} does not have one page for each image; "
                "export the stack as OME-TIFF",
                code="unsupported_tiff_stack",
            )
        if len(tiff.series) > 1 and series.name.casefold() in _ASSOCIATED_IMAGE_NAMES:
            layout |= {page.index: None for page in series.pages if page}
        else:
            layout |= _parse_series_layout(series)
    return layout


def _parse_series_layout(series: Any) -> _PageLayout:
    """Return the page layout of a tifffile `series`, or {} if every page is a separate image."""
    sizes = dict(zip(series.axes, series.shape, strict=True))
    if not {"Y", "X"} <= set(sizes) or len(sizes) < len(series.axes) or "S" in sizes:
        return {}
    if sizes.get("C", 1) > 3:
        raise UnreadableImageError(
            f"the file has {sizes['C']} channels, but the limit is 3; export the required channels "
            "as grayscale or RGB",
            code="too_many_channels",
        )
    # The leading axes index the pages, and the trailing axes index the pixels within a page.
    page_axes = series.axes[: series.ndim - series.keyframe.ndim]
    image_axis_indices = [index for index, axis in enumerate(page_axes) if axis in "YXC"]
    pages_per_image = math.prod(series.shape[index] for index in image_axis_indices)
    if pages_per_image == 1:
        return {}
    require_within_limits(sizes["X"], sizes["Y"])
    require_within_limits(1, 1, len(series.pages))
    if not all(series.pages):
        raise UnreadableImageError(
            f"the TIFF metadata lists {len(series.pages)} pages, but the file lacks "
            f"{sum(not page for page in series.pages)} of the listed pages",
            code="corrupt_image",
        )
    page_grid = np.reshape([page.index for page in series.pages], series.shape[: len(page_axes)])
    layout: _PageLayout = dict.fromkeys(page_grid.ravel().tolist())
    axes = "".join(axis for axis in series.axes if axis in "YXC")
    shape = tuple(sizes[axis] for axis in axes)
    page_grid = np.moveaxis(page_grid, image_axis_indices, range(-len(image_axis_indices), 0))
    for page_indices in page_grid.reshape(-1, pages_per_image).tolist():
        layout[page_indices[0]] = _MultiPageImage(page_indices, shape, axes)
    return layout
