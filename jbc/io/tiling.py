"""Open a whole-slide image or a large image for tiling, and validate its resolution and tissue."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from jbc.io.frames import MPP_RANGE, UnreadableImageError
from jbc.io.images import ImageRef, decode_image
from jbc.io.images.colour import compute_chroma, is_coloured, sample_pixels
from jbc.io.images.pixels import translate_decoder_errors
from jbc.io.images.scale import read_declared_mpp
from jbc.io.lesions import Lesion, get_frame
from jbc.io.slides import FlatImage, Pyramid, is_whole_slide, open_slide
from jbc.io.slides.jpeg import MAX_DECODED_PIXELS
from jbc.io.slides.pyramid import (
    DAMAGED_SLIDE_REASON,
    LEVEL_TOLERANCE,
    MAX_DAMAGED_FRACTION,
    Overview,
)

DEFAULT_TILE_MPP = 1.0
"""The default microns per pixel of a tile, at which level 1 of a 40× scan needs no resampling."""
MAX_TILE_MPP = 64.0
# The product of microns per pixel and objective magnification is about 10.
_MIN_MPP_TIMES_MAGNIFICATION, _MAX_MPP_TIMES_MAGNIFICATION = 7, 14
_MAX_UPSAMPLING_FACTOR = 2.2
_MIN_TISSUE_PIXELS = 64
_DAMAGE_PROBE_COUNT = 5


class DeclaredScale(NamedTuple):
    """The resolution metadata of a slide file. A missing `mpp` or `magnification` is 0."""

    mpp: float
    magnification: float
    min_downsample: float = 1
    """The downsample factor of the finest level that can be decoded."""

    def resolve_mpp(self, manifest_mpp: float, user_mpp: float) -> float:
        """Return the first available of `manifest_mpp`, the declared value and `user_mpp`.

        `user_mpp` is the value of `--mpp`, and 0 means that a value is missing. The declared value
        is ignored if it is out of range or inconsistent with the magnification.
        """
        is_declared = MPP_RANGE[0] <= self.mpp <= MAX_TILE_MPP
        is_consistent = not self.magnification or (
            _MIN_MPP_TIMES_MAGNIFICATION
            <= self.mpp * self.magnification
            <= _MAX_MPP_TIMES_MAGNIFICATION
        )
        mpp = manifest_mpp or (self.mpp if is_declared and is_consistent else user_mpp)
        if mpp:
            return mpp
        if is_declared:
            cause, code = f"the file states {self.mpp:.3g} microns per pixel", "inconsistent_mpp"
        else:
            cause, code = "the file does not state its microns per pixel", "missing_mpp"
        if self.magnification:
            expected_mpp = 10 / self.magnification
            cause += f", and the {self.magnification:g}× objective implies {expected_mpp:.2g}"
        raise UnreadableImageError(
            f"{cause}; specify the resolution in an mpp column, or with --mpp", code=code
        )


class TilingRequirements(NamedTuple):
    """The tiling options that determine whether a slide is usable."""

    mpp: float = 0
    """The microns per pixel of a tile. 0 selects the value with `choose_tile_mpp`."""
    keep_pen: bool = False


class SlideScales(NamedTuple):
    """The resolutions that the user specifies for a set of slides. A missing value is 0."""

    manifest_mpps: Sequence[float] = ()
    """The value of the manifest's mpp column for each file."""
    user_mpp: float = 0
    """The microns per pixel from `--mpp`, for slides that have no other valid resolution."""
    tile_mpp: float = 0
    """The requested microns per pixel of a tile, from `TilingRequirements.mpp`."""

    def resolve_mpps(
        self, declared_scales: Mapping[int, DeclaredScale]
    ) -> tuple[dict[int, float], dict[int, UnreadableImageError]]:
        """Return each slide's microns per pixel, and the errors of slides that cannot be tiled.

        `declared_scales` and both results are keyed by the index of the slide's file.
        """
        mpps, errors = {}, {}
        for index, scale in declared_scales.items():
            manifest_mpp = self.manifest_mpps[index] if self.manifest_mpps else 0
            try:
                mpps[index] = scale.resolve_mpp(manifest_mpp, self.user_mpp)
            except UnreadableImageError as error:
                errors[index] = error
        tile_mpp = self.tile_mpp or choose_tile_mpp(list(mpps.values()))
        for index, mpp in mpps.items():
            try:
                require_resolution(mpp, tile_mpp, declared_scales[index].min_downsample)
            except UnreadableImageError as error:
                errors[index] = error
        return mpps, errors


def choose_tile_mpp(slide_mpps: Sequence[float]) -> float:
    """Return the larger of `DEFAULT_TILE_MPP` and the rounded median of `slide_mpps`."""
    median_mpp = np.quantile(slide_mpps, 0.5, method="lower") if len(slide_mpps) else 0
    return max(DEFAULT_TILE_MPP, float(f"{median_mpp:.2g}"))


def require_resolution(mpp: float, tile_mpp: float, min_downsample: float = 1) -> None:
    """Raise `UnreadableImageError` if a slide scanned at `mpp` cannot be tiled at `tile_mpp`.

    `min_downsample` is the downsample factor of the slide's finest decodable level.
    """
    if min_downsample > max(1, LEVEL_TOLERANCE * tile_mpp / mpp):
        raise UnreadableImageError(
            f"tiles at {tile_mpp:g} microns per pixel exceed the decoding limit of "
            f"{MAX_DECODED_PIXELS:,} pixels for a JPEG slide; convert the file to a tiled TIFF, "
            f"or train with --set tiles.mpp={mpp * min_downsample:.3g}",
            code="jpeg_slide_too_large",
        )
    if mpp > _MAX_UPSAMPLING_FACTOR * tile_mpp:
        raise UnreadableImageError(
            f"the resolution of {mpp:.3g} microns per pixel is too coarse for tiles at "
            f"{tile_mpp:g}; use a scan of at most {_MAX_UPSAMPLING_FACTOR * tile_mpp:.3g} microns "
            "per pixel, or correct the value in an mpp column",
            code="resolution_too_coarse",
        )


def is_slide_file(source: ImageRef) -> bool:
    """Return whether `source` refers to an entire whole-slide image, and not to a crop."""
    return not isinstance(source, Lesion) and is_whole_slide(get_frame(source).file)


@contextmanager
def open_pyramid(source: ImageRef) -> Iterator[Pyramid]:
    """Yield `source` as a `Pyramid`, which has a single level unless `source` is a slide.

    The file's path is added to any `UnreadableImageError` that is raised inside the context.
    """
    file = get_frame(source).file
    name = file if isinstance(file, Path) else ""
    if isinstance(file, np.ndarray) or not is_slide_file(source):
        pyramid: Pyramid = FlatImage(decode_image(source).image)
    else:
        with translate_decoder_errors(str(name)):
            pyramid = open_slide(file)
    if pyramid.mpp is None:
        pyramid.mpp = read_declared_mpp(file)
    try:
        with pyramid:
            yield pyramid
    except UnreadableImageError as error:
        raise UnreadableImageError(error.reason, name, code=error.code) from None


def get_declared_scale(pyramid: Pyramid) -> DeclaredScale:
    """Return the resolution metadata of `pyramid`."""
    return DeclaredScale(pyramid.mpp or 0, pyramid.magnification, pyramid.min_downsample)


def get_overview(source: ImageRef, pyramid: Pyramid) -> Overview:
    """Return the overview of `pyramid`, which must have been opened from `source`.

    The overviews of recent slide files are cached, because validation, tiling and plotting each
    need the overview.
    """
    file = get_frame(source).file
    if isinstance(pyramid, FlatImage) or not isinstance(file, Path):
        return pyramid.read_overview()
    status = file.stat()
    cache_entry = _get_overview_cache_entry(file, status.st_ino, status.st_size, status.st_ctime_ns)
    if not cache_entry:
        cache_entry.append(pyramid.read_overview())
    return cache_entry[0]


@lru_cache(maxsize=8)
def _get_overview_cache_entry(*file_version: object) -> list[Overview]:
    """Return the mutable, initially empty list that caches the overview for `file_version`."""
    return []


def open_overview(source: ImageRef) -> Overview:
    """Open `source`, and return its low-resolution overview."""
    with open_pyramid(source) as pyramid:
        return get_overview(source, pyramid)


def is_stained(overview: Image.Image, whole_slide: bool) -> bool:
    """Return whether `overview` is a bright-field image of stained tissue, and not a scan.

    If `whole_slide` is true, only brightness is tested, since a slide may be almost all background.
    """
    sample = sample_pixels(overview, 512)
    has_colour = whole_slide or np.mean(is_coloured(compute_chroma(sample))) > 0.002
    return bool(has_colour and np.median(sample.max(-1)) > 100)


def crop_to_tissue(pyramid: Pyramid, overview: Overview, mask: np.ndarray) -> Image.Image:
    """Return the region of `overview` that contains the tissue in the boolean `mask` [H, W].

    Raises:
        UnreadableImageError: `mask` has almost no tissue, or the tissue cannot be decoded at the
            finest level of `pyramid`.
    """
    rows, columns = mask.nonzero()
    if len(rows) < _MIN_TISSUE_PIXELS:
        raise UnreadableImageError(
            f"no tissue was detected, only background or pen marks (overview tissue pixels: "
            f"{len(rows)}, minimum: {_MIN_TISSUE_PIXELS}); exclude or rescan the slide, or train "
            "with --set tiles.keep_pen=true if the stain is green or blue",
            code="no_tissue",
        )
    # The overview is read from a coarse level, so the finest level is checked separately.
    probe_indices = np.linspace(0, len(rows) - 1, _DAMAGE_PROBE_COUNT + 2, dtype=int)[1:-1]
    damaged_count = 0
    for point in np.column_stack([columns[probe_indices], rows[probe_indices]]):
        left, top = (pyramid.bounds[:2] + point * overview.downsample).astype(int).tolist()
        damaged_count += pyramid.is_damaged_at(left, top)
    if damaged_count > _DAMAGE_PROBE_COUNT * MAX_DAMAGED_FRACTION:
        raise UnreadableImageError(
            f"{damaged_count} of {_DAMAGE_PROBE_COUNT} sampled tissue positions cannot be decoded, "
            f"which exceeds the limit of {MAX_DAMAGED_FRACTION:.0%}: {DAMAGED_SLIDE_REASON}",
            code="damaged_slide",
        )
    # Unlike a bounding box, moments are insensitive to specks that differ between two copies.
    center = np.array([columns.mean(), rows.mean()]) + 0.5
    radius = np.sqrt(3) * np.array([columns.std(), rows.std()]) + 1
    box = np.rint([(center - radius).clip(0), (center + radius).clip(max=overview.image.size)])
    left, top, right, bottom = box.astype(int).ravel().tolist()
    return overview.image.crop((left, top, right, bottom))
