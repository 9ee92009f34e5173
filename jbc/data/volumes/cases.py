"""Assign the image files that are slices of one volume to a bag, with a common intensity window."""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from jbc.data.bags import BAG
from jbc.data.dataset import MASKS, DataOptions, Dataset
from jbc.data.volumes.directories import BAG_SUFFIX, DIRECTORY_BAG
from jbc.data.volumes.grouping import Volume, build_volume_names, find_volumes
from jbc.data.volumes.laterality import SIDES, read_laterality
from jbc.data.volumes.phases import join_phases
from jbc.errors import InputError, format_truncated_list
from jbc.io.frames import File, Window
from jbc.io.images import nifti
from jbc.io.lesions import ImageRef, Lesion, get_frame
from jbc.runtime.progress import track_progress
from jbc.runtime.threads import map_in_threads

log = logging.getLogger(__name__)
IN_VOLUME = "in_volume"
"""The name of the boolean column that marks volume slices, present only if there are volumes."""
_PHASE_INDEX = "phase_index"


def assign_volume_bags(dataset: Dataset, options: DataOptions) -> Dataset:
    """Return `dataset` with each volume's files in slice order, with a bag name and a window.

    Localizers, projections and mask volumes are dropped. This step precedes pixel decoding.
    """
    cases, files = dataset.cases, dataset.files
    volumes: list[Volume] = []
    skip_reasons: dict[int, str] = {}
    may_have_volumes = dataset.has_dicom_headers or any(map(nifti.has_nifti_suffix, files))
    if may_have_volumes and not dataset.has_lesions:
        volumes, skip_reasons = find_volumes(files)
    as_bags = not options.bags_disabled
    if as_bags and not options.bags_requested:
        reason = _find_per_slice_reason(dataset, volumes)
        if reason:
            as_bags = False
            note = f"The slices of a series are scored individually, because {reason}."
            dataset = dataset.add_note(note)
    volumes = _select_volumes(volumes, as_bags, options.join_phases)
    if as_bags:
        _require_consistent_phases(cases, volumes, options.header_patients)
    rows, columns = order_volume_rows(
        cases, files, volumes, skip_reasons, as_bags, options.dicom_as_stored
    )
    dataset = dataset.assign(**columns).take(rows)
    for note in _describe_volumes(volumes, skip_reasons):
        dataset = dataset.add_note(note)
    return dataset


def get_volume_mask(cases: pd.DataFrame) -> np.ndarray:
    """Return a boolean mask of the `cases` that are slices of a volume."""
    return np.asarray(cases.get(IN_VOLUME, np.zeros(len(cases))), bool)


def keep_central_slice_hashes(dataset: Dataset) -> Dataset:
    """Return `dataset` with perceptual hashes only for each volume's central one or two slices.

    Images outside volumes are unchanged. Slices near the ends of a volume contain little more than
    the body contour, so the hashes of such slices would match across patients by chance, and merge
    all patients into one group of duplicates.
    """
    cases = dataset.cases
    if not dataset.has_volumes:
        return dataset
    multi_frame_paths = cases["path"].where(cases.get("frame", 0 * cases.index) > 0, "")
    volumes = cases.groupby([BAG, multi_frame_paths, *cases.filter([_PHASE_INDEX])])
    is_off_centre = (volumes.cumcount() - volumes.cumcount(ascending=False)).abs() > 1
    hashes = cases["signature"].mask(get_volume_mask(cases) & is_off_centre, "")
    return dataset.assign(signature=hashes)


def select_representative_rows(cases: pd.DataFrame) -> pd.DataFrame:
    """Return one row of `cases` per volume, and one row per file that is not in a volume.

    A volume's row has the bag name as `id` and `path`, and comes from a slice with a perceptual
    hash if any slice has a hash.
    """
    in_volume = get_volume_mask(cases)
    renamed = cases.assign(
        **{column: cases[column].mask(in_volume, cases.get(BAG)) for column in ("id", "path")}
    )
    order = np.argsort(in_volume & (cases["signature"] == "").to_numpy(), kind="stable")
    return renamed.iloc[order].drop_duplicates("path").sort_index()


def list_blank_ids(cases: pd.DataFrame, is_blank: np.ndarray) -> list[str]:
    """Return the ids of the images marked in `is_blank`, and of volumes with only blank slices."""
    ids = cases["id"].mask(get_volume_mask(cases), cases.get(BAG))
    is_all_blank = pd.Series(is_blank, cases.index, bool).groupby(ids).transform("all")
    return list(ids[is_all_blank].unique())


def group_unlabelled_volumes(
    sources: Sequence[ImageRef], options: DataOptions, as_bags: bool
) -> tuple[np.ndarray, list[ImageRef], np.ndarray | None]:
    """Find the volumes among the images `sources`, as `assign_volume_bags` does for a dataset.

    Returns:
        The indices of the retained `sources`, in slice order; all `sources`, each with the window
        of the enclosing volume; and the bag name of each source, or None if `as_bags` is false.
    """
    frames = [get_frame(source) for source in sources]
    files: list[File] = []
    for source, frame in zip(sources, frames, strict=True):
        # A lesion, an array or a single frame is not a volume, so use an empty placeholder.
        if isinstance(source, Lesion) or isinstance(frame.file, np.ndarray) or frame.number:
            files.append(b"")
        else:
            files.append(frame.file)
    paths = [
        str(file if isinstance(file, Path) else number) for number, file in enumerate(files, 1)
    ]
    cases = pd.DataFrame({"path": paths, BAG: ""})

    volumes, skip_reasons = find_volumes(files)
    volumes = _select_volumes(volumes, as_bags, options.join_phases)
    for note in _describe_volumes(volumes, skip_reasons):
        log.info(note)
    rows, columns = order_volume_rows(
        cases, files, volumes, skip_reasons, as_bags, options.dicom_as_stored
    )
    cases = cases.assign(**{"window": None} | columns)
    images = [
        replace(frame, window=window) if window else source
        for source, frame, window in zip(sources, frames, cases["window"], strict=True)
    ]
    return rows, images, cases[BAG].to_numpy() if as_bags else None


def order_volume_rows(
    cases: pd.DataFrame,
    files: Sequence[File],
    volumes: Sequence[Volume],
    skipped_rows: Collection[int],
    as_bags: bool,
    as_stored: bool,
) -> tuple[np.ndarray, dict[str, object]]:
    """Compute the row order, and the bag and window columns, for a table of image files.

    Args:
        cases: The `path` and optionally the `bag` of each file. A user-assigned bag is preserved,
            and may contain several volumes.
        files: The file of each row.
        volumes: The volumes among `files`.
        skipped_rows: The indices of the rows to drop.
        as_bags: Whether each volume becomes a bag. If false, only the windows are assigned.
        as_stored: The value of `data.dicom_as_stored`.

    Returns:
        The indices of the retained rows, in order, and the new columns for all rows.
    """
    paths = list(cases["path"])
    row_count = len(paths)
    windows = _compute_row_windows(volumes, row_count, as_stored)
    columns: dict[str, object] = {"window": windows} if volumes else {}

    bags = np.array(cases.get(BAG, [""] * row_count), object)
    in_directory = bags == DIRECTORY_BAG
    is_unnamed = in_directory | (bags == "")
    in_volume = np.zeros(row_count, bool)
    phase_indices = np.zeros(row_count, int)
    sort_keys = np.arange(row_count, dtype=float)
    bagged_volumes = volumes if as_bags else []
    for volume, name in zip(bagged_volumes, build_volume_names(bagged_volumes, paths), strict=True):
        rows = volume.rows
        bags[rows] = np.where(is_unnamed[rows], name, bags[rows])
        in_volume[rows] = True
        # Fractional keys put the slices in order at the position of the volume's first file.
        sort_keys[rows] = min(rows) + np.arange(len(rows)) / len(rows)
        for phase_index, phase in enumerate(volume.phases):
            phase_indices[phase.rows] = phase_index

    # The other files in a listed directory form one bag per parent directory and breast.
    if other_rows := np.flatnonzero(in_directory & ~in_volume).tolist():
        suffixes = np.array(cases.get(BAG_SUFFIX, [""] * row_count), object)
        bags[other_rows] = [
            Path(paths[row]).parent.as_posix() + suffixes[row] for row in other_rows
        ]
        in_volume[other_rows] = ~_find_exam_views([files[row] for row in other_rows])
    if bagged_volumes or in_directory.any():
        columns |= {BAG: bags, IN_VOLUME: in_volume, "window": windows}
    if phase_indices.any():
        columns[_PHASE_INDEX] = phase_indices
    order = np.argsort(sort_keys)
    return order[~np.isin(order, list(skipped_rows))], columns


def _compute_row_windows(volumes: Sequence[Volume], row_count: int, as_stored: bool) -> np.ndarray:
    """Return an object array with the window of each row's volume, or None for other rows."""
    row_windows = np.full(row_count, None)
    windows = map_in_threads(partial(_compute_window, as_stored=as_stored), volumes)
    for volume, window in zip(
        volumes, track_progress(windows, "Finding windows", len(volumes)), strict=True
    ):
        for row in volume.rows:
            row_windows[row] = window
    return row_windows


def _compute_window(volume: Volume, as_stored: bool) -> Window | None:
    """Return the intensity window of `volume`, or None for DICOM if `as_stored` is true."""
    return None if as_stored and volume.headers else volume.compute_window()


def _select_volumes(volumes: list[Volume], as_bags: bool, joins_phases: bool) -> list[Volume]:
    """Return the volumes whose files share a window, with DCE phases joined if `joins_phases`.

    If `as_bags` is false, only NIfTI phases share a window, as the slices of a 4-D file do.
    """
    if not as_bags:
        volumes = [volume for volume in volumes if not volume.headers]
    if joins_phases:
        volumes = join_phases(volumes)
    return [volume for volume in volumes if as_bags or volume.phases]


def _find_exam_views(files: Sequence[File]) -> np.ndarray:
    """Return a mask of the `files` whose directory contains mammograms or both breasts."""
    paths = [Path(str(file)) for file in files]
    sides, exam_directories = defaultdict(set), set()
    for path in paths:
        laterality = read_laterality(path, path.parent)
        sides[path.parent].add(laterality.side)
        if laterality.is_mammogram or sides[path.parent].issuperset(SIDES):
            exam_directories.add(path.parent)
    return np.array([path.parent in exam_directories for path in paths])


def _require_consistent_phases(
    cases: pd.DataFrame, volumes: Sequence[Volume], uses_header_patients: bool
) -> None:
    """Raise `InputError` if the phases of a joined study have different labels or patients.

    Such phases cannot be separate volumes in training, because prediction has no labels to compare
    and would join the same phases.
    """
    for volume in volumes:
        if not volume.phases:
            continue
        first_rows = cases.iloc[[phase.rows[0] for phase in volume.phases]]
        # A patient id in the headers later merges the ids that came from series directories.
        has_header_id = any(header.acquisition.study_key[0] for header in volume.headers)
        columns = ["label"] if has_header_id and uses_header_patients else ["label", "patient"]
        for column in columns:
            value_count = first_rows[column][first_rows[column] != ""].nunique()
            if value_count > 1:
                raise InputError(
                    f"{format_truncated_list(first_rows['path'], 3)} appear to be the phases of "
                    f"one DCE study, but have more than one {column} ({value_count} distinct "
                    f"values). Assign one {column} to all phases, or score each volume separately "
                    "with --set data.join_phases=false.",
                    code="inconsistent_phases",
                )


def _describe_volumes(volumes: Sequence[Volume], skip_reasons: dict[int, str]) -> list[str]:
    """Return the notes that count the skipped files and the joined DCE phases."""
    notes = []
    if skip_reasons:
        counts = sorted(Counter(skip_reasons.values()).items())
        summary = format_truncated_list(f"{reason} ({count})" for reason, count in counts)
        notes.append(f"Skipped: {summary}.")
    if phase_counts := [len(volume.phases) for volume in volumes if volume.phases]:
        notes.append(
            f"{sum(phase_counts)} volumes are the DCE phases of {len(phase_counts)} studies, and "
            "a study's phases share one window (data.join_phases)."
        )
    return notes


def _find_per_slice_reason(dataset: Dataset, volumes: Sequence[Volume]) -> str:
    """Return the reason to score DICOM slices individually, or "" if series can become bags."""
    labels = dataset.cases["label"].to_numpy()
    depths_by_series: dict[object, dict[str, set[float]]] = defaultdict(lambda: defaultdict(set))
    for volume in volumes:
        if not volume.headers or len(volume.rows) < 2:
            continue
        if dataset.has_masks and any(dataset.cases[MASKS].iloc[volume.rows]):
            return "the slices have masks"
        for label, header in zip(labels[volume.rows], volume.headers, strict=True):
            depths_by_series[header.series_key][label].add(header.depth)
    for depths_by_label in depths_by_series.values():
        # Slices of different classes at the same depth belong to different patients, whose ids an
        # anonymizer made equal.
        if len(depths_by_label) > 1 and not set.intersection(*depths_by_label.values()):
            return "one series has slices of several classes"
    return ""
