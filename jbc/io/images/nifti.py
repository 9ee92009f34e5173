"""Read NIfTI volumes as slices in DICOM orientation, with one intensity range for each volume."""

import gzip
import math
import struct
import threading
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from jbc.io.frames import (
    File,
    Provenance,
    Raster,
    UnreadableImageError,
    Window,
    clear_thread_cache,
    compute_intensity_range,
    get_file_version,
    map_to_uint8,
    open_file,
    require_within_limits,
    thread_cache,
)

MAX_VOXEL_BYTES = 2**31
_NIFTI1_HEADER_BYTES, _NIFTI2_HEADER_BYTES = 348, 540
_MAGIC_BY_HEADER_SIZE = {_NIFTI1_HEADER_BYTES: (344, b"n+1\0"), _NIFTI2_HEADER_BYTES: (4, b"n+2\0")}
"""The offset and value of the NIfTI magic string, keyed by the header size in bytes."""
_MAX_EXTENSION_BYTES = 2**26
_GZIP_SIGNATURE = b"\x1f\x8b"
_READ_CHUNK_BYTES = 2**22
# The patient axes (0 left, 1 posterior, 2 inferior) of the slice, row and column indices, by the
# axis that is normal to the slices.
_AXIS_ORDER_BY_NORMAL = {0: (0, 2, 1), 1: (1, 2, 0), 2: (2, 1, 0)}
_AXIAL_NORMAL = 2
# An axis is the slice axis if its voxel spacing exceeds the median spacing by this factor.
_MIN_ANISOTROPY = 1.2
_MAX_LABEL_COUNT = 32


class _Layout(NamedTuple):
    """A validated header, with the shape and orientation of its voxel array."""

    header: Any
    shape: tuple[int, ...]
    """The three spatial sizes in stored order, and the number of time points."""
    orientation: np.ndarray
    """nibabel's orientation array [3, 2], from the stored axes to slice, row and column."""

    @property
    def slice_count(self) -> int:
        return self.shape[self.orientation[:, 0].argmin()]


class Grid(NamedTuple):
    """The geometry of a volume's voxel grid."""

    shape: tuple[int, ...]
    time_point_count: int
    corners: np.ndarray
    """The millimetre coordinates [4, 3] of the first voxel and of the end of each axis."""


class _CachedVolume:
    """A decoded volume that is shared between threads, and freed when no thread references it."""

    def __init__(self, file: File) -> None:
        # In-memory content is cached by its id, and this reference prevents reuse of that id.
        self.file = file
        self.lock = threading.Lock()
        self.values: np.ndarray | None = None
        """The voxels [time, slice, row, column], with a final channel axis if they are RGB."""
        self.black_level, self.white_level = 0.0, 1.0
        self.slope, self.intercept = 1.0, 0.0


_decoded: WeakValueDictionary[object, _CachedVolume] = WeakValueDictionary()
_cache_lock = threading.Lock()


def has_nifti_suffix(path: Path) -> bool:
    """Return whether `path` ends in .nii or .nii.gz."""
    return path.name.lower().endswith((".nii", ".nii.gz"))


def get_stem(path: Path) -> str:
    """Return the file name of `path` without its suffix, treating .nii.gz as one suffix."""
    return Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem


def is_nifti(stream: BinaryIO) -> bool:
    """Return whether `stream` starts with a NIfTI-1 or NIfTI-2 header, optionally gzipped."""
    try:
        return bool(_read_header_bytes(_open_decompressed(stream)))
    except (OSError, EOFError, zlib.error):
        return False


def count_slices(stream: BinaryIO) -> int:
    """Return the total slice count over all time points, reading only the header."""
    layout = _read_layout(_open_decompressed(stream))
    return layout.slice_count * layout.shape[3]


def read_provenance(stream: BinaryIO) -> Provenance:
    """Read the voxel type from the header of `stream`."""
    dtype = _read_layout(_open_decompressed(stream)).header.get_data_dtype()
    # RGB voxels come from a converted 2D image and not from a scanner, so they may contain text.
    return Provenance(f"NIfTI {dtype.name}", may_have_burnt_in_text=None if dtype.names else False)


def read_grid(file: File) -> Grid:
    """Read the voxel grid of `file` from its header, without decoding the voxels."""
    with open_file(file) as stream:
        header, shape, _ = _read_layout(_open_decompressed(stream))
    affine = np.nan_to_num(header.get_best_affine())
    offsets = np.vstack([np.zeros(3), np.diag(shape[:3])])
    return Grid(shape[:3], shape[3], offsets @ affine[:3, :3].T + affine[:3, 3])


def compute_window(files: Sequence[File]) -> Window:
    """Return the joint intensity range of `files`, after applying `scl_slope` and `scl_inter`."""
    return compute_intensity_range(
        values for file in files for values in _iterate_rescaled_slices(file)
    )


def is_label_map(file: File) -> bool:
    """Return whether `file` is readable and has at most `_MAX_LABEL_COUNT` distinct values."""
    levels: set[float] = set()
    for values in _iterate_rescaled_slices(file):
        levels.update(np.unique(np.nan_to_num(values))[: _MAX_LABEL_COUNT + 1].tolist())
        if len(levels) > _MAX_LABEL_COUNT:
            break
    clear_thread_cache()
    return 0 < len(levels) <= _MAX_LABEL_COUNT


def read_slice(stream: BinaryIO, file: File, number: int, window: Window | None = None) -> Raster:
    """Return one slice of `file`, which is open as `stream`, scaled to uint8.

    Args:
        number: The 1-based slice number, counted through each time point in turn. 0 requires a
            single-slice volume.
        window: A result of `compute_window`, which replaces the volume's intensity range.
    """
    values, black_level, white_level = read_voxels(stream, file)
    if window:
        volume = thread_cache.volume
        black_level, white_level = ((limit - volume.intercept) / volume.slope for limit in window)
    slice_count = math.prod(values.shape[:2])
    if slice_count > 1 and not number:
        raise UnreadableImageError(
            f"the file has {slice_count} slices, but a single image is required",
            code="multiple_frames",
        )
    time_index, slice_index = divmod(max(number - 1, 0), values.shape[1])
    pixels = map_to_uint8(
        values[time_index, slice_index],
        lambda chunk: np.nan_to_num((chunk - black_level) / (white_level - black_level)),
    )
    return Raster(pixels, steps=("NIfTI", "volume range"))


def read_voxels(stream: BinaryIO, file: File) -> tuple[np.ndarray, float, float]:
    """Return the stored values [time, slice, row, column], the black level and the white level.

    `stream` is the open `file`. The volume stays cached until the calling thread reads another
    volume or calls `clear_thread_cache`.
    """
    with _cache_lock:
        volume = _decoded.setdefault(get_file_version(stream) or id(file), _CachedVolume(file))
        thread_cache.volume = volume
    with volume.lock:
        if volume.values is None:
            volume.slope, volume.intercept = _read_rescale(_open_decompressed(stream))
            decoded = _decode(_open_decompressed(stream))
            volume.values, volume.black_level, volume.white_level = decoded
        return volume.values, volume.black_level, volume.white_level


def _iterate_rescaled_slices(file: File) -> Iterator[np.ndarray]:
    """Yield each slice of `file`, after applying `scl_slope` and `scl_inter`.

    A damaged file yields no slices. `read_slice` reports the damage.
    """
    with suppress(Exception), open_file(file) as stream:
        values, _, _ = read_voxels(stream, file)
        volume = thread_cache.volume
        for time_point in values:
            for stored_slice in time_point:
                yield stored_slice * volume.slope + volume.intercept
    clear_thread_cache()


def _read_rescale(stream: BinaryIO) -> tuple[float, float]:
    """Return `scl_slope` and `scl_inter`. A slope of 0 or NaN means that there is no rescale."""
    header = _read_layout(stream).header
    slope, intercept = np.nan_to_num([header["scl_slope"], header["scl_inter"]], posinf=0, neginf=0)
    return (float(slope), float(intercept)) if slope else (1.0, 0.0)


def _open_decompressed(stream: BinaryIO) -> Any:
    """Rewind `stream` and return it, wrapped in a gzip reader if the content is compressed."""
    stream.seek(0)
    is_compressed = stream.read(2) == _GZIP_SIGNATURE
    stream.seek(0)
    return gzip.GzipFile(fileobj=stream, mode="rb") if is_compressed else stream


def _read_header_bytes(stream: BinaryIO) -> bytes:
    """Return the header of a decompressed `stream`, or b"" if the stream is not NIfTI."""
    prefix = stream.read(_NIFTI2_HEADER_BYTES)
    for size, (offset, magic) in _MAGIC_BY_HEADER_SIZE.items():
        has_size = prefix[:4] in (struct.pack("<i", size), struct.pack(">i", size))
        if has_size and prefix.startswith(magic, offset):
            return prefix[:size]
    return b""


def _read_layout(stream: BinaryIO) -> _Layout:
    """Return the `_Layout` of a decompressed `stream`, after checking the size limits."""
    import nibabel

    # nibabel's loaders are avoided, because they read extensions and voxels of unlimited size.
    content = _read_header_bytes(stream)
    is_nifti1 = len(content) == _NIFTI1_HEADER_BYTES
    header_class: Any = nibabel.Nifti1Header if is_nifti1 else nibabel.Nifti2Header
    header = header_class(content, check=False)
    stored_shape, dtype = (*header.get_data_shape(), 1, 1), header.get_data_dtype()
    if min(stored_shape) < 1 or not 0 <= header.get_data_offset() <= _MAX_EXTENSION_BYTES:
        raise UnreadableImageError(
            f"the NIfTI header is damaged: dim is {header.get_data_shape()} and vox_offset is "
            f"{header.get_data_offset():,}, but each size must be positive and vox_offset must lie "
            f"between 0 and {_MAX_EXTENSION_BYTES:,}",
            code="corrupt_image",
        )
    if dtype.kind not in "iuf" and not dtype.names:
        raise UnreadableImageError(
            f"the NIfTI voxel type is {dtype.name}, but must be an integer, float or RGB type",
            code="unsupported_pixel_format",
        )
    shape = (*stored_shape[:3], math.prod(stored_shape[3:]))
    layout = _Layout(header, shape, _compute_orientation(header, np.array(shape[:3])))
    _, height, width = np.array(shape)[layout.orientation[:, 0].argsort()].tolist()
    require_within_limits(width, height, layout.slice_count * shape[3])
    if math.prod(shape) * dtype.itemsize > MAX_VOXEL_BYTES:
        raise UnreadableImageError(
            f"the decompressed voxels need {math.prod(shape) * dtype.itemsize / 2**30:.2f} GiB, "
            f"which exceeds the limit of {MAX_VOXEL_BYTES >> 30} GiB",
            code="decompressed_size_limit",
        )
    return layout


def _compute_orientation(header: Any, shape: np.ndarray) -> np.ndarray:
    """Return the orientation array that slices a volume of `shape` in its acquisition plane.

    The slice axis is the axis with the largest voxel spacing, or the short axis of a thin slab.
    Otherwise the slices are axial.
    """
    from nibabel.orientations import io_orientation

    # Many writers leave qfac, which is pixdim[0], at 0. The standard treats that as 1.
    header["pixdim"] = [-1 if header["pixdim"][0] < 0 else 1, *np.abs(header["pixdim"][1:])]
    affine = np.nan_to_num(header.get_best_affine())
    stored_orientation = io_orientation(affine)
    if np.isnan(stored_orientation).any():
        affine = np.eye(4)
        stored_orientation = io_orientation(affine)
    axes = stored_orientation[:, 0].astype(int)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    normal = _AXIAL_NORMAL
    if 2 * shape.min() <= np.median(shape):
        normal = axes[shape.argmin()]
    if spacing.max() > _MIN_ANISOTROPY * np.median(spacing) and shape.min() > 1:
        normal = axes[spacing.argmax()]
    # nibabel's axes point right, anterior and superior, so all are reversed, except that axial
    # slices are numbered towards the head.
    flips = stored_orientation[:, 1] * np.where((axes == normal) & (normal == _AXIAL_NORMAL), 1, -1)
    return np.column_stack([np.argsort(_AXIS_ORDER_BY_NORMAL[normal])[axes], flips]).astype(int)


def _decode(stream: BinaryIO) -> tuple[np.ndarray, float, float]:
    """Return the voxels, black level and white level of a decompressed NIfTI `stream`."""
    from nibabel.orientations import apply_orientation

    header, shape, orientation = _read_layout(stream)
    dtype = header.get_data_dtype()
    stream.seek(max(header.get_data_offset(), header.single_vox_offset))
    content = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    for start in range(0, len(content), _READ_CHUNK_BYTES):
        chunk = content[start : start + _READ_CHUNK_BYTES]
        chunk[:] = np.frombuffer(stream.read(len(chunk)), np.uint8, len(chunk))
    stream.read(1)  # gzip verifies its checksum only at the end of the stream.
    is_rgb = bool(dtype.names)
    values = content.reshape(*shape[::-1], -1)[..., :3] if is_rgb else content.view(dtype)
    values = np.moveaxis(values.reshape(*shape[::-1], *values.shape[4:]), (3, 2, 1), (0, 1, 2))
    values = np.moveaxis(apply_orientation(values, orientation), 3, 0)
    if is_rgb:
        return values, 0, 255
    # After normalisation to this range, only the sign of the rescale slope has an effect.
    low, high = compute_intensity_range(plane for time_point in values for plane in time_point)
    return (values, high, low) if header["scl_slope"] < 0 else (values, low, high)
