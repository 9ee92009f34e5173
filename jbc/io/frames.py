"""Types, size limits and array helpers that all image decoders share."""

import io
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from jbc.errors import InputError

MAX_PIXELS = 80_000_000
"""The maximum pixel count of one frame that is decoded whole."""
LARGE_IMAGE_PIXELS = 2048**2
"""The pixel count above which an image is tiled, because downsampling would remove detail."""
MAX_FRAMES = 2_000
MAX_FILE_PIXELS = 1_000_000_000
"""The maximum pixel count of all frames of one file."""
MPP_RANGE = 0.02, 16.0
"""The plausible range of a microscope's resolution, in microns per pixel (MPP)."""
MICRONS_PER_UNIT = {
    **dict.fromkeys(["µm", "μm", "um", "micron", "microns", r"\u00b5m", "&#181;m"], 1.0),
    **{"nm": 1e-3, "mm": 1e3, "cm": 1e4, "inch": 25_400.0},
}
SLIDE_FORMATS_HINT = (
    "a larger image requires a model that tiles, and a slide format, a tiled RGB TIFF or a JPEG"
)
TILING_MODEL_HINT = (
    "use a run that tiles: train on slides without tiles.kind=none, or on small fields with "
    "--set tiles.kind=tissue, and pass --mpp if the file does not declare its resolution"
)
_CHUNK_VALUE_COUNT = 2**16
_RANGE_SAMPLE_SIZE_PX = 128
_RANGE_TAIL_FRACTION = 1e-4

File = Path | bytes
"""An encoded image file, specified as a path or as the file's bytes."""
Window = tuple[float, float]
"""The intensities that are mapped to black and to white."""

thread_cache = threading.local()
"""Each thread's last parsed header or decoded volume, which consecutive frames reuse."""


def clear_thread_cache() -> None:
    """Release the calling thread's cached header and volume from `thread_cache`."""
    vars(thread_cache).clear()


@dataclass(frozen=True, eq=False)
class Frame:
    """A reference to one 2D image in a file or array, with its decoding options."""

    file: File | np.ndarray = field(repr=False)
    number: int = 0
    """The 1-based DICOM frame, TIFF page or NIfTI slice number, or 0 for a single-frame file."""
    bits: int = 0
    """The bit depth to assume if the file declares none, or 0 to infer the depth from pixels."""
    as_stored: bool = False
    """Whether to keep DICOM padding values, and skip the contrast stretch of unwindowed frames."""
    mpp: float = 0
    """The microns per pixel that override the file's metadata, or 0 to use the metadata."""
    window: Window | None = None
    """The intensity window of the whole volume or DCE study, overriding the frame's window."""


ImageSource = File | np.ndarray | Frame
"""A reference to one whole image: a path, encoded bytes, an array or a `Frame`."""


class Raster(NamedTuple):
    """Decoded pixel values at their stored bit depth, with the metadata for conversion to uint8."""

    values: np.ndarray
    """The pixel values [H, W] or [H, W, C], in display orientation.

    If C is 2 or 4, the last channel is alpha.
    """
    white_level: float | None = None
    """The maximum representable intensity, or None if the file declares no maximum."""
    is_inverted: bool = False
    """Whether the minimum value is displayed as white."""
    steps: tuple[str, ...] = ()
    """The descriptions of the intensity transforms that have been applied, for the report."""
    stretch_fraction: float = 0
    """The threshold for a contrast stretch, as a fraction of the representable intensity range.

    The contrast is stretched if the values span at most this fraction.
    """
    padding: np.ndarray | None = None
    """A boolean mask [H, W] of the padding pixels, which are set to black."""


class Provenance(NamedTuple):
    """The acquisition and encoding metadata of an image file."""

    format: str = ""
    codec: str = ""
    quantisation: float = 0
    """The mean step of a JPEG file's first quantisation table. Larger means lower quality."""
    scanner: str = ""
    """The scanner's manufacturer, model, station and institution.

    The value is compared between images, but never written to disk.
    """
    may_have_burnt_in_text: bool | None = None
    """Whether the header indicates that the pixels may contain burnt-in text.

    The value is None if the file format has no such metadata.
    """


class UnreadableImageError(InputError):
    """An image cannot be decoded or used.

    Args:
        reason: A clause with the cause and any remedy. The clause must not quote file content,
            which may identify a patient.
        name: The path of the file, or "" for in-memory content.
        code: The identifier of the cause.
    """

    def __init__(self, reason: str, name: object = "", *, code: str = "unreadable_image") -> None:
        subject = f"the image {name}".rstrip()
        super().__init__(f"Cannot read {subject}: {reason}.", code=code)
        self.reason = reason


def to_frame(source: ImageSource) -> Frame:
    """Return `source` if it is a `Frame`, or else a `Frame` of `source` with default options."""
    return source if isinstance(source, Frame) else Frame(source)


def make_image_source(
    file: File | np.ndarray,
    number: int,
    bits: int,
    as_stored: bool = False,
    mpp: float = 0,
    window: Window | None = None,
) -> ImageSource:
    """Return a `Frame` of `file`, or `file` itself if all other arguments have default values."""
    options = int(number), int(bits), bool(as_stored), mpp, window
    return Frame(file, *options) if any(options) else file


def open_file(file: File) -> BinaryIO:
    """Open a path or in-memory content as a seekable binary stream."""
    if isinstance(file, bytes):
        return io.BytesIO(file)
    path = Path(file)
    if path.exists() and not path.is_file():  # Opening a named pipe would block indefinitely.
        raise UnreadableImageError(
            "the path is not a regular file, but a directory, pipe, socket or device",
            code="not_regular_file",
        )
    return path.open("rb")


def get_file_version(stream: BinaryIO) -> tuple[Path, int, int, int] | None:
    """Return the path, inode, size and change time of the file of `stream`, as a cache key.

    The result is None for in-memory content, so that no part of an upload stays in a cache.
    """
    if isinstance(stream, io.BytesIO):
        return None
    status = os.fstat(stream.fileno())
    return Path(stream.name), status.st_ino, status.st_size, status.st_ctime_ns


def require_within_limits(width: int, height: int, frame_count: int = 1) -> None:
    """Raise `UnreadableImageError` if `frame_count` frames of `width` × `height` exceed a limit."""
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(
            f"the size {width}×{height} exceeds the limit of {MAX_PIXELS:,} pixels; "
            f"{SLIDE_FORMATS_HINT}",
            code="too_many_pixels",
        )
    if frame_count > MAX_FRAMES or frame_count * width * height > MAX_FILE_PIXELS:
        raise UnreadableImageError(
            f"the file, with at least {frame_count:,} frames, exceeds the limit of {MAX_FRAMES:,} "
            f"frames or {MAX_FILE_PIXELS:,} pixels in total; export the required frames as "
            "separate files",
            code="too_many_frames",
        )


def map_to_uint8(values: np.ndarray, normalize: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return the elementwise function `normalize` of `values`, quantised from [0, 1] to uint8.

    Rows are processed in chunks, to avoid a float64 copy of the whole image.
    """
    pixels = np.empty(values.shape, np.uint8)
    row_count = max(1, _CHUNK_VALUE_COUNT // values[0].size)
    for top in range(0, len(values), row_count):
        normalized = normalize(values[top : top + row_count].astype(np.float64))
        pixels[top : top + row_count] = np.rint(255 * normalized.clip(0, 1))
    return pixels


def compute_intensity_range(slices: Iterable[np.ndarray]) -> Window:
    """Return the 0.01% and 99.99% quantiles of the finite values in a subsample of `slices`.

    Unlike the minimum and maximum, the quantiles are insensitive to an outlier voxel.
    """
    samples = [np.zeros(0, np.float32)]
    for values in slices:
        row_step, column_step = (1 + size // _RANGE_SAMPLE_SIZE_PX for size in values.shape[:2])
        sample = values[::row_step, ::column_step].astype(np.float32)
        samples.append(sample[np.isfinite(sample)])
    sample = np.concatenate(samples)
    if not len(sample):
        return 0.0, 1.0
    quantiles = [_RANGE_TAIL_FRACTION, 1 - _RANGE_TAIL_FRACTION]
    low, high = np.quantile(sample, quantiles, method="nearest").tolist()
    if high <= low:
        high = max(float(sample.max()), low + 1)
    return low, high


def apply_exif_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    """Transpose and flip `values` [H, W, ...] as the EXIF `orientation` (1 to 8) specifies."""
    if orientation not in range(2, 9):
        return values
    if orientation > 4:
        values = values.swapaxes(0, 1)
    flipped_axes = [(), (1,), (0, 1), (0,)][(orientation - 1) % 4]
    return np.flip(values, flipped_axes)
