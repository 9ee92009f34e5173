"""Find the ground-truth masks of a manifest's images, from `--mask` or from a mask column."""

import logging
import os
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from jbc.data.ambiguity import build_ambiguity_error, format_option
from jbc.data.csv.columns import MASK_HEADERS, MASK_PATTERN
from jbc.data.csv.image_paths import build_paths
from jbc.data.csv.parsing import Table
from jbc.data.dataset import DataOptions
from jbc.data.discovery.mask_content import ImageContent, classify_content
from jbc.data.mask_templates import FIELD, PATH_FIELDS, expand_mask_template
from jbc.errors import format_truncated_list

log = logging.getLogger(__name__)
_SAMPLE_SIZE = 4


class ManifestMasks(NamedTuple):
    """The mask files of each image in a manifest, and the column or template of the masks."""

    source: str
    """The column name or path template of the masks, or "" if there are no masks."""
    paths: dict[str, list[str]]
    """The mask paths by image path. All paths are relative to the table's directory."""


def list_masks(table: Table, image_paths: pd.Series, options: DataOptions) -> ManifestMasks:
    """Return the masks for `image_paths`, the image path of each row of `table`.

    An image has several masks if several rows list the image, or if the template contains `*`.
    """
    if options.masks_disabled:
        return ManifestMasks("", {})
    source = options.mask or _detect_mask_column(table, image_paths, options)
    if not source:
        return ManifestMasks("", {})
    is_directory = os.path.isdir(table.path.parent / source)  # noqa: PTH112
    is_template = FIELD.search(source) or "*" in source or is_directory
    if is_template and not table.find_column([source]):
        return ManifestMasks(source, _expand_template(table, source, image_paths))
    return ManifestMasks(
        source, _read_mask_column(table, table.resolve_column(source), image_paths)
    )


def drop_mask_column(table: Table, options: DataOptions) -> Table:
    """Return `table` without the `--mask` column, so that masks are not detected as images."""
    columns = table.find_columns([options.mask]) if options.mask else []
    return replace(table, rows=table.rows.drop(columns=columns))


def _read_mask_column(table: Table, column: str, image_paths: pd.Series) -> dict[str, list[str]]:
    """Return the non-empty paths in `column`, grouped by image path."""
    rows_with_masks = replace(table, rows=table.rows[table.get_strings(column) != ""])
    masks: dict[str, list[str]] = {}
    for row_number, path in build_paths(rows_with_masks, column).items():
        masks.setdefault(image_paths[row_number], []).append(path)
    return masks


def _expand_template(table: Table, template: str, image_paths: pd.Series) -> dict[str, list[str]]:
    """Return the mask paths by image path, expanding `template` with path and column fields."""
    root = table.path.parent
    columns = {
        field: table.get_strings(table.resolve_column(field))
        for field in FIELD.findall(template)
        if field not in PATH_FIELDS or table.find_column([field])
    }
    row_fields = [
        {field: values[row_number] for field, values in columns.items()}
        for row_number in image_paths.index
    ]
    masks = expand_mask_template(template, root, [root / path for path in image_paths], row_fields)
    return {
        image: [os.path.relpath(mask, root) for mask in masks.get(root / image, ())]
        for image in image_paths
    }


def _detect_mask_column(table: Table, image_paths: pd.Series, options: DataOptions) -> str:
    """Return the column that lists masks, or "" if there is none or there are several.

    Several candidates are an error if `data.task` is "masks", and otherwise a warning.
    """
    for column in table.find_columns(MASK_HEADERS):
        if column in table.text_columns:
            return column
    columns = [
        column
        for column in table.text_columns
        if MASK_PATTERN.search(column) and _is_mask_column(table, column, image_paths)
    ]
    if len(columns) < 2:
        return next(iter(columns), "")
    choices = {
        format_option(
            "--mask", column
        ): f"{(table.get_strings(column) != '').sum()} rows list a mask"
        for column in columns
    }
    error = build_ambiguity_error(
        f"{table.path} has several columns of masks: {format_truncated_list(columns)}.",
        choices,
        code="ambiguous_mask_column",
    )
    if options.task == "masks":
        raise error
    log.warning("No masks are used. %s", error)
    return ""


def _is_mask_column(table: Table, column: str, image_paths: pd.Series) -> bool:
    """Return whether a decoded sample of the files in `column` consists of masks.

    The header is not sufficient, because a column such as `roi_path` may list crops or overlays.
    """
    values = table.get_strings(column)
    values = values[(values != "") & (values != image_paths)]
    sample = values.iloc[:: 1 + len(values) // _SAMPLE_SIZE].str.strip('"').str.replace("\\", "/")
    paths = [table.path.parent / value for value in sample]
    contents = {classify_content(path) for path in paths if os.path.isfile(path)}  # noqa: PTH113
    mask_contents = {ImageContent.PIECEWISE_CONSTANT, ImageContent.BLANK}
    return ImageContent.CONTINUOUS_TONE not in contents and bool(contents & mask_contents)
