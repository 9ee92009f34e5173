"""Read images, masks, patients, bags, covariates or features from a table that needs no labels."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jbc.data.bags import BAG
from jbc.data.clinical.values import build_missing_columns_error, has_covariate, read_covariate
from jbc.data.csv.bag_columns import build_bag_names, find_bag_columns
from jbc.data.csv.case_rows import (
    describe_extra_headers,
    list_option_columns,
    read_case_table,
    read_paths,
    read_row_ids,
)
from jbc.data.csv.columns import PATH_HEADERS, PATIENT_HEADER_TIERS, TEXT_HEADERS, is_id_header
from jbc.data.csv.image_columns import choose_image_column, find_image_columns
from jbc.data.csv.image_paths import build_paths, list_template_columns
from jbc.data.csv.laterality import NO_LATERALITY, match_laterality
from jbc.data.csv.manifests import add_geometry_columns
from jbc.data.csv.mask_columns import list_masks
from jbc.data.csv.parsing import Table, normalize_column_name
from jbc.data.csv.patient_columns import read_patients
from jbc.data.dataset import DataOptions
from jbc.data.vectors.slides import is_hdf5
from jbc.data.volumes.directories import expand_directories
from jbc.errors import InputError, format_truncated_list
from jbc.io.lesions import ImageRef, Origin, build_image_refs, format_case_names

log = logging.getLogger(__name__)


def read_manifest_images(
    path: Path | pd.DataFrame,
    origin: Origin = "top-left",
    template: str = "",
    laterality: str = NO_LATERALITY,
) -> list[ImageRef]:
    """Return the images and lesions that the manifest `path` lists.

    Args:
        path: A table file or a data frame.
        origin: The corner from which the lesions' x and y are measured.
        template: The value of `--path`, or "" to detect the image column.
        laterality: The value of `--laterality`.
    """
    table, paths = _read_manifest(path, template)
    _log_extra_headers(table)
    root = table.path.parent
    cases = _build_image_rows(table, paths, laterality)
    return build_image_refs(root, expand_directories(root, cases), origin)


def read_manifest_masks(path: Path, options: DataOptions) -> dict[Path, list[Path]]:
    """Return the ground-truth mask files that the manifest `path` lists, by image file."""
    table, paths = _read_manifest(path, options.path, list_template_columns(options.mask))
    root = table.path.parent
    return {
        root / image: [root / mask for mask in masks]
        for image, masks in list_masks(table, paths, options).paths.items()
    }


def read_covariate_columns(
    path: Path | pd.DataFrame,
    names: Sequence[str],
    template: str | None,
    laterality: str = NO_LATERALITY,
) -> pd.DataFrame:
    """Return the normalized values of the clinical columns `names` in the table `path`.

    If `template` is None, the result has one row per table row. Otherwise `template` is the value
    of `--path`, and the result is indexed by the case name of each image or lesion.
    """
    if template is None:
        table = read_case_table(path, names, [*TEXT_HEADERS, *names])
        row_numbers, index = table.rows.index, None
    else:
        table, paths = _read_manifest(path, template, names)
        images = _build_image_rows(table, paths, laterality)
        images["path"] = [str(table.path.parent / image) for image in images["path"]]
        images = expand_directories(Path(), images)
        row_numbers, index = images.index, format_case_names(images)
    if missing_names := [name for name in names if not has_covariate(table, name)]:
        raise build_missing_columns_error(missing_names, table.path)
    columns = {name: read_covariate(table, name)[row_numbers].to_numpy() for name in names}
    return pd.DataFrame(columns, index)


def read_row_patients(
    path: Path | pd.DataFrame, options: DataOptions, lists_images: bool
) -> pd.DataFrame:
    """Return the `path` and `patient` of each row of the table `path`.

    If `lists_images` is true, the table is a manifest, and directories are expanded to images.
    """
    table, cases, path_source = _read_row_paths(path, options, lists_images)
    if "patient" not in cases:
        patients = read_patients(table, cases.assign(label=""), path_source, options)
        cases = cases.join(patients.columns)
    return expand_directories(table.path.parent, cases) if lists_images else cases


def read_row_bags(
    path: Path | pd.DataFrame, options: DataOptions, model_bag_column: str, lists_images: bool
) -> pd.DataFrame:
    """Return the `path`, the `bag` and any explicit `patient` of each row of the table `path`.

    `model_bag_column`, the `--bag` value with which the model was trained, is used if
    `options.bag_column` is empty and the table has every column named in `model_bag_column`.
    """
    model_columns = model_bag_column.split(",")
    table, cases, _ = _read_row_paths(path, options, lists_images, model_columns)
    if BAG not in cases:
        bag_option = options.bag_column
        if not bag_option and all(table.find_column([name]) for name in model_columns):
            bag_option = model_bag_column
        bag_columns = find_bag_columns(table, bag_option)
        cases[BAG] = build_bag_names(table, bag_columns) if bag_columns else ""
    if patient_columns := table.find_columns(PATIENT_HEADER_TIERS[0]):
        cases["patient"] = table.get_ids(patient_columns[0])
    if lists_images:
        return match_laterality(table, cases, options.laterality_column).rows
    return cases


def has_vector_file_column(path: Path | pd.DataFrame) -> bool:
    """Return whether the table `path` lists HDF5 files of feature vectors."""
    table = read_case_table(path, PATH_HEADERS, TEXT_HEADERS, is_id_header)
    columns = find_image_columns(table)
    return any(is_hdf5(value) for column in columns for value in table.get_strings(column))


def read_named_features(path: Path, columns: Sequence[str]) -> tuple[pd.DataFrame, np.ndarray]:
    """Return each row's `id` and `path` in the table `path`, and the features [n, columns]."""
    columns_by_key = {normalize_column_name(column): column for column in columns}
    text_keys = set(map(normalize_column_name, TEXT_HEADERS)).difference(columns_by_key)
    table = read_case_table(path, columns, text_keys)
    missing = [name for key, name in columns_by_key.items() if key not in table.columns_by_key]
    if missing:
        raise InputError(
            f"{path} has no values for {len(missing)} of the model's {len(columns)} feature "
            "columns: "
            f"{format_truncated_list(missing)}.",
            code="missing_feature_columns",
        )
    _log_extra_headers(table)
    path_columns = table.find_columns(PATH_HEADERS)
    paths = table.get_strings(path_columns[0]) if path_columns else ""
    cases = pd.DataFrame({"id": read_row_ids(table), "path": paths})
    return cases, table.to_matrix(table.find_columns(columns))


def _read_manifest(
    path: Path | pd.DataFrame, template: str, text_names: Sequence[str] = ()
) -> tuple[Table, pd.Series]:
    """Return the table `path` and each row's image path. `text_names` are parsed as strings."""
    template_columns = list_template_columns(template)
    table = read_case_table(
        path,
        template_columns or PATH_HEADERS,
        [*TEXT_HEADERS, *template_columns, *text_names],
        is_id_header,
    )
    template = template or choose_image_column(table, [], require_images=True)
    return table, build_paths(table, template)


def _build_image_rows(table: Table, paths: pd.Series, laterality: str) -> pd.DataFrame:
    """Return `paths` and any lesion columns as a frame, filtered by each row's laterality."""
    cases = add_geometry_columns(table, pd.DataFrame({"path": paths}))
    return match_laterality(table, cases, laterality).rows


def _read_row_paths(
    path: Path | pd.DataFrame,
    options: DataOptions,
    lists_images: bool,
    text_names: Sequence[str] = (),
) -> tuple[Table, pd.DataFrame, str]:
    """Return the table `path`, a frame of row paths, and the path column or template.

    The frame is the result of `read_paths`: each row's `path` and `options.pattern` fields.
    """
    names = [*TEXT_HEADERS, *list_option_columns(options), *text_names]
    table = read_case_table(path, names, names, is_id_header)
    template = ""
    if lists_images:
        template = options.path or choose_image_column(table, [], require_images=True)
    return table, *read_paths(table, template, options.pattern)


def _log_extra_headers(table: Table) -> None:
    if table.extra_header_rows:
        log.info("%s: %s", table.path, describe_extra_headers(table))
