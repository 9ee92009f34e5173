"""Read the geometry of DICOM slices, and compute one intensity window for a whole volume."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jbc.io.dicom.acquisition import (
    TOMOGRAPHIC_MODALITIES,
    Acquisition,
    get_skip_reason,
    read_acquisition,
)
from jbc.io.dicom.display import (
    get_declared_window,
    get_first_number,
    get_functional_group,
    read_modality_values,
)
from jbc.io.dicom.header import is_dicom, read_header, validate_image_header
from jbc.io.frames import File, Window, compute_intensity_range, open_file

if TYPE_CHECKING:
    from pydicom import Dataset

_SERIES_KEYWORDS = (
    "PatientID",
    "StudyInstanceUID",
    "SeriesInstanceUID",
    "SeriesNumber",
    "Rows",
    "Columns",
)


@dataclass(frozen=True, repr=False)
class SliceMetadata:
    """The header values of a DICOM file that contains one slice or all slices of a volume."""

    series_key: tuple[object, ...]
    """The key of the slice's volume. The key contains ids, and is never written to disk."""
    series_number: int
    frame_count: int
    depth: float
    """The position along the slice normal in millimetres, or else the instance number."""
    temporal_position: float
    skip_reason: str
    """The reason to exclude the image (see `get_skip_reason`), or "" for a diagnostic image."""
    display_settings: frozenset[object]
    """The distinct VOI settings of the frames: a `Window`, the hash of a LUT, or None."""
    series_uid: str
    position: tuple[float, ...]
    """The patient coordinates of the first frame in millimetres, or zeros."""
    planes: frozenset[int]
    """The patient axes that are nearest to the normals of the frames."""
    acquisition: Acquisition


def read_slice_metadata(file: File) -> SliceMetadata | None:
    """Return the slice metadata of `file`, for a tomographic or non-diagnostic DICOM image.

    The result is None for any other file. Damage to a file is reported later, when the pixels are
    decoded.
    """
    with suppress(Exception), open_file(file) as stream:
        if is_dicom(stream):
            return _parse_slice_metadata(read_header(stream).tags)
    return None


def compute_volume_window(files: Sequence[File], slices: Sequence[SliceMetadata]) -> Window | None:
    """Return one window for the volume in `files`, or None if all `slices` have one VOI setting.

    With separate windows, an empty slice would be as bright as a slice through the lesion. The
    files are decoded only if a slice does not declare a window.
    """
    settings = frozenset().union(*(metadata.display_settings for metadata in slices))
    if len(settings) == 1 and None not in settings:
        return None
    windows = [setting for setting in settings if isinstance(setting, tuple)]
    if len(windows) == len(settings):
        return min(low for low, _ in windows), max(high for _, high in windows)
    return compute_intensity_range(
        values for file in files for values in _iterate_readable_frames(file)
    )


def _parse_slice_metadata(tags: "Dataset") -> SliceMetadata | None:
    """Return the `SliceMetadata` of `tags`, or None for a diagnostic, non-tomographic image."""
    frame_count, acquisition = validate_image_header(tags), read_acquisition(tags)
    skip_reason = get_skip_reason(tags, acquisition)
    if not (skip_reason or _is_tomographic(tags, frame_count)):
        return None
    position = get_functional_group(tags, 0, "PlanePositionSequence").get("ImagePositionPatient")
    normals = [_compute_normal(tags, index) for index in range(frame_count)]
    normal = normals[0]
    normal_axis = np.abs(normal).argmax()
    depth = get_first_number(tags, "InstanceNumber") or 0
    if position:
        depth = round(np.sign(normal[normal_axis]) * normal @ np.array(position, float), 3)
    return SliceMetadata(
        series_key=(*(str(tags.get(keyword) or "") for keyword in _SERIES_KEYWORDS), normal_axis),
        series_number=int(get_first_number(tags, "SeriesNumber") or 0),
        frame_count=frame_count,
        depth=depth,
        temporal_position=get_first_number(tags, "TemporalPositionIdentifier") or 0,
        skip_reason=skip_reason,
        display_settings=frozenset(_get_voi_setting(tags, index) for index in range(frame_count)),
        series_uid=str(tags.get("SeriesInstanceUID") or ""),
        position=tuple(float(coordinate) for coordinate in position or (0, 0, 0)),
        planes=frozenset(int(np.abs(vector).argmax()) for vector in normals),
        acquisition=acquisition,
    )


def _compute_normal(tags: "Dataset", index: int) -> np.ndarray:
    """Return the normal of frame `index`. A frame without an orientation is axial."""
    group = get_functional_group(tags, index, "PlaneOrientationSequence")
    cosines = group.get("ImageOrientationPatient") or (1, 0, 0, 0, 1, 0)
    row_direction, column_direction = np.array(cosines, float).reshape(2, 3)
    return np.cross(row_direction, column_direction)


def _is_tomographic(tags: "Dataset", frame_count: int) -> bool:
    """Return whether `tags` describe slices of a volume.

    A frame count above 1 is not sufficient, because a cine loop also has several frames. A shared
    series is not sufficient, because the views of a mammogram may also belong to one series.
    """
    from pydicom.uid import UID

    type_text = f"{UID(str(tags.SOPClassUID)).name} {tags.get('ImageType')}".upper()
    if "SLIDE" in type_text or "GENERATED_2D" in type_text:
        return False
    if tags.get("Modality") in TOMOGRAPHIC_MODALITIES:
        return True
    if "TOMO" in type_text or "VOLUME" in type_text:
        return True
    return frame_count == 1 and bool(tags.get("ImagePositionPatient"))


def _get_voi_setting(tags: "Dataset", index: int) -> int | Window | None:
    """Return the hash of the VOI LUT of frame `index`, else the frame's window, else None."""
    group = get_functional_group(tags, index, "FrameVOILUTSequence")
    if tables := group.get("VOILUTSequence"):
        entries = tables[0].get("LUTData") or b""
        return hash(entries if isinstance(entries, bytes) else tuple(entries))
    if window := get_declared_window(group):
        center, width = window
        return center - width / 2, center + width / 2
    return None


def _iterate_readable_frames(file: File) -> Iterator[np.ndarray]:
    """Yield the frames of `file` in modality units, stopping silently at the first error."""
    with suppress(Exception), open_file(file) as stream:
        header = read_header(stream)
        for index in range(validate_image_header(header.tags)):
            yield read_modality_values(stream, header, index)
