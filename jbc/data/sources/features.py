"""List the feature rows in tables, archives and arrays, or the files of tile vectors."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jbc.data.csv.columns import ID_HEADERS
from jbc.data.csv.parsing import is_table_file, normalize_column_name
from jbc.data.csv.unlabelled import (
    has_vector_file_column,
    read_manifest_images,
    read_named_features,
)
from jbc.data.dataset import DataOptions, Dataset, InstanceType
from jbc.data.discovery import scan_directory
from jbc.data.sources.spec import InputSpec, list_source_paths
from jbc.data.vectors import is_archive, read_named_vectors
from jbc.data.vectors.provenance import FeatureProvenance
from jbc.data.vectors.slides import HDF5_SUFFIXES, is_hdf5, is_slide_vector_file
from jbc.errors import InputError, format_truncated_list
from jbc.io.lesions import get_frame


def read_feature_source(
    source: Any, columns: tuple[str, ...], options: DataOptions, spec: InputSpec
) -> Dataset:
    """Return one case for each row of `source`, with the features in the order of `columns`.

    If `spec.group_bags` is set, `source` may instead list vector files, which are not read yet.
    """
    if spec.lesion is not None:
        raise InputError(
            f"--lesion {spec.lesion} requires an image model, but this model was trained on a "
            "table. Remove --lesion.",
            code="inapplicable_option",
        )
    paths = _list_vector_files(source, options.path) if spec.group_bags else []
    if paths:
        cases = pd.DataFrame({"id": paths, "path": paths})
        return Dataset("$instances", cases, instance_type=InstanceType.VECTOR_FILE)
    items = source if isinstance(source, list | tuple) else [source]
    if items and all(isinstance(item, str | os.PathLike) for item in items):
        files = [_read_feature_file(Path(item), columns, spec.feature_provenance) for item in items]
        cases = pd.concat([file_cases for file_cases, _ in files], ignore_index=True)
        table = np.concatenate([file_table for _, file_table in files])
    else:
        cases, table = _convert_rows(source, columns)
    return Dataset("$instances", cases, table=table, columns=columns)


def _list_vector_files(source: Any, path_template: str) -> list[str]:
    """Return the paths of the vector files in `source`, or [] for a source of feature tables."""
    items = [source] if isinstance(source, pd.DataFrame) else list_source_paths(source)
    files_by_item = [_expand_vector_files(item, path_template) for item in items]
    if any(files_by_item) and not all(files_by_item):
        has_vectors = [bool(files) for files in files_by_item]
        raise InputError(
            f"The inputs mix files of tile vectors ({items[has_vectors.index(True)]}) with "
            f"feature tables ({items[has_vectors.index(False)]}). Pass only one type.",
            code="mixed_source_types",
        )
    return [str(file) for files in files_by_item for file in files]


def _expand_vector_files(item: Path | pd.DataFrame, path_template: str) -> Sequence[object]:
    """Return the vector files that `item`, a manifest, a directory or a file, refers to."""
    if isinstance(item, pd.DataFrame) or is_table_file(item):
        if not (path_template or has_vector_file_column(item)):
            return []
        return [get_frame(ref).file for ref in read_manifest_images(item, template=path_template)]
    if not item.is_dir():
        return [item] if is_hdf5(item) and is_slide_vector_file(item) else []
    files = scan_directory(item).vector_files
    if not files:
        raise InputError(
            f"This model requires feature vectors, but {item} has no {HDF5_SUFFIXES[0]} files.",
            code="no_vector_files",
        )
    return files


def _read_feature_file(
    path: Path, columns: Sequence[str], provenance: FeatureProvenance
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a table of the row ids and paths in the file `path`, and the features [n, columns]."""
    if is_archive(path):
        return read_named_vectors(path, columns, provenance)
    if not is_table_file(path):
        raise InputError(
            "This model was trained on a table and requires CSV, .npz or .h5 files, but got "
            f"{path}.",
            code="input_type_mismatch",
        )
    return read_named_features(path, columns)


def _convert_rows(rows: Any, columns: Sequence[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a table of ids and the features [n, columns] of `rows`, a data frame or an array."""
    ids = None
    if isinstance(rows, pd.DataFrame):
        ids, rows = _find_row_ids(rows), _select_columns(rows, columns)
    table = np.atleast_2d(np.asarray(rows, float))
    if table.shape[1:] != (len(columns),) or not len(table):
        raise InputError(
            f"The features must be an array [n, {len(columns)}], not {table.shape}. Pass at least "
            "one row, with one value for each of the model's columns.",
            code="feature_shape_mismatch",
        )
    invalid_rows = np.flatnonzero(~np.isfinite(table).all(1))
    if len(invalid_rows):
        raise InputError(
            "Feature values are missing or infinite in row "
            f"{format_truncated_list(invalid_rows + 1)}. Impute the values or remove the rows.",
            code="non_finite_features",
        )
    if ids is None:
        ids = np.arange(1, len(table) + 1)
    return pd.DataFrame({"id": ids.astype(str), "path": ""}), table


def _select_columns(rows: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    """Return the `columns` of `rows`, comparing names with `normalize_column_name`."""
    name_by_key = {normalize_column_name(str(name)): name for name in rows}
    missing_columns = [name for name in columns if normalize_column_name(name) not in name_by_key]
    if missing_columns:
        raise InputError(
            f"The data frame lacks the model's columns {format_truncated_list(missing_columns)}.",
            code="missing_feature_columns",
        )
    return rows[[name_by_key[normalize_column_name(name)] for name in columns]]


def _find_row_ids(rows: pd.DataFrame) -> np.ndarray | None:
    """Return the column or index of `rows` whose name is in `ID_HEADERS`, or None."""
    id_keys = {normalize_column_name(name) for name in ID_HEADERS}
    for name, values in [*rows.items(), (rows.index.name, rows.index)]:
        if normalize_column_name(str(name)) in id_keys:
            return values.to_numpy()
    return None
