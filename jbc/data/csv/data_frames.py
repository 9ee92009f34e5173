"""Convert a data frame to the rows of a `Table`, preserving the frame's data types."""

from collections.abc import Callable, Collection
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from jbc.data.csv.extra_headers import find_description_rows, find_repeated_headers
from jbc.data.csv.headers import count_metadata_lines
from jbc.data.csv.numerals import NumberFormat, detect_number_format
from jbc.errors import InputError

# Messages and pseudonyms number the rows as a spreadsheet does, in which row 1 is the header.
_FIRST_ROW_NUMBER = 2
_MAX_METADATA_ROWS = 10
_MAX_SAMPLED_ROWS, _MAX_SAMPLED_COLUMNS, _MAX_SAMPLED_VALUES = 200, 200, 5_000


def flatten_data_frame(frame: pd.DataFrame) -> tuple[pd.DataFrame, list[int]]:
    """Return `frame` in the form of a parsed file, and the numbers of its metadata rows.

    A named index becomes columns, column names become strings, and the new index is the spreadsheet
    row number. If `frame` starts with cBioPortal metadata rows, the next row becomes the header.
    """
    if any(frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    frame = frame.set_axis(np.arange(len(frame)) + _FIRST_ROW_NUMBER)
    first_rows = [frame.columns, *frame.head(_MAX_METADATA_ROWS).to_numpy(object)]
    metadata_count = count_metadata_lines([",".join(map(str, row)) for row in first_rows[:-1]])
    names = [str(name).strip() for name in first_rows[metadata_count]]
    frame = frame.iloc[metadata_count:].set_axis(names, axis="columns")
    return frame, list(range(1, metadata_count + 1))


def read_frame_rows(
    frame: pd.DataFrame,
    is_text_column: Callable[[str], bool],
    missing_tokens: Collection[str],
    name: Path,
) -> tuple[pd.DataFrame, list[int]]:
    """Return the data rows of a flattened `frame`, and the numbers of its extra header rows.

    A frame that was loaded from a file may still contain description rows and repeated headers.
    Columns for which `is_text_column` is true are converted to strings. In the other columns,
    `missing_tokens` become NaN. `name` identifies the table in error messages.
    """
    sample = frame.iloc[:_MAX_SAMPLED_ROWS, :_MAX_SAMPLED_COLUMNS].astype(object)
    first_rows = [[str(value) for value in row] for row in sample.fillna("").to_numpy()]
    skipped_rows = frame.index[find_description_rows(list(frame.columns), first_rows)].tolist()
    rows = _convert_columns(frame.drop(skipped_rows), is_text_column, missing_tokens)
    repeated_headers = find_repeated_headers(rows, name)
    if repeated_headers:
        # Columns that were text only because of a repeated header now parse as numbers.
        skipped_rows = sorted(skipped_rows + repeated_headers)
        rows = _convert_columns(frame.drop(skipped_rows), is_text_column, missing_tokens)
    return rows, skipped_rows


def detect_frame_number_format(
    rows: pd.DataFrame, is_text_column: Callable[[str], bool], name: Path
) -> NumberFormat:
    """Return the number format of the numerals that `rows` stores as strings.

    Columns for which `is_text_column` is true are ignored. `name` identifies the table in errors.
    """
    sample = rows.iloc[:_MAX_SAMPLED_ROWS, [not is_text_column(column) for column in rows]]
    numerals = (str(value) for value in sample.to_numpy(object).flat if not pd.isna(value))
    return detect_number_format(islice(numerals, _MAX_SAMPLED_VALUES), ",", name)


def _convert_columns(
    frame: pd.DataFrame, is_text_column: Callable[[str], bool], missing_tokens: Collection[str]
) -> pd.DataFrame:
    """Return `frame` with string or NumPy numeric columns, and no empty rows or columns."""
    columns = {}
    for name, values in frame.drop(columns="", errors="ignore").items():
        if is_text_column(name):
            columns[name] = _convert_to_strings(values)
        else:
            columns[name] = _infer_type(values, missing_tokens)
    rows = pd.DataFrame(columns, frame.index).dropna(how="all").dropna(how="all", axis="columns")
    if rows.empty:
        raise InputError(
            f"The data frame of shape {frame.shape} has no rows with values. "
            "Pass at least one row with a value in a named column.",
            code="empty_table",
        )
    return rows


def _convert_to_strings(values: pd.Series) -> pd.Series:
    """Return `values` as strings without leading spaces, with NaN for a missing or empty value."""
    strings = values.astype(str).str.lstrip(" ")
    return strings.mask(values.isna() | (strings == ""))


def _infer_type(values: pd.Series, missing_tokens: Collection[str]) -> pd.Series:
    """Return `values` as numbers if every non-missing value is numeric, or else as strings."""
    if values.dtype.kind not in "biuf":
        strings = _convert_to_strings(values)
        strings = strings.mask(strings.isin(missing_tokens))
        values = pd.to_numeric(strings, errors="coerce")
        if values.count() < strings.count():
            return strings
    if values.dtype.kind == "f" or values.hasnans:
        return pd.Series(values.to_numpy(float, na_value=np.nan), values.index)
    return pd.Series(values.to_numpy(), values.index)
