"""Decode each image once before training, to validate the file and cache the image metadata."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from jbc.data.dataset import DECODING_MARKER
from jbc.data.half_descriptors import compute_half_descriptors
from jbc.data.perceptual_hash import compute_perceptual_hash, compute_pixel_digest
from jbc.imaging.foreground import find_tissue
from jbc.io import dicom
from jbc.io.frames import Frame, Provenance, UnreadableImageError, Window, open_file
from jbc.io.images import (
    DecodedImage,
    ImageRef,
    decode_image,
    infer_bit_depth,
    list_frame_numbers,
    read_frame_provenance,
)
from jbc.io.images.colour import compute_mean_chroma, is_coloured
from jbc.io.images.traits import Traits, measure_traits
from jbc.io.slides import FlatImage, is_whole_slide
from jbc.io.slides.fingerprints import compute_slide_fingerprint
from jbc.io.tiling import (
    DeclaredScale,
    SlideScales,
    crop_to_tissue,
    get_declared_scale,
    get_overview,
    is_stained,
    open_pyramid,
)
from jbc.runtime.cache import Arrays, StageCache, compute_code_version
from jbc.runtime.fingerprints import compute_file_fingerprint, compute_fingerprint
from jbc.runtime.progress import track_progress
from jbc.runtime.threads import map_in_threads

_TRAIT_PREFIX = "trait."


class ImageMetadata(NamedTuple):
    """The metadata of n readable images, in input order. Each frame of a file is one image."""

    fingerprints: list[str]
    pixel_digests: list[str]
    perceptual_hashes: list[str]
    sizes: np.ndarray
    """The height and width of each image in pixels, [n, 2]."""
    is_blank: np.ndarray
    is_dicom: np.ndarray
    half_descriptors: np.ndarray
    traits: dict[str, np.ndarray]
    """Maps each `Traits` field name to the values [n, k] of a potential confounder."""
    chromas: np.ndarray
    filled_bits: np.ndarray
    """The number of bits that each image's values use, or 0 if the bit depth is declared."""
    intensity_steps: list[str]
    """A description of each image's conversion to 8 bits, or "" for an unconverted image."""
    rows: np.ndarray
    """The index of each image's file among the scanned paths."""
    frames: np.ndarray
    """The `Frame.number` of each image."""
    bits: int
    """The bit depth assumed for files that declare no depth, or 0 for per-image inference."""
    errors: dict[int, UnreadableImageError]
    """Maps the index of each unreadable file among the scanned paths to the read error."""
    slide_mpps: np.ndarray
    """The microns per pixel of each whole-slide image, and 0 for other images."""

    @property
    def in_colour(self) -> bool:
        return _is_median_coloured(self.chromas)


class _FrameRecord(NamedTuple):
    fingerprint: str
    frame_number: int
    metadata: Arrays


_FileResult: TypeAlias = list[_FrameRecord] | UnreadableImageError
"""The result of scanning one file: a record per frame, or the read error."""


def scan_images(
    paths: Sequence[Path],
    bits: int | None = 0,
    as_stored: bool = False,
    scales: SlideScales = SlideScales(),  # noqa: B008
    windows: Mapping[Path, Window | None] = {},
    keep_pen: bool = False,
) -> ImageMetadata:
    """Return the metadata of every frame of `paths`, from the cache where possible.

    Args:
        paths: The image files. A repeated path is decoded once.
        bits: The bit depth of files that declare no depth. 0 infers the depth per image, and None
            infers one depth from all such files.
        as_stored: The value of `data.dicom_as_stored`.
        scales: The sources of each whole-slide image's microns per pixel.
        windows: The intensity window of each file that belongs to a volume.
        keep_pen: Whether pen marks on a slide count as tissue.
    """
    scanner = _Scanner(bits or 0, as_stored, windows, keep_pen, compute_code_version(__name__))
    results_by_path = scanner.scan_files(list(dict.fromkeys(paths)))
    if bits is None:
        bits, stale_paths = _infer_shared_depth(results_by_path)
        if stale_paths:
            results_by_path |= replace(scanner, bits=bits).scan_files(stale_paths)

    results = [results_by_path[path] for path in paths]
    declared_scales = {
        row: DeclaredScale(*result[0].metadata["declared_scale"].tolist())
        for row, result in enumerate(results)
        if isinstance(result, list) and "declared_scale" in result[0].metadata
    }
    mpps, scale_errors = scales.resolve_mpps(declared_scales)
    results = [scale_errors.get(row, result) for row, result in enumerate(results)]
    return _collect_metadata(results, bits, mpps)


def measure_sizes_and_colour(images: Sequence[ImageRef]) -> tuple[np.ndarray, bool]:
    """Return the height and width [n, 2] of `images`, and whether the images are in colour.

    Colour is determined by the median of the images' mean chroma. The scan cache is not used.
    """

    def measure_image(image: ImageRef) -> tuple[int, int, float]:
        with open_pyramid(image) as pyramid:
            width, height = pyramid.size
            if isinstance(pyramid, FlatImage):
                return height, width, compute_mean_chroma(pyramid.image)
            return height, width, compute_mean_chroma(get_overview(image, pyramid).image)

    measurements = np.array(list(map_in_threads(measure_image, images)))
    return measurements[:, :2].astype(int), _is_median_coloured(measurements[:, 2])


@dataclass(frozen=True)
class _Scanner:
    """The decoding settings of one pass over the files. See `scan_images` for the fields."""

    bits: int
    as_stored: bool
    windows: Mapping[Path, Window | None]
    keep_pen: bool
    code_version: str

    def scan_files(self, paths: list[Path]) -> dict[Path, _FileResult]:
        """Scan the distinct `paths` in threads, and return each file's result by path."""
        cache = StageCache(self.code_version, self.bits, self.as_stored, self.keep_pen)
        results = map_in_threads(lambda path: self._scan_file(path, cache), paths)
        return dict(zip(paths, track_progress(results, "Checking images", len(paths)), strict=True))

    def _scan_file(self, path: Path, cache: StageCache) -> _FileResult:
        """Return a record for each frame of `path`, or the error if decoding or I/O fails."""
        try:
            # The header is read first, so that a file beyond the size limits is not hashed.
            if is_whole_slide(path):
                with open_pyramid(path):
                    frame_numbers, fingerprint = [0], compute_slide_fingerprint(path)
            else:
                frame_numbers = list_frame_numbers(path)
                fingerprint = compute_file_fingerprint(path)
            return [self._scan_frame(path, number, fingerprint, cache) for number in frame_numbers]
        except UnreadableImageError as error:
            # A new error has no traceback, which would keep the decoded pixels in memory.
            return UnreadableImageError(error.reason, code=error.code)
        except OSError as error:
            return UnreadableImageError(str(error.strerror))

    def _scan_frame(
        self, path: Path, frame_number: int, file_fingerprint: str, cache: StageCache
    ) -> _FrameRecord:
        """Return the record of one frame of `path`, reading or updating `cache`.

        The record's fingerprint is the cache key.
        """
        key = f"{file_fingerprint}-{frame_number}" if frame_number else file_fingerprint
        window = self.windows.get(path)
        if window:
            key += DECODING_MARKER + compute_fingerprint(repr(window).encode())
        metadata = cache.get(key)
        if metadata is None:
            frame = Frame(path, frame_number, self.bits, self.as_stored, window=window)
            if is_whole_slide(path):
                metadata = _measure_slide(frame, self.keep_pen)
            else:
                metadata = _measure_image(decode_image(frame), read_frame_provenance(frame))
                with open_file(path) as stream:
                    metadata["is_dicom"] = np.asarray(dicom.is_dicom(stream))
            cache.put(key, metadata)
        return _FrameRecord(key, frame_number, metadata)


def _infer_shared_depth(results: Mapping[Path, _FileResult]) -> tuple[int, list[Path]]:
    """Return one inferred bit depth for the files in `results`, and the paths to decode again.

    Only files that declare no depth are considered, and the depth is 0 if there is no such file.
    The returned paths are the files that were decoded at a different depth.
    """
    undeclared: dict[Path, list[Arrays]] = {}
    for path, result in results.items():
        for record in result if isinstance(result, list) else []:
            if record.metadata["used_bits"]:
                undeclared.setdefault(path, []).append(record.metadata)
    if not undeclared:
        return 0, []
    bits = infer_bit_depth(
        [max(frame["used_bits"] for frame in frames) for frames in undeclared.values()]
    )
    stale_paths = [
        path
        for path, frames in undeclared.items()
        if any(frame["white_level"] != 2**bits - 1 for frame in frames)
    ]
    return bits, stale_paths


def _collect_metadata(
    results: Sequence[_FileResult], bits: int, mpps: Mapping[int, float]
) -> ImageMetadata:
    """Combine the frame records and the errors in `results` into one `ImageMetadata`.

    `mpps` maps the index of each whole-slide image in `results` to the microns per pixel.
    """
    rows: list[int] = []
    records: list[_FrameRecord] = []
    errors = {}
    for row, result in enumerate(results):
        if isinstance(result, UnreadableImageError):
            errors[row] = result
        else:
            rows += [row] * len(result)
            records += result

    def stack_arrays(name: str) -> np.ndarray:
        return np.array([record.metadata[name] for record in records])

    def decode_strings(name: str) -> list[str]:
        return [record.metadata[name].tobytes().decode().strip() for record in records]

    return ImageMetadata(
        fingerprints=[record.fingerprint for record in records],
        pixel_digests=decode_strings("pixel_digest"),
        perceptual_hashes=decode_strings("perceptual_hash"),
        sizes=stack_arrays("size"),
        is_blank=stack_arrays("is_blank"),
        is_dicom=stack_arrays("is_dicom"),
        half_descriptors=stack_arrays("half_descriptors"),
        traits={name: stack_arrays(_TRAIT_PREFIX + name) for name in Traits._fields},
        chromas=stack_arrays("chroma"),
        filled_bits=stack_arrays("used_bits"),
        intensity_steps=decode_strings("intensity_steps"),
        rows=np.array(rows, int),
        frames=np.array([record.frame_number for record in records], int),
        bits=bits,
        errors=errors,
        slide_mpps=np.array([mpps.get(row, 0.0) for row in rows]),
    )


def _is_median_coloured(chromas: np.ndarray) -> bool:
    return bool(is_coloured(np.median(chromas)))


def _measure_slide(frame: Frame, keep_pen: bool) -> Arrays:
    """Return the metadata of the whole-slide image `frame`, from a low-resolution overview."""
    with open_pyramid(frame) as pyramid:
        overview = get_overview(frame, pyramid)
        image, slide_metadata = overview.image, {"size": np.array(pyramid.size[::-1])}
        if is_stained(image, whole_slide=True):
            # With the glass background, all slides would have similar perceptual hashes.
            image = crop_to_tissue(pyramid, overview, find_tissue(image, keep_pen).mask)
            slide_metadata["declared_scale"] = np.array(get_declared_scale(pyramid), float)
        metadata = _measure_image(DecodedImage(image), pyramid.provenance)
    metadata[_TRAIT_PREFIX + "size"][:2] += np.log(overview.downsample)
    return metadata | slide_metadata


def _measure_image(decoded: DecodedImage, provenance: Provenance) -> Arrays:
    """Return the metadata of one image as arrays, which is the form that the cache stores."""
    image = decoded.image
    grey = image.convert("L")
    digest = compute_pixel_digest(grey)
    metadata = {
        "size": image.size[::-1],
        "is_blank": len(set(grey.getextrema())) == 1,
        "is_dicom": False,
        "half_descriptors": compute_half_descriptors(image),
        "chroma": compute_mean_chroma(image),
        "used_bits": decoded.used_bits,
        "white_level": decoded.white_level,
        "pixel_digest": _encode_string(digest),
        "perceptual_hash": _encode_string(compute_perceptual_hash(grey) if digest else ""),
        "intensity_steps": _encode_string(", ".join(decoded.steps)),
    }
    for name, values in measure_traits(image, provenance)._asdict().items():
        metadata[_TRAIT_PREFIX + name] = values
    return {name: np.asarray(value) for name, value in metadata.items()}


def _encode_string(text: str) -> np.ndarray:
    """Return `text` as UTF-8 bytes, with a trailing space so that the array is never empty."""
    return np.frombuffer(f"{text} ".encode(), np.uint8)
