"""Join the volumes that are the phases of one dynamic contrast-enhanced (DCE) MR study."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jbc.data.volumes.grouping import Volume
from jbc.data.volumes.phase_names import (
    PhaseName,
    has_subject_id,
    is_other_sequence,
    is_visit_name,
    parse_phase_index,
    parse_phase_name,
)
from jbc.io.images import nifti
from jbc.io.nnunet import read_channel_names

_POSITION_TOLERANCE_MM = 5.0
_PARAMETER_RELATIVE_TOLERANCE = 0.1
_MAX_INDEXED_PHASES = 32


class _Candidate(NamedTuple):
    """A volume that may be a phase, with the attributes that must match across phases."""

    volume: Volume
    file: Path
    """The absolute path of the volume's first file."""
    name: PhaseName
    positions: np.ndarray
    """The corners of the voxel grid in patient coordinates, in millimetres."""
    contrast_parameters: tuple[float, ...] = ()
    shape: tuple[int, ...] = ()


_Groups = dict[Hashable, list[_Candidate]]


def join_phases(volumes: Sequence[Volume]) -> list[Volume]:
    """Return `volumes` with the phases of each study replaced by one volume.

    Only headers and paths are used, so training and prediction join the same files.
    """
    on_disk = [volume for volume in volumes if isinstance(volume.files[0], Path)]
    nifti_volumes = [volume for volume in on_disk if not volume.headers]
    nifti_candidates = [*_read_nifti_candidates(nifti_volumes)]
    studies = [
        *_group_dicom_series([volume for volume in on_disk if volume.headers]),
        *_group_by_phase_name(nifti_candidates),
    ]
    joined_rows = {phase.volume.rows[0] for study in studies for phase in study}
    remaining = [item for item in nifti_candidates if item.volume.rows[0] not in joined_rows]
    studies += _group_by_phase_index(remaining)
    joined_rows = {phase.volume.rows[0] for study in studies for phase in study}
    result = [volume for volume in volumes if volume.rows[0] not in joined_rows]
    result += map(_concatenate_phases, studies)
    return sorted(result, key=lambda volume: min(volume.rows))


def _group_dicom_series(volumes: Sequence[Volume]) -> Iterator[list[_Candidate]]:
    """Yield the phases of each DCE study among the DICOM `volumes`."""
    groups: _Groups = defaultdict(list)
    for volume in volumes:
        header, file = volume.headers[0], _get_absolute_path(volume)
        acquisition, directory = header.acquisition, file.parent
        description = acquisition.description or directory.name
        derivation = " ".join(acquisition.image_type[2:])
        if acquisition.modality != "MR" or is_other_sequence(f"{description} {derivation}"):
            continue
        name = parse_phase_name(description)
        name = name._replace(has_marker=name.has_marker or acquisition.has_phase_tags)
        patient_id, study_uid, _ = acquisition.study_key
        # Series in sibling directories are joined if their DICOM ids show that they belong to one
        # study.
        joins_siblings = study_uid or (patient_id and not is_visit_name(directory.name))
        key = (
            directory.parent if joins_siblings else _get_directory_key(directory),
            acquisition.study_key,
            acquisition.protocol_key,
            acquisition.image_type[:1],
            header.planes,
            name.series_key,
        )
        corners = np.array([slice_header.position for slice_header in volume.headers])
        positions = np.array([corners.min(0), corners.max(0)])
        groups[key].append(
            _Candidate(volume, file, name, positions, acquisition.contrast_parameters)
        )
    for group in _split_by_geometry(groups):
        for series in _split_repeated_series(group):
            phases = _select_named_phases(series)
            if not phases and _is_repeated_protocol(series):
                phases = series
            if len(phases) > 1:
                yield phases


def _split_repeated_series(group: list[_Candidate]) -> list[list[_Candidate]]:
    """Return `group` split by directory if a series occurs in several directories, else `[group]`.

    A repeated series is a copy, or belongs to another study with the same anonymized ids.
    """
    directories_by_series = defaultdict(set)
    by_directory = defaultdict(list)
    for candidate in group:
        header = candidate.volume.headers[0]
        series = header.series_number, header.acquisition.description, candidate.name
        if header.series_number or not header.acquisition.study_key[1]:
            directories_by_series[series].add(candidate.file.parent)
        by_directory[candidate.file.parent].append(candidate)
    if any(len(directories) > 1 for directories in directories_by_series.values()):
        return [*by_directory.values()]
    return [group]


def _is_repeated_protocol(series: list[_Candidate]) -> bool:
    """Return whether `series`, which have no phase markers, are repeats of one MR sequence.

    All series names must have equal tokens, and `series[0]` must have a description or contrast
    parameters.
    """
    acquisition = series[0].volume.headers[0].acquisition
    is_specified = acquisition.description or any(acquisition.contrast_parameters)
    return bool(is_specified) and len({candidate.name.tokens for candidate in series}) == 1


def _read_nifti_candidates(volumes: Sequence[Volume]) -> Iterator[_Candidate]:
    """Yield a candidate for each 3-D NIfTI volume that is not named as a non-DCE sequence."""
    get_channel_names = cache(read_channel_names)
    for volume in volumes:
        file = _get_absolute_path(volume)
        stem = nifti.get_stem(file)
        _, index = parse_phase_index(stem) or ("", -1)
        channel_name = get_channel_names(file.parent.parent).get(str(index), "")
        if is_other_sequence(stem) or is_other_sequence(str(channel_name)):
            continue
        grid = nifti.read_grid(file)
        if grid.time_point_count == 1:
            yield _Candidate(volume, file, parse_phase_name(stem), grid.corners, shape=grid.shape)


def _group_by_phase_name(candidates: Sequence[_Candidate]) -> Iterator[list[_Candidate]]:
    """Yield each study's NIfTI phases, named as `P1_pre`, `P1_post1` or as `pre/P1`, `post1/P1`."""
    groups: _Groups = defaultdict(list)
    for candidate in candidates:
        name, directory = candidate.name, candidate.file.parent
        directory_name = parse_phase_name(directory.name)
        if _is_phase_directory(directory) and not name.has_marker:
            name = directory_name._replace(tokens=name.tokens)
        elif not (name.has_marker or "t1" in name.tokens):
            continue
        groups[_get_directory_key(directory), name.series_key].append(candidate._replace(name=name))
    for group in _split_by_geometry(groups):
        phases = _select_named_phases(group)
        names = [phase.name for phase in phases]
        if len({phase.file for phase in phases}) > 1 and (
            _is_one_subject(phases[0].file, " ".join(names[0].tokens))
            or sum(name.is_pre_contrast for name in names) == 1
            or all(name.is_numbered_phase for name in names)
        ):
            yield phases


def _group_by_phase_index(candidates: Sequence[_Candidate]) -> Iterator[list[_Candidate]]:
    """Yield each study's NIfTI phases, for files numbered as `P1_0000` and `P1_0001`.

    Names such as `case_0000` and `case_0001` are not grouped, because the prefix has no subject id.
    """
    groups: _Groups = defaultdict(list)
    indices = {}
    for candidate in candidates:
        parsed = parse_phase_index(nifti.get_stem(candidate.file))
        if parsed and _is_one_subject(candidate.file, parsed[0]):
            groups[candidate.file.parent, parsed[0]].append(candidate)
            indices[candidate.file] = parsed[1]
    for group in _split_by_geometry(groups):
        numbers = sorted({indices[candidate.file] for candidate in group})
        # Two files numbered 1 and 2 are more often two visits or two lesions.
        starts_as_phases = numbers[:2] == [0, 1] or numbers[:3] == [1, 2, 3]
        if starts_as_phases and numbers[-1] < _MAX_INDEXED_PHASES:
            yield group


def _is_phase_directory(directory: Path) -> bool:
    name = parse_phase_name(directory.name)
    return name.has_marker and not name.series_key


def _get_directory_key(directory: Path) -> Path:
    """Return the parent of a `directory` that is named only by a phase, or else `directory`."""
    return directory.parent if _is_phase_directory(directory) else directory


def _is_one_subject(file: Path, shared_name: str) -> bool:
    """Return whether `shared_name`, or else the directory of `file`, contains a subject id."""
    return has_subject_id(shared_name) or _is_subject_directory(_get_directory_key(file.parent))


def _is_subject_directory(directory: Path) -> bool:
    """Return whether the name of `directory` contains a subject id.

    A single digit, as in `1` or `0_benign`, denotes a class unless a sibling directory's name
    starts with two digits.
    """
    match = re.fullmatch(r"\d(?:([-_. ])\D*)?", directory.name)
    if not match:
        return has_subject_id(directory.name)
    suffix_pattern = f"{match[1]}*" if match[1] else ""
    return any(directory.parent.glob(f"[0-9][0-9]{suffix_pattern}/"))


def _select_named_phases(group: list[_Candidate]) -> list[_Candidate]:
    """Return the candidates in `group` whose name tokens also occur with a phase marker.

    For example, both `T1 FS post` and the unmarked `T1 FS` are returned if `group` contains both.
    """
    marked_tokens = {candidate.name.tokens for candidate in group if candidate.name.has_marker}
    return [candidate for candidate in group if candidate.name.tokens in marked_tokens]


def _split_by_geometry(groups: _Groups) -> Iterator[list[_Candidate]]:
    """Yield the subsets of each group, of size 2 or more, that share grid and contrast settings."""
    for group in groups.values():
        clusters: list[list[_Candidate]] = []
        for candidate in group:
            for cluster in clusters:
                if _is_same_acquisition(cluster[0], candidate):
                    cluster.append(candidate)
                    break
            else:
                clusters.append([candidate])
        yield from (cluster for cluster in clusters if len(cluster) > 1)


def _is_same_acquisition(first: _Candidate, second: _Candidate) -> bool:
    parameters = first.contrast_parameters, second.contrast_parameters
    return (
        first.shape == second.shape
        and np.allclose(first.positions, second.positions, rtol=0, atol=_POSITION_TOLERANCE_MM)
        and np.allclose(*parameters, rtol=_PARAMETER_RELATIVE_TOLERANCE)
    )


def _concatenate_phases(candidates: list[_Candidate]) -> Volume:
    """Return one volume that concatenates the phases `candidates`.

    Phases are sorted by series number, then with the pre-contrast phase first, then by path.
    """

    def get_sort_key(candidate: _Candidate) -> tuple[object, ...]:
        series_numbers = [header.series_number for header in candidate.volume.headers[:1]]
        path = str(candidate.file)
        return series_numbers, not candidate.name.is_pre_contrast, len(path), path

    phases = [candidate.volume for candidate in sorted(candidates, key=get_sort_key)]
    return Volume(
        rows=[row for phase in phases for row in phase.rows],
        files=[file for phase in phases for file in phase.files],
        headers=[header for phase in phases for header in phase.headers],
        phases=tuple(phases),
    )


def _get_absolute_path(volume: Volume) -> Path:
    """Return the absolute path of the first file of `volume`.

    Symbolic links are not resolved, because the link names identify the phases.
    """
    return Path(os.path.abspath(str(volume.files[0])))  # noqa: PTH100
