"""Determine the patient of each instance from a source's tables, paths and DICOM headers."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jbc.data import mias
from jbc.data.breakhis import parse_breakhis_patients
from jbc.data.csv.columns import PATIENT_HEADER_TIERS
from jbc.data.csv.parsing import is_table_file, normalize_column_name
from jbc.data.csv.unlabelled import read_row_patients
from jbc.data.dataset import DataOptions, Dataset, InstanceType
from jbc.data.directories import infer_path_patients
from jbc.data.labels import standardize_spelling
from jbc.data.links import find_linked_groups
from jbc.data.sources.spec import get_table_root, list_source_paths, list_source_tables
from jbc.data.vectors import is_archive
from jbc.data.vectors.cases import read_vector_patients
from jbc.errors import InputError, format_truncated_list
from jbc.io.dicom import read_identity


def find_patients(
    source: Any, dataset: Dataset, options: DataOptions, required_by: str = ""
) -> pd.Series:
    """Return the patient id of each case of `dataset`, read from `source`, or "" if unknown.

    Raises:
        InputError: If a patient is unknown and `required_by`, the name of an option, is set.
    """
    ids = dataset.cases["id"]
    if options.has_independent_cases:
        return ids
    if dataset.instance_type is InstanceType.ROW:
        patients = pd.Series(_read_row_patients(source, options), ids.index)
        remedy = "--patient COLUMN"
    else:
        patients = _find_file_patients(source, dataset.cases["path"], options)
        remedy = "a pattern such as --pattern '{patient}_*', or a manifest and --patient COLUMN"
    unassigned_ids = ids[patients == ""]
    if required_by and len(unassigned_ids):
        raise InputError(
            f"{required_by} requires a patient id for every input, but the id is missing for "
            f"{len(unassigned_ids)} of {len(ids)} inputs: "
            f"{format_truncated_list(unassigned_ids, 3)}. Pass {remedy}.",
            code="missing_patient_ids",
        )
    return standardize_spelling(patients)


def make_paths_relative(paths: pd.Series, source: Any) -> tuple[Path, pd.Series]:
    """Return the common root of the non-table items of `source`, and `paths` relative to it."""
    items = [path for path in list_source_paths(source) if not is_table_file(path)]
    directories = [path if path.is_dir() else path.parent for path in items]
    # Unlike Path.resolve, abspath does not follow symbolic links.
    absolute_paths = [os.path.abspath(path) for path in directories or paths]  # noqa: PTH100
    root = Path(os.path.commonpath(absolute_paths))
    return root, paths.map(lambda path: Path(os.path.relpath(path, root)).as_posix())


def _find_file_patients(source: Any, paths: pd.Series, options: DataOptions) -> pd.Series:
    """Return the patient id of each of `paths`, from a manifest in `source` or from the path."""
    patient_by_path: dict[str, str] = {}
    for table in list_source_tables(source):
        rows, root = read_row_patients(table, options, lists_images=True), get_table_root(table)
        for path, patient in zip(rows["path"], rows["patient"], strict=True):
            patient_by_path[str(root / path)] = patient
    patients = paths.map(lambda path: patient_by_path.get(path, ""))
    unlisted_paths = paths[~paths.isin(patient_by_path) & (paths != "")]
    if len(unlisted_paths):
        root, relative_paths = make_paths_relative(unlisted_paths, source)
        patients[unlisted_paths.index] = _parse_path_patients(root, relative_paths, options)
    return _merge_header_patients(patients, paths)


def _parse_path_patients(root: Path, paths: pd.Series, options: DataOptions) -> pd.Series:
    """Return the patients in BreaKHis or mini-MIAS file names, or else in the directory layout."""
    if not options.pattern:
        breakhis_patients = parse_breakhis_patients(paths)
        if breakhis_patients.notna().all():
            return breakhis_patients
        stems = paths.map(lambda path: Path(path).stem)
        if stems.map(mias.MIAS_FILE_NAME.fullmatch).notna().all():
            return stems.map(mias.get_mias_patient)
    return infer_path_patients(root, paths, options)


def _merge_header_patients(patients: pd.Series, paths: pd.Series) -> pd.Series:
    """Return `patients` with the ids merged wherever files share a DICOM patient id.

    A DICOM id is never output, so a patient with no other id is identified by the first file path.
    """
    identities = {path: read_identity(Path(path)) for path in paths.unique() if path}
    id_by_path = {path: identity.patient for path, identity in identities.items() if identity}
    header_ids = paths.map(lambda path: id_by_path.get(path, ""))
    groups = find_linked_groups(standardize_spelling(patients), header_ids)
    first_patients = patients.mask(patients == "").groupby(groups).transform("first")
    first_paths = paths.where(header_ids != "").groupby(groups).transform("first")
    return first_patients.fillna(first_paths).fillna("")


def _read_row_patients(source: Any, options: DataOptions) -> np.ndarray | str:
    """Return the patient id of each feature row in `source`, or "" without a patient column."""
    if isinstance(source, pd.DataFrame):
        rows = source.reset_index(drop=not any(source.index.names) or source.index.name in source)
        names = [options.patient_column] if options.patient_column else PATIENT_HEADER_TIERS[0]
        keys = {normalize_column_name(name) for name in names}
        for name, values in rows.items():
            if normalize_column_name(str(name)) in keys:
                return values.astype("string").fillna("").to_numpy()
        return ""
    patients = [
        read_vector_patients(path, options)
        if is_archive(path)
        else read_row_patients(path, options, lists_images=False)["patient"]
        for path in list_source_paths(source)
    ]
    return np.concatenate(patients) if patients else ""
