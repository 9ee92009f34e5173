"""The properties of a dataset on which the resolution of a config depends."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import compress
from typing import NamedTuple, Self

import numpy as np

from jbc.data.dataset import Dataset
from jbc.data.ground_truth_masks import has_masks, list_case_masks, read_mask
from jbc.imaging.content import extract_content
from jbc.imaging.planes import label_components
from jbc.io.frames import LARGE_IMAGE_PIXELS
from jbc.io.images import ImageRef, decode_image, open_image
from jbc.io.images.scale import read_declared_mpp
from jbc.io.images.traits import is_histology_image
from jbc.io.lesions import get_frame
from jbc.io.slides import FlatImage
from jbc.io.tiling import (
    get_declared_scale,
    get_overview,
    is_slide_file,
    is_stained,
    open_pyramid,
)
from jbc.runtime.threads import map_in_threads

_IMAGE_SAMPLE_SIZE = 16
_OVERVIEW_SAMPLE_SIZE = 8
_MASK_SAMPLE_SIZE = 32
# The minimum fraction of sampled images that must pass the histology test. It is low, because a
# crowded or weakly stained field can fail the test, whereas a radiograph never passes it.
_MIN_HISTOLOGY_FRACTION = 0.25
# An image is oversized if its area exceeds the median area by this factor.
_MAX_AREA_RATIO = 16
_MIN_SMALL_OBJECT_COUNT = 10


class OverviewProperties(NamedTuple):
    """The properties of a large image that are readable without a full-resolution decode."""

    is_stained: bool
    mpp: float
    """The declared microns per pixel, or 0."""


@dataclass(frozen=True, eq=False)
class ImageSummary:
    """The sizes of a dataset's images, and statistics of a sample of the images.

    Each statistic is computed on first access. A config requires only some statistics, and a
    statistic that decodes entire images must not be computed for whole-slide images.
    """

    refs: Sequence[ImageRef] = field(repr=False)
    sizes: np.ndarray
    """The height and width of each image in pixels, [n, 2]."""
    in_colour: bool = True
    slide_mpps: Sequence[float] = ()
    """The microns per pixel of the whole-slide images, where known."""

    @property
    def is_large(self) -> np.ndarray:
        """Whether each image is large enough to be tiled by default, [n]."""
        return self.sizes.prod(1) > LARGE_IMAGE_PIXELS

    @cached_property
    def has_slides(self) -> bool:
        """Whether any image is a whole-slide image."""
        large_images = compress(self.refs, self.is_large)
        return len(self.slide_mpps) > 0 or any(is_slide_file(image) for image in large_images)

    @cached_property
    def is_histology(self) -> bool:
        """Whether the images are histology images of stained tissue."""
        return are_slides(self.refs)

    @cached_property
    def declared_mpps(self) -> list[float]:
        """The microns per pixel that each sampled image declares, or 0."""
        return [read_declared_mpp(image) for image in _sample_images(self.refs)]

    @cached_property
    def content_sizes(self) -> np.ndarray:
        """The estimated height and width of each image after border removal, [n, 2].

        These are `sizes` scaled by the sample's median fraction of each axis that is not border.
        """
        extents = list(map_in_threads(_measure_content_extent, _sample_images(self.refs)))
        return np.rint(self.sizes * np.median(extents, axis=0)).astype(int).clip(1)

    @cached_property
    def overviews(self) -> list[OverviewProperties]:
        """The properties of the low-resolution overview of each sampled image."""
        sample = _sample_images(self.refs, _OVERVIEW_SAMPLE_SIZE)
        return list(map_in_threads(_inspect_overview, sample))

    @cached_property
    def oversized_tissue_size(self) -> tuple[int, int] | None:
        """The (height, width) of the first oversized stained-tissue image, or None.

        An image is oversized if the pixel count exceeds both `LARGE_IMAGE_PIXELS` and
        `_MAX_AREA_RATIO` times the median.
        """
        pixel_counts = self.sizes.prod(1)
        max_pixel_count = max(LARGE_IMAGE_PIXELS, _MAX_AREA_RATIO * np.median(pixel_counts))
        for index in np.flatnonzero(pixel_counts > max_pixel_count).tolist():
            if is_stained(decode_image(self.refs[index]).image, whole_slide=False):
                height, width = self.sizes[index].tolist()
                return height, width
        return None


@dataclass(frozen=True)
class MaskSummary:
    """Statistics of the ground-truth masks of the training images."""

    median_shape: tuple[float, float]
    """The median height and width in pixels."""
    has_many_objects: bool
    """Whether most non-empty masks consist of many small objects, such as nuclei."""

    @classmethod
    def from_dataset(cls, dataset: Dataset, rows: np.ndarray) -> Self:
        """Return mask statistics of sampled `rows` of `dataset`. At least one row needs a mask."""
        rows = rows[has_masks(dataset)[rows]]
        mask_files, images = list_case_masks(dataset), dataset.image_refs
        shapes, votes = [], []
        for row in rows[:: 1 + len(rows) // _MASK_SAMPLE_SIZE]:
            mask = read_mask(mask_files[row], images[row], dataset.mask_values)
            shapes.append(mask.shape)
            if mask.any():
                votes.append(_has_many_objects(mask))
        height, width = np.median(shapes, axis=0).tolist()
        return cls((height, width), sum(votes) > len(votes) / 2)


@dataclass(frozen=True, kw_only=True)
class DatasetSummary:
    """The properties of a dataset from which `resolve_config` derives option values.

    If a field is None, the options that depend on that field are left unchanged.
    """

    positive_class: str | None = None
    lesion_origin: str | None = None
    """The corner from which lesion coordinates are measured, if the cases are lesions."""
    bit_depth: int | None = None
    """The bit depth that was inferred for images that do not declare a bit depth."""
    images: ImageSummary | None = None
    """The statistics of the images, or None for tabular data, for which no trunk is loaded."""
    masks: MaskSummary | None = None
    """The statistics of the ground-truth masks, or None if no segmentation network is trained."""


def are_slides(images: Sequence[ImageRef]) -> bool:
    """Return whether `images` are histology images of stained tissue, judged from a sample."""
    is_histology = list(map_in_threads(_is_histology, _sample_images(images)))
    return bool(np.mean(is_histology) >= _MIN_HISTOLOGY_FRACTION)


def _sample_images(
    images: Sequence[ImageRef], max_count: int = _IMAGE_SAMPLE_SIZE
) -> Sequence[ImageRef]:
    return images[:: 1 + len(images) // max_count]


def _is_histology(image: ImageRef) -> bool:
    return is_histology_image(extract_content(open_image(image)).image)


def _measure_content_extent(image: ImageRef) -> np.ndarray:
    """Return the fractions of the height and width of `image` that are not border."""
    box = extract_content(open_image(image)).relative_box
    return box[2:] - box[:2]


def _inspect_overview(image: ImageRef) -> OverviewProperties:
    with open_pyramid(image) as pyramid:
        is_whole_slide = not isinstance(pyramid, FlatImage)
        return OverviewProperties(
            is_stained(get_overview(image, pyramid).image, is_whole_slide),
            get_frame(image).mpp or get_declared_scale(pyramid).mpp,
        )


def _has_many_objects(mask: np.ndarray) -> bool:
    """Return whether `mask` has many connected components, none with half of the total area.

    The area condition excludes one lesion that is surrounded by annotation noise.
    """
    _, areas = label_components(mask)
    return bool(len(areas) >= _MIN_SMALL_OBJECT_COUNT and areas.max() < areas.sum() / 2)
