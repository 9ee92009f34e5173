"""Find the scenes (separately scanned regions) of a TIFF slide, and each scene's level pages."""

import re
from itertools import islice
from typing import Any, BinaryIO, NamedTuple
from xml.etree import ElementTree

import numpy as np

from jbc.io.frames import LARGE_IMAGE_PIXELS, MICRONS_PER_UNIT

_RGB, _YCBCR, _JPEG, _INTERLEAVED = 2, 6, 7, 1
_MAX_PAGES = 64
_PHOTOGRAPH_DESCRIPTION = re.compile(r"\b(label|macro|overview)\b", re.IGNORECASE)
_PHOTOGRAPH_NAME = re.compile(
    r"(label|macro|overview|preview|thumbnail)[ _]?(image)?[ _#\d]*$", re.IGNORECASE
)
# Matches the number that Bio-Formats appends to an image's name when it writes each pyramid level
# as a separate image.
_NUMBERED_NAME = re.compile(r"#\d+$")
# Scenes may be scanned at 10× and 40×. Anything coarser is an overview of the whole slide.
_MAX_MPP_RATIO = 4.5

Level = list[Any]
"""The tifffile pages of one resolution: one RGB page, or a page each for red, green and blue."""


class Scene(NamedTuple):
    """One image of a TIFF file, with the pages of its pyramid levels."""

    levels: list[Level]
    """The pyramid levels, from finest to coarsest."""
    mpp: float = 0
    """The microns per pixel from the OME metadata, or 0 if unknown."""
    name: str = ""
    is_stack: bool = False
    """Whether the image has several focal planes or time points."""

    @property
    def page(self) -> Any:
        return self.levels[0][0]

    @property
    def is_rgb(self) -> bool:
        return not self.is_stack and _is_rgb(self.levels[0])

    @property
    def is_slide(self) -> bool:
        return self.is_rgb and _is_large_and_tiled(self.page)


def open_tiff(stream: BinaryIO) -> Any:
    """Open `stream` as a `tifffile.TiffFile`, reading only the first page."""
    from tifffile import TiffFile

    stream.seek(0)
    # The vendor-specific modes are disabled because they read every page on opening, and so is
    # access to other files that an OME header names.
    return TiffFile(stream, is_lsm=False, is_ndpi=False, is_scanimage=False, _multifile=False)


def find_scenes(stream: BinaryIO) -> list[Scene]:
    """Return the scenes in file order, or [] if the TIFF file is not a large, tiled RGB slide."""
    tiff = open_tiff(stream)
    first = tiff.pages.first
    if not tiff.is_ome:
        is_stack = tiff.pages.is_multipage and tiff.pages[1].shape == first.shape
        scene = Scene([[first]], is_stack=is_stack)
        return [_add_levels(scene, tiff.pages)] if scene.is_slide else []
    # This is called for every frame of a stack, whose OME metadata is slow to parse.
    if not any(_is_large_and_tiled(page) for page in islice(tiff.pages, _MAX_PAGES)):
        return []
    images, photograph_indices = _list_ome_images(stream, tiff.pages)
    slides = [image for image in images if image.is_slide]
    if not slides:
        return []
    finest_mpp = min((image.mpp for image in slides if image.mpp), default=0)
    scenes = [
        image
        for image in images
        if _has_scene_resolution(image, finest_mpp)
        and not any(_is_reduced_copy(image, other) for other in images)
    ]
    # With several scenes, it is unknown which of them a page outside the SubIFDs belongs to.
    other_pages = [] if len(scenes) > 1 else islice(tiff.pages, _MAX_PAGES)
    other_pages = [page for page in other_pages if page.index not in photograph_indices]
    return [_add_levels(scene, other_pages) for scene in scenes]


def _list_ome_images(stream: BinaryIO, pages: Any) -> tuple[list[Scene], set[int]]:
    """Return the OME images in `stream` as scenes, and the page indices of the slide's photographs.

    A photograph, such as the label or the macro image, is identified by the OME image name, and is
    not a scene.
    """
    tiff = open_tiff(stream)  # Reading `series` replaces the pages of this instance by frames.
    images, photograph_indices = [], set()
    for series, mpp in zip(tiff.series, _read_ome_mpps(tiff), strict=True):
        indices = [page.index for page in series.pages if page is not None]
        if len(tiff.series) > 1 and _PHOTOGRAPH_NAME.search(series.name):
            photograph_indices.update(indices)
            continue
        is_stack = not set(series.axes) <= set("YXSC")
        level = [pages[index] for index in indices[: 1 if is_stack else None]]
        images.append(Scene([level], mpp, series.name, is_stack))
    return images, photograph_indices


def _read_ome_mpps(tiff: Any) -> list[float]:
    """Return the microns per pixel of each of `tiff.series`, with 0 for an undeclared value."""
    if tiff.series[0].kind != "ome":
        return [0.0] * len(tiff.series)
    names, mpps = [], []
    for image in ElementTree.fromstring(tiff.ome_metadata).iterfind("{*}Image"):
        for pixels in image.iterfind("{*}Pixels"):
            unit_microns = MICRONS_PER_UNIT.get(pixels.get("PhysicalSizeXUnit", "um"), 0)
            mpps.append(float(pixels.get("PhysicalSizeX", 0)) * unit_microns)
            names.append(image.get("Name", ""))
    if len(mpps) == len(tiff.series):
        return mpps
    # tifffile omits an image that has no pixel data.
    return [mpps[names.index(series.name)] for series in tiff.series]


def _has_scene_resolution(image: Scene, finest_mpp: float) -> bool:
    """Return whether the resolution of `image` is close enough to `finest_mpp` for a tissue scene.

    This test excludes unnamed label and macro images. If a resolution is unknown, the page's tiling
    and size are tested instead.
    """
    if not finest_mpp:
        return image.page.is_tiled
    if not image.mpp:
        return _is_large_and_tiled(image.page)
    return image.mpp <= _MAX_MPP_RATIO * finest_mpp


def _is_reduced_copy(image: Scene, other: Scene) -> bool:
    """Return whether `image` is a pyramid level of `other` that is stored as an OME image."""
    page, other_page = image.page, other.page
    if page.subifds or other_page.subifds or not _has_level_shape(page, other_page):
        return False
    if image.mpp and other.mpp and image.mpp != other.mpp:
        extent_ratio = image.mpp * page.imagewidth / (other.mpp * other_page.imagewidth)
        return abs(extent_ratio - 1) < 0.05
    downsample = other_page.imagewidth / page.imagewidth
    is_integer_factor = downsample > 1.5 and abs(downsample / round(downsample) - 1) < 0.02
    return is_integer_factor and (not image.mpp or bool(_NUMBERED_NAME.search(image.name)))


def _add_levels(scene: Scene, other_pages: Any) -> Scene:
    """Return `scene` with coarser levels added from its SubIFDs, or else from `other_pages`."""
    base = scene.levels[0]
    candidates = [islice(page.pages or other_pages, _MAX_PAGES) for page in base]
    levels = {}
    for level in map(list, zip(*candidates, strict=False)):
        page = level[0]
        is_level = page.is_tiled and _is_rgb(level) and _has_level_shape(page, scene.page)
        is_repeated = len({plane.offset for plane in level}) < len(level)
        if is_level and not is_repeated and not _PHOTOGRAPH_DESCRIPTION.search(page.description):
            levels[page.imagewidth] = level
    return scene._replace(levels=[base, *(levels[width] for width in sorted(levels, reverse=True))])


def _is_large_and_tiled(page: Any) -> bool:
    return page.is_tiled and page.imagewidth * page.imagelength > LARGE_IMAGE_PIXELS


def _is_rgb(level: Level) -> bool:
    """Return whether the pages of `level` form one 8-bit RGB image."""
    first = level[0]
    if any(page.dtype != np.uint8 or page.shaped != first.shaped for page in level):
        return False
    if first.imagedepth > 1:
        return False
    if len(level) > 1:
        return len(level) == 3 and first.samplesperpixel == 1
    is_interleaved = first.planarconfig == _INTERLEAVED
    is_jpeg_ycbcr = (first.photometric, first.compression) == (_YCBCR, _JPEG) and is_interleaved
    return (first.photometric == _RGB or is_jpeg_ycbcr) and first.samplesperpixel in (3, 4)


def _has_level_shape(page: Any, base_page: Any) -> bool:
    """Return whether `page` is smaller than `base_page`, and has the same aspect ratio."""
    if page.imagewidth >= base_page.imagewidth:
        return False
    downsample = base_page.imagewidth / page.imagewidth
    tolerance = 1 + base_page.imagelength / base_page.imagewidth
    return abs(base_page.imagelength / downsample - page.imagelength) <= tolerance
