"""Build a `Dataset` from a manifest: a table of images, with optional lesion positions."""

import os

import numpy as np
import pandas as pd

from jbc.data.csv.laterality import match_laterality
from jbc.data.csv.mask_columns import ManifestMasks
from jbc.data.csv.parsing import Table
from jbc.data.dataset import DataOptions, Dataset
from jbc.data.ground_truth_masks import add_masks
from jbc.data.labels import normalize_spelling
from jbc.data.volumes.directories import expand_directories
from jbc.errors import InputError, format_truncated_list
from jbc.io.frames import MPP_RANGE
from jbc.io.lesions import POSITION_COLUMNS, format_case_names

_MPP_HEADERS = ("mpp", "mpp_x", "microns_per_pixel")
_MAX_COORDINATE_PX = 1e6


def add_geometry_columns(table: Table, cases: pd.DataFrame) -> pd.DataFrame:
    """Return `cases` with any `mpp`, `x`, `y` and `radius` columns of `table` added.

    An empty `mpp` (microns per pixel) becomes 0. A row whose three lesion columns are all empty
    refers to the whole image.
    """
    return _add_lesion_columns(table, _add_mpp_column(table, cases))


def build_manifest_dataset(
    table: Table, cases: pd.DataFrame, options: DataOptions, masks: ManifestMasks
) -> Dataset:
    """Return the dataset for `cases`, which has a path, label and patient for each row of `table`.

    Duplicate rows are dropped, and each directory is expanded to images. A missing file remains
    a case, and is later reported with the other unreadable files.
    """
    root = table.path.parent
    cases = add_geometry_columns(table, cases.copy())
    cases, notes = match_laterality(table, cases, options.laterality_column, options.label_column)
    has_lesions = "radius" in cases
    cases["id"] = format_case_names(cases) if has_lesions else cases["path"]
    _require_existing_path(table, cases["path"])
    _require_consistent_duplicates(table, cases[cases["id"].duplicated(keep=False)])

    is_duplicate = cases["id"].duplicated()
    origin = "top-left" if options.origin == "auto" else options.origin
    opened = expand_directories(root, cases[~is_duplicate]).reset_index(drop=True)
    if not has_lesions:
        opened["id"] = opened["path"]
    dataset = Dataset("$instances in a manifest", opened, root, notes=notes, origin=origin)
    dataset = add_masks(dataset, masks.paths, options)

    mask_column = table.find_column([masks.source]) if masks.source else None
    if mask_column:
        # A row that adds another mask to an image is not a duplicate.
        is_duplicate = cases[["id"]].assign(mask=table.get_strings(mask_column)).duplicated()
    if is_duplicate.any():
        rows = format_truncated_list(cases.index[is_duplicate])
        dataset = dataset.add_note(f"These rows duplicate earlier rows and are excluded: {rows}.")
    if has_lesions:
        dataset = dataset.add_note(
            f"Lesions are cropped, with x,y measured from the {origin} corner (data.origin)."
        )
    return dataset


def _add_mpp_column(table: Table, cases: pd.DataFrame) -> pd.DataFrame:
    column = table.find_column(_MPP_HEADERS)
    if not column:
        return cases
    mpp = table.get_numbers(column)
    min_mpp, max_mpp = MPP_RANGE
    table.require_valid_rows(
        table.rows[column].isna() | ((mpp >= min_mpp) & (mpp <= max_mpp)),
        column,
        f"is not a number of microns from {min_mpp:g} to {max_mpp:g},",
        code="invalid_mpp",
    )
    return cases.assign(mpp=np.nan_to_num(mpp))


def _add_lesion_columns(table: Table, cases: pd.DataFrame) -> pd.DataFrame:
    """Return `cases` with validated `x`, `y` and `radius` columns, if `table` has all three."""
    columns = {}
    for name in POSITION_COLUMNS:
        if column := table.find_column([name]):
            columns[name] = column
    positions = table.rows[list(columns.values())]
    if len(columns) == 2:
        if "radius" in columns:
            raise InputError(
                f"{table.path} has values for {format_truncated_list(columns)}, but a lesion "
                "requires x, y and radius. Add the missing column.",
                code="incomplete_lesion_columns",
            )
        # Without a radius, x and y are the position of a tile in its slide, which is unique.
        if positions.assign(path=cases["path"]).drop_duplicates()["path"].duplicated().any():
            raise InputError(
                f"{table.path} has several x,y positions in one image, but no radius. Add the "
                "column 'radius' to define lesions.",
                code="incomplete_lesion_columns",
            )
    if len(columns) < 3:
        return cases

    is_whole_image = positions.isna().all(axis=1)
    for name, column in columns.items():
        values = table.get_numbers(column)
        minimum = 1 if name == "radius" else 0
        table.require_valid_rows(
            is_whole_image | ((values >= minimum) & (values <= _MAX_COORDINATE_PX)),
            column,
            f"is not a number of pixels from {minimum} to {_MAX_COORDINATE_PX:,.0f},",
            code="invalid_lesion_position",
        )
        cases = cases.assign(**{name: values})
    return cases


def _require_existing_path(table: Table, paths: pd.Series) -> None:
    """Raise `InputError` if none of `paths` exists."""
    root = table.path.parent
    # Unlike Path.exists, os.path.exists does not raise on a name that is too long.
    if not any(os.path.exists(root / path) for path in paths):  # noqa: PTH110
        raise InputError(
            f"{table.path} lists no existing file: {format_truncated_list(paths, 3)}. Paths must "
            f"be absolute, or relative to the table's directory, {root.resolve()}. To build paths "
            "from columns, pass a template such as --path 'images/{COLUMN}.png'.",
            code="manifest_files_not_found",
        )


def _require_consistent_duplicates(table: Table, duplicates: pd.DataFrame) -> None:
    """Raise `InputError` if rows of `duplicates` with the same id differ in another column."""
    for column in duplicates.columns.difference(["id", "path", *POSITION_COLUMNS], sort=False):
        keys = duplicates[column].astype(str).map(normalize_spelling)
        conflicts = duplicates[keys.groupby(duplicates["id"]).transform("nunique") > 1]
        if len(conflicts):
            conflicts = conflicts.sort_values("id", kind="stable")
            rows = format_truncated_list(
                f"{row_number} ({case_id}: {value})"
                for row_number, case_id, value in conflicts[["id", column]].itertuples()
            )
            raise InputError(
                f"{table.path} lists the same image with different values of '{column}' in row "
                f"{rows}. Keep one row per image.",
                code="conflicting_duplicate_rows",
            )
