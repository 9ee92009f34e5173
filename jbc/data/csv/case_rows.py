"""Read the rows, paths and row ids of a table, for both labelled and unlabelled tables."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from jbc.data.csv.columns import ID_HEADERS, PATH_HEADERS
from jbc.data.csv.image_columns import find_image_columns
from jbc.data.csv.image_paths import build_paths, list_template_columns
from jbc.data.csv.parsing import Table, read_table
from jbc.data.dataset import DataOptions
from jbc.data.directories import extract_pattern_fields
from jbc.errors import InputError, format_truncated_list

_FOOTER = re.compile(r"((grand )?totals?|average):?|```", re.IGNORECASE)


def read_case_table(
    source: Path | pd.DataFrame,
    header_names: Collection[str],
    text_names: Collection[str],
    is_text_header: Callable[[str], bool] = lambda _: False,
) -> Table:
    """Return the result of `read_table` without a footer row such as "Total" or a code fence."""
    table = read_table(source, header_names, text_names, is_text_header)
    last_row = table.rows.iloc[-1].dropna()
    column, value = last_row.index[0], last_row.iloc[0]
    is_unique = len(table.rows) > 1 and (table.rows[column] == value).sum() == 1
    if is_unique and _FOOTER.fullmatch(str(value).strip()):
        return replace(table, rows=table.rows.iloc[:-1])
    return table


def list_option_columns(options: DataOptions) -> list[str]:
    """Return the column names in the label, site, patient, bag, path and mask `options`."""
    names = [
        options.label_column,
        options.site_column,
        options.patient_column,
        options.patient_column.partition(":")[0],
        options.bag_column,
        *(name.strip() for name in options.bag_column.split(",")),
    ]
    return [
        *filter(None, names),
        *list_template_columns(options.path),
        *list_template_columns(options.mask),
    ]


def read_paths(table: Table, image_template: str, pattern: str) -> tuple[pd.DataFrame, str]:
    """Return a frame of each row's `path` and `pattern` fields, and the path column or template.

    `image_template` is the column or template of a manifest's images. For a feature table,
    `image_template` is "", and the paths come from the column of source images, if there is one.
    """
    if image_template:
        path_source, paths = image_template, build_paths(table, image_template)
    else:
        path_source = next(iter(find_image_columns(table) or table.find_columns(PATH_HEADERS)), "")
        paths = table.get_strings(path_source) if path_source else ""
    cases = pd.DataFrame({"path": paths}, table.rows.index)
    if pattern:
        cases = cases.join(_match_path_pattern(table, cases["path"], path_source, pattern))
    return cases, path_source


def read_row_ids(table: Table) -> pd.Series:
    """Return the `id` column of `table`, or else the one-based position of each row as a string."""
    if column := table.find_column(ID_HEADERS):
        return table.get_nonempty_strings(column)
    return pd.Series(np.arange(1, len(table.rows) + 1).astype(str), table.rows.index)


def describe_extra_headers(table: Table) -> str:
    """Return a note that lists `table.extra_header_rows`, or "" if there are none."""
    rows = table.extra_header_rows
    if not rows:
        return ""
    return f"{len(rows)} extra header rows are skipped: row {format_truncated_list(rows)}."


def _match_path_pattern(
    table: Table, paths: pd.Series, path_source: str, pattern: str
) -> pd.DataFrame:
    """Return the fields of `pattern` for each of `paths`. Raise `InputError` on a mismatch."""
    if not path_source:
        raise InputError(
            f"--pattern {pattern} applies to image paths, but {table.path} has no column of paths. "
            "Remove --pattern, or pass --path COLUMN.",
            code="pattern_without_paths",
        )
    fields = extract_pattern_fields(pattern, paths.str.replace("\\", "/"), table.path)
    table.require_valid_rows(
        paths.index.isin(fields.index),
        table.resolve_column(list_template_columns(path_source)[-1]),
        f"does not match {pattern}",
        "In a table, --pattern must match every path.",
        code="pattern_mismatch",
    )
    return fields
