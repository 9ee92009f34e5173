"""Group image files into volumes by header metadata, and order the slices of each volume."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from jbc.data.volumes.phase_names import is_mask_name
from jbc.errors import InputError
from jbc.io.dicom import SliceMetadata, compute_volume_window, read_slice_metadata
from jbc.io.dicom.acquisition import LOCALIZERS, TOMOGRAPHIC_MODALITIES, is_localizer_name
from jbc.io.frames import File, Window, open_file
from jbc.io.images import list_frame_numbers, nifti
from jbc.runtime.progress import track_progress

_MAX_LOCALIZER_POSITIONS_PER_PLANE = 32


class Volume(NamedTuple):
    """A DICOM series, a multi-frame DICOM file, a NIfTI file, or the joined phases of a study."""

    rows: list[int]
    """The indices of the volume's files among all files, in slice order."""
    files: list[File]
    headers: list[SliceMetadata]
    """The DICOM metadata of each file, or [] for NIfTI files."""
    phases: tuple["Volume", ...] = ()
    """The volumes that were joined, if this is a dynamic contrast-enhanced (DCE) study."""

    def compute_window(self) -> Window | None:
        """Return the intensity window for all slices, or None for a single NIfTI file."""
        if self.headers:
            return compute_volume_window(self.files, self.headers)
        return nifti.compute_window(self.files) if self.phases else None


def find_volumes(files: Sequence[File]) -> tuple[list[Volume], dict[int, str]]:
    """Return the volumes among `files`, and the skip reason of each excluded file by file index.

    Only the headers are read.
    """
    headers = [
        read_slice_metadata(file) for file in track_progress(files, "Reading headers", len(files))
    ]
    skip_reasons = _find_skipped_files(files, headers)
    volumes = []
    slices_by_series: dict[object, list[tuple[Any, ...]]] = defaultdict(list)
    for row, (file, header) in enumerate(zip(files, headers, strict=True)):
        if row in skip_reasons:
            continue
        if not header:
            if _is_nifti_volume(file):
                volumes.append(Volume([row], [file], []))
        elif header.frame_count > 1:
            volumes.append(Volume([row], [file], [header]))
        elif header.frame_count == 1 and isinstance(file, Path):
            series_slices = slices_by_series[file.parent, header.series_key]
            series_slices.append((header.temporal_position, header.depth, row, header))
    for series_slices in slices_by_series.values():
        _, depths, rows, slice_headers = zip(*sorted(series_slices), strict=True)
        if len(set(depths)) > 1:
            volumes.append(Volume(list(rows), [files[row] for row in rows], list(slice_headers)))
    return sorted(volumes, key=lambda volume: min(volume.rows)), skip_reasons


def build_volume_names(volumes: Sequence[Volume], paths: Sequence[str]) -> list[str]:
    """Return a unique name for each volume, given the `paths` of all files.

    The name is the path of a single file, or the directory of a series. Equal names are
    disambiguated by the series number, and then by a counter.
    """
    volume_counts = Counter(
        directory for volume in volumes for directory in Path(paths[volume.rows[0]]).parents
    )
    names = [_get_base_name(volume, paths, volume_counts) for volume in volumes]
    name_counts = Counter(names)
    for index, volume in enumerate(volumes):
        if volume.headers and name_counts[names[index]] > 1:
            names[index] += f"#series{volume.headers[0].series_number}"

    name_counts = Counter(names)
    occurrences = Counter[str]()
    for index, name in enumerate(names):
        occurrences[name] += 1
        if name_counts[name] > 1:
            names[index] += f"-{occurrences[name]}"
    return names


def _find_skipped_files(
    files: Sequence[File], headers: Sequence[SliceMetadata | None]
) -> dict[int, str]:
    """Return the skip reason of each localizer, projection and mask volume, by file index.

    The result is empty if every file would otherwise be skipped.
    """
    skip_reasons = {}
    series: dict[object, dict[int, SliceMetadata]] = defaultdict(dict)
    for row, (file, header) in enumerate(zip(files, headers, strict=True)):
        if header and header.skip_reason:
            skip_reasons[row] = header.skip_reason
        elif not isinstance(file, Path):
            continue
        elif header and header.acquisition.modality in TOMOGRAPHIC_MODALITIES:
            if header.series_uid or header.series_number:
                series_key = header.series_uid, header.series_number
                series[file.parent, header.acquisition.study_key, series_key][row] = header
        elif nifti.has_nifti_suffix(file):
            if is_localizer_name(nifti.get_stem(file)):
                skip_reasons[row] = LOCALIZERS
            elif is_mask_name(file.name) and nifti.is_label_map(file):
                skip_reasons[row] = "mask volumes"
    for headers_by_row in series.values():
        skip_reasons |= dict.fromkeys(_find_unnamed_localizers(headers_by_row), LOCALIZERS)
    return skip_reasons if len(skip_reasons) < len(files) else {}


def _find_unnamed_localizers(series: dict[int, SliceMetadata]) -> list[int]:
    """Return the rows of `series` that are localizer images, judging by the image planes.

    All images of a short three-plane series are localizers. In any other series that has a stack of
    slices, an image that is alone in its plane is a localizer.
    """
    rows_by_plane, position_counts = defaultdict(list), Counter[int]()
    for row, header in series.items():
        for plane in header.planes:
            rows_by_plane[plane].append(row)
            position_counts[plane] += header.frame_count // len(header.planes)
    longest_stack = max(position_counts.values())
    if len(position_counts) == 3 and longest_stack <= _MAX_LOCALIZER_POSITIONS_PER_PLANE:
        return list(series)
    if longest_stack == 1:
        return []
    single_image_planes = [plane for plane, count in position_counts.items() if count == 1]
    return [rows_by_plane[plane][0] for plane in single_image_planes]


def _get_base_name(volume: Volume, paths: Sequence[str], volume_counts: Counter[Path]) -> str:
    """Return the name of `volume` before disambiguation.

    `volume_counts` is the number of volumes below each directory. A DCE study is named after the
    enclosing directory if the directory has no other volume, and otherwise after the first phase.
    """
    first_path = Path(paths[volume.rows[0]])
    if not volume.phases:
        return paths[volume.rows[0]] if len(volume.rows) == 1 else first_path.parent.as_posix()
    phase_paths = [Path(paths[phase.rows[0]]) for phase in volume.phases]
    for directory in first_path.parents[:2]:
        contains_all_phases = all(path.is_relative_to(directory) for path in phase_paths)
        if contains_all_phases and directory.name and volume_counts[directory] == 1:
            return directory.as_posix()
    return _get_base_name(volume.phases[0], paths, volume_counts) + "#dce"


def _is_nifti_volume(file: File) -> bool:
    """Return whether `file` is a readable NIfTI file with more than one slice."""
    with suppress(InputError, OSError), open_file(file) as stream:
        return nifti.is_nifti(stream) and len(list_frame_numbers(file)) > 1
    return False
