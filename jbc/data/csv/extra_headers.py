"""Detect non-data rows below a table's header: units, descriptions and repeated headers."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from jbc.data.csv.headers import normalize_column_name
from jbc.data.csv.numerals import find_decimal_marks
from jbc.data.missing_labels import is_missing_token
from jbc.errors import InputError, format_truncated_list

_MAX_DESCRIPTION_ROWS = 5
_MAX_COMPARED_COLUMNS = 200
_MIN_DATA_ROWS = 2
_FILE_NAME = re.compile(r".*[^\s.]\.[a-z][a-z0-9]{1,4}\"?", re.IGNORECASE)
_COMMENT = re.compile(r"#(?!N/A)")


def find_description_rows(names: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    """Return the indices of the leading `rows` that describe the columns `names`.

    `rows` are the first rows below the header, as text.
    """
    width = min(len(names), _MAX_COMPARED_COLUMNS)
    indices, padded_rows = [], []
    for index, row in enumerate(rows):
        values = [cell.strip() for cell in row]
        if any(values):
            indices.append(index)
            padded_rows.append(values[:width] + [""] * (width - len(values)))
    # Try the longest run of description rows first, so that candidates are compared with data rows
    # only.
    for position in reversed(range(min(len(padded_rows), _MAX_DESCRIPTION_ROWS))):
        candidates, data_rows = padded_rows[: position + 1], padded_rows[position + 1 :]
        # In TCGA's Biotab tables, a row of data element ids ends the header.
        if any(cell.startswith("CDE_ID:") for cell in candidates[-1]):
            return indices[: position + 1]
        data_rows = [row for row in data_rows if not _is_header_repeat(names[:width], row)]
        if all(_is_description(names[:width], row, data_rows) for row in candidates):
            return indices[: position + 1]
    return []


def _is_header_repeat(names: Sequence[str], row: Sequence[str]) -> bool:
    pairs = zip(names, row, strict=True)
    return all(_normalize_name(name) == _normalize_name(cell) for name, cell in pairs)


def _is_description(names: Sequence[str], row: list[str], data_rows: list[list[str]]) -> bool:
    """Return whether `row` is a description of the columns `names`, such as a row of units.

    In a description, no cell resembles the values of the same column in `data_rows`, and at least
    one cell is invalid as a data value.
    """
    if _is_header_repeat(names, row):
        return True
    if len(data_rows) < _MIN_DATA_ROWS or len(names) < 2:
        return False
    if _COMMENT.match(row[0]) and not any(row[1:]):
        return True
    has_mismatch = False
    for name, cell, column in zip(names, row, zip(*data_rows, strict=True), strict=True):
        if is_missing_token(cell):
            continue
        values = [value for value in column if not is_missing_token(value)]
        if cell in values or find_decimal_marks(cell) or _FILE_NAME.fullmatch(cell):
            return False
        is_typed = _is_majority(
            [find_decimal_marks(value) or _FILE_NAME.fullmatch(value) for value in values]
        )
        has_ids = _is_majority([re.search(r"\d", value) for value in values])
        # An id such as P01 has a digit and no space.
        if has_ids and not is_typed and re.fullmatch(r"\S*\d\S*", cell):
            return False
        is_name = normalize_column_name(cell) == normalize_column_name(name)
        has_mismatch |= is_typed or is_name or (has_ids and not re.search(r"\d", cell))
    return has_mismatch


def _is_majority(results: Sequence[object]) -> bool:
    return 2 * sum(map(bool, results)) > len(results)


def find_repeated_headers(rows: pd.DataFrame, path: Path) -> list[int]:
    """Return the index labels of the `rows` that repeat the header, as in concatenated files."""
    # A repeated header makes every column text, unless the column's name is numeric or empty.
    names = [
        name for name in rows if not (find_decimal_marks(name) or name.startswith("Unnamed: "))
    ]
    if not names or any(dtype.kind in "biuf" for dtype in rows.dtypes[names]):
        return []
    text_rows = rows[names]
    numeric_names = [name for name in rows if find_decimal_marks(name)]
    header_keys = [_normalize_name(name) for name in text_rows.columns]
    key_set = set(header_keys)
    last_column = text_rows.iloc[:, -1]
    matches = [cell for cell in last_column.unique() if _normalize_name(cell) in key_set]
    repeats = []
    for row_number, *text_values in text_rows[last_column.isin(matches)].itertuples():
        row_keys = list(map(_normalize_name, text_values))
        # In a table of the columns 0, 1 and tumor, a row with the label tumor is data.
        numbers = pd.to_numeric(rows.loc[row_number, numeric_names[:2]], errors="coerce")
        if not np.array_equal(numbers, pd.to_numeric(numeric_names[:2], errors="coerce")):
            continue
        if row_keys == header_keys:
            repeats.append(row_number)
        elif set(row_keys) == key_set:
            raise InputError(
                f"{path}: row {row_number} repeats the header with the columns in another order: "
                f"{format_truncated_list(row_keys)} instead of "
                f"{format_truncated_list(header_keys)}. Use the same column order in all rows.",
                code="reordered_header",
            )
    return repeats


def _normalize_name(cell: object) -> str:
    """Return `cell` as a normalized column name, without quotes or a leading byte order mark."""
    return normalize_column_name(str(cell).lstrip("\ufeff").strip('"'))
