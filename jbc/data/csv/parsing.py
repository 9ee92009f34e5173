"""Parse a CSV file, an Excel workbook or a data frame into a `Table`, and write CSV files."""

import csv
import gzip
import io
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from jbc.data.csv.data_frames import detect_frame_number_format, flatten_data_frame, read_frame_rows
from jbc.data.csv.extra_headers import find_description_rows, find_repeated_headers
from jbc.data.csv.formulas import escape_formulas, unescape_formulas
from jbc.data.csv.headers import (
    Header,
    build_malformed_csv_error,
    count_metadata_lines,
    find_header,
)
from jbc.data.csv.headers import normalize_column_name as normalize_column_name
from jbc.data.csv.numerals import (
    NumberFormat,
    detect_number_format,
    find_decimal_marks,
    normalize_integer_text,
    parse_number,
)
from jbc.data.csv.workbooks import convert_workbook
from jbc.errors import InputError, format_suggestion, format_truncated_list
from jbc.io.text_files import require_file_size

SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".xlsx")
MAX_ROWS = 2**20
"""The maximum number of rows in a table.

The limit equals the row count of an Excel worksheet, since exports often include all empty rows.
"""
MAX_COLUMNS = 20_000
MAX_CELLS = 100_000_000
MAX_MIB = 2048
DATA_FRAME = Path("the data frame")
"""The placeholder `Table.path` of a data frame, with the working directory as its parent."""

_MAX_LINE_BYTES = 2**21
# The header and the number format are detected from a prefix of the file.
_PREFIX_LINES = 200
_PREFIX_CHARACTERS = 2**19
_NUMBER_SAMPLE_SIZE = 5_000

_MAX_MAGNITUDE = 1e30
_MAX_QUOTED_LENGTH = 80
_NUMERIC_KINDS = "biuf"
_MISSING_NUMBERS = ["", "NA", "N/A", "n/a", "NaN", "nan", "null", "NULL", "None", "?", "-", "#N/A"]
_MISSING_ID = re.compile(r"NA|N/A|n/a|NaN|nan|null|NULL|\?|#N/A|#[A-Z/0]+[!?]")
_ROUNDED_ID = re.compile(r"\d[.,]\d{1,5}E\+\d\d")
_INDEX_COLUMN = "Unnamed: 0"


@dataclass(frozen=True)
class Table:
    """The data rows of a tabular file, with typed column accessors.

    The `find_*` and `resolve_column` methods match a name regardless of case and spacing, and
    return the column's exact name, which is the `column` argument of the other methods.
    """

    path: Path
    rows: pd.DataFrame
    """The non-empty rows and columns, indexed by spreadsheet row number.

    A column has a numeric dtype if pandas can parse every value of the column as a number.
    """
    number_format: NumberFormat
    separator: str = ","
    header_names: Collection[str] = ()
    """All column names in the header, including the names of empty columns."""
    extra_header_rows: Collection[int] = ()
    """The numbers of the rows that were skipped as descriptions or repeats of the header."""
    _number_cache: dict[str, np.ndarray] = field(default_factory=dict, init=False)

    @cached_property
    def columns_by_key(self) -> dict[str, str]:
        """A mapping from each normalized column name to the column's exact name."""
        return {normalize_column_name(column): column for column in self.rows}

    @cached_property
    def text_columns(self) -> list[str]:
        """The names of the columns whose dtype is not numeric."""
        dtypes = self.rows.dtypes
        return [name for name, dtype in dtypes.items() if dtype.kind not in _NUMERIC_KINDS]

    def resolve_column(self, name: str) -> str:
        """Return the column that matches `name`. Raise `InputError` if there is none."""
        if column := self.find_column([name]):
            return column
        raise InputError(
            f"{self.path} has no column '{name}'. {format_suggestion(name, self.rows)}",
            code="unknown_column",
        )

    def find_columns(self, names: Collection[str]) -> list[str]:
        """Return the columns that match `names`, in the order of `names`."""
        keys = dict.fromkeys(map(normalize_column_name, names))
        return [self.columns_by_key[key] for key in keys if key in self.columns_by_key]

    def find_column(self, names: Collection[str]) -> str | None:
        """Return the column that matches any of `names`, or None. Several matches are an error."""
        columns = self.find_columns(names)
        if len(columns) > 1:
            raise InputError(
                f"{self.path} has several columns with the same role: "
                f"{format_truncated_list(columns)}. Rename the extra columns, or exclude each with "
                "--set data.ignore_columns=NAME.",
                code="duplicate_column_role",
            )
        return columns[0] if columns else None

    def get_strings(self, column: str) -> pd.Series:
        """Return the values of `column` as stripped strings, with "" for an empty cell."""
        return _map_unique(self.rows[column], _convert_to_string)

    def get_nonempty_strings(self, column: str) -> pd.Series:
        """Return the values of `column` as strings. Raise `InputError` if any is empty."""
        values = self.get_strings(column)
        self.require_valid_rows(values != "", column, "is empty", code="missing_value")
        return values

    def get_ids(self, column: str) -> pd.Series:
        """Return the values of `column` as strings, with "1,001.0" normalized to "1001"."""
        return _map_unique(self.get_strings(column), normalize_integer_text)

    def get_validated_ids(self, column: str, allow_empty: bool = False) -> pd.Series:
        """Return the labels or patient ids in `column`, validated and normalized as by `get_ids`.

        Raises:
            InputError: If a value is a missing-value token such as "NA", was rounded to scientific
                notation, or is empty while `allow_empty` is false.
        """
        values = self.get_strings(column) if allow_empty else self.get_nonempty_strings(column)
        is_missing = _map_unique(values, _MISSING_ID.fullmatch, bool)
        self.require_valid_rows(~is_missing, column, "is missing", code="missing_value")
        self.require_valid_rows(
            ~_map_unique(values, _ROUNDED_ID.fullmatch, bool),
            column,
            "was rounded by a spreadsheet",
            "Save the column as text.",
            code="rounded_id",
        )
        return _map_unique(values, normalize_integer_text)

    def has_numbers(self, column: str) -> bool:
        """Return whether any value of `column` is a number, in any number format."""
        if not np.isnan(self.get_numbers(column)).all():
            return True
        return any(find_decimal_marks(str(value)) for value in self.rows[column].unique())

    def get_numbers(self, column: str) -> np.ndarray:
        """Return the values of `column` as float64, with NaN for a value that is not a number."""
        if column not in self._number_cache:
            values = self.rows[column]
            if values.dtype.kind not in _NUMERIC_KINDS:
                values = _map_unique(values, self._parse_value, float)
            self._number_cache[column] = values.to_numpy(float)
        return self._number_cache[column]

    def to_matrix(self, columns: Collection[str], hint: str = "") -> np.ndarray:
        """Return `columns` as a float64 array [rows, columns].

        The dtype is float64 because, before centring, float32 cannot resolve a small variance
        around a large mean.

        Raises:
            InputError: If a value is not a finite number. `hint` replaces the default remedy.
        """
        matrix = np.empty((len(columns), len(self.rows)))
        for index, column in enumerate(columns):
            values = self.get_numbers(column)
            is_finite = np.abs(values) < _MAX_MAGNITUDE
            self.require_valid_rows(
                is_finite, column, "is not a finite number", hint, code="non_finite_feature"
            )
            matrix[index] = values
        return np.ascontiguousarray(matrix.T)

    def require_valid_rows(
        self,
        is_valid: pd.Series | np.ndarray,
        column: str,
        problem: str,
        hint: str = "",
        *,
        code: str,
    ) -> None:
        """Raise an `InputError` that lists the rows in which `is_valid` is false, if any.

        Args:
            is_valid: A boolean mask over the rows.
            column: The column whose values the message quotes.
            problem: The predicate of the message, such as "is empty".
            hint: The remedy. The default is to correct or delete the rows.
            code: The code of the error.
        """
        if is_valid.all():
            return
        rows = format_truncated_list(
            f"{row_number} ({value[:_MAX_QUOTED_LENGTH]!r})" if value else row_number
            for row_number, value in self.get_strings(column)[~is_valid].items()
        )
        hint = hint or "Correct or delete the listed rows."
        raise InputError(f"{self.path}: '{column}' {problem} in row {rows}. {hint}", code=code)

    def _parse_value(self, value: object) -> object:
        return parse_number(value, self.number_format) if isinstance(value, str) else value


def is_table_file(path: Path) -> bool:
    """Return whether `path` has the extension of a supported table format."""
    return path.name.lower().endswith(SUFFIXES)


def read_table(
    source: Path | pd.DataFrame,
    header_names: Collection[str],
    text_names: Collection[str],
    is_text_header: Callable[[str], bool] = lambda _: False,
) -> Table:
    """Return `source` as a `Table`, skipping title rows, description rows and repeated headers.

    Args:
        source: A file with one of the `SUFFIXES`, or a data frame.
        header_names: The column names by which the header row is recognized.
        text_names: The columns to parse as strings, so that the ids "007" and "7" stay distinct.
        is_text_header: A predicate that selects further columns to parse as strings.
    """
    text_keys = {normalize_column_name(name) for name in text_names}

    def is_text_column(name: str) -> bool:
        return not name or normalize_column_name(name) in text_keys or is_text_header(name)

    if isinstance(source, pd.DataFrame):
        return _read_data_frame(source, is_text_column)
    path = source
    try:
        with _open_source(source) as raw, io.TextIOWrapper(raw, "utf-8-sig", newline="") as file:
            line_count = _count_lines(raw, path)
            return _parse_table(file, path, line_count, header_names, is_text_column)
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text: cannot decode the byte {error.object[error.start]:#04x}. "
            'Save the file as "CSV UTF-8".',
            code="invalid_encoding",
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise InputError(
            f"{path} is corrupt, or is not a gzip file. Compress the table again.",
            code="corrupt_gzip",
        ) from None
    except csv.Error:
        raise build_malformed_csv_error(path) from None


def has_column(source: Path | pd.DataFrame, name: str) -> bool:
    """Return whether `source` is a readable table with a non-empty column `name`."""
    if isinstance(source, Path) and not source.is_file():
        return False
    try:
        return bool(read_table(source, [name], [name]).find_column([name]))
    except InputError:
        return False


def write_csv(rows: pd.DataFrame, target: Path | IO[str]) -> None:
    """Write `rows` to `target`, escaping text that a spreadsheet would evaluate as a formula."""
    text = rows.select_dtypes(exclude=["number", "bool"])
    rows = rows.assign(**{name: text[name].map(escape_formulas) for name in text})
    # Python 3.11 does not quote a value that contains a carriage return, which would end its row.
    has_carriage_return = any(
        "\r" in str(value) for name in text for value in (name, *text[name].unique())
    )
    rows.to_csv(
        target,
        index=False,
        header=[escape_formulas(name) for name in rows],
        quoting=csv.QUOTE_NONNUMERIC if has_carriage_return else csv.QUOTE_MINIMAL,
        lineterminator="\n",
        errors="backslashreplace",
    )


def _read_data_frame(frame: pd.DataFrame, is_text_column: Callable[[str], bool]) -> Table:
    """Return `frame` as a `Table`, preserving the data types of the numeric columns."""
    frame, metadata_rows = flatten_data_frame(frame)
    names = list(frame.columns)
    _validate_header(Header(names, ",", 0, 0), len(frame), DATA_FRAME)
    rows, skipped_rows = read_frame_rows(frame, is_text_column, _MISSING_NUMBERS, DATA_FRAME)
    number_format = detect_frame_number_format(rows, is_text_column, DATA_FRAME)
    return Table(DATA_FRAME, rows, number_format, ",", names, metadata_rows + skipped_rows)


def _open_source(source: Path) -> Any:
    """Return `source` as a binary CSV stream. A workbook's first sheet is converted to CSV."""
    require_file_size(source, MAX_MIB, "a CSV file")
    suffix = source.suffix.lower()
    if suffix == ".xlsx":
        return io.BytesIO(convert_workbook(source, MAX_ROWS, MAX_CELLS))
    return gzip.open(source) if suffix == ".gz" else source.open("rb")


def _count_lines(file: IO[bytes], path: Path) -> int:
    """Return the number of lines in `file`, enforcing the size limits before any parsing."""
    line_count = 0
    while chunk := file.read(_MAX_LINE_BYTES):
        newline_count = chunk.count(b"\n") or chunk.count(b"\r")
        if not newline_count and len(chunk) == _MAX_LINE_BYTES:
            raise InputError(
                f"{path} is not a table: the file has a line longer than the limit of "
                f"{_MAX_LINE_BYTES >> 20} MiB.",
                code="line_too_long",
            )
        line_count += newline_count
        if line_count > MAX_ROWS:
            raise InputError(
                f"{path} exceeds the limit of {MAX_ROWS:,} rows, with at least {line_count:,} "
                "lines.",
                code="table_too_large",
            )
        if file.tell() > MAX_MIB * 2**20:
            raise InputError(
                f"{path} exceeds the limit of {MAX_MIB:,} MiB when decompressed.",
                code="table_too_large",
            )
    return line_count


def _parse_table(
    file: IO[str],
    path: Path,
    line_count: int,
    header_names: Collection[str],
    is_text_column: Callable[[str], bool],
) -> Table:
    """Return `file` as a `Table`, detecting the header and number format from the first lines."""
    file.seek(0)
    first_lines = file.readlines(_PREFIX_CHARACTERS)[:_PREFIX_LINES]
    header = find_header(first_lines, path, header_names)
    _validate_header(header, line_count, path)
    text_flags = [is_text_column(name) for name in header.names]

    first_rows = list(csv.reader(first_lines[header.line_count :], delimiter=header.separator))
    description_indices = find_description_rows(header.names, first_rows)
    numerals = (
        value
        for row in first_rows[max(description_indices, default=-1) + 1 :]
        for value, is_text in zip(row, text_flags, strict=False)
        if not is_text
    )
    number_format = detect_number_format(
        islice(numerals, _NUMBER_SAMPLE_SIZE), header.separator, path
    )

    skipped_rows = [header.row_count + 1 + index for index in description_indices]
    rows = _read_rows(file, path, header, text_flags, number_format.decimal, skipped_rows)
    if repeated_headers := find_repeated_headers(rows, path):
        # A repeated header makes numeric columns parse as text, so parse the file again without the
        # repeated rows.
        skipped_rows = sorted(skipped_rows + repeated_headers)
        rows = _read_rows(file, path, header, text_flags, number_format.decimal, skipped_rows)
    extra_header_rows = [*range(1, count_metadata_lines(first_lines) + 1), *skipped_rows]
    return Table(path, rows, number_format, header.separator, header.names, extra_header_rows)


def _validate_header(header: Header, line_count: int, path: Path) -> None:
    """Raise `InputError` if the table exceeds the size limits or has duplicate column names."""
    column_count, row_count = len(header.names), line_count - header.line_count
    if column_count > MAX_COLUMNS or column_count * row_count > MAX_CELLS:
        raise InputError(
            f"{path} has {row_count:,} rows of {column_count:,} columns, but the limits are "
            f"{MAX_COLUMNS:,} columns and {MAX_CELLS:,} cells.",
            code="table_too_large",
        )
    for key, count in Counter(normalize_column_name(name) for name in header.names if name).items():
        if count > 1:
            raise InputError(
                f"{path} has {count} columns named '{key}'. Make the column names unique.",
                code="duplicate_column_name",
            )


def _read_rows(
    file: IO[str],
    path: Path,
    header: Header,
    text_flags: list[bool],
    decimal: str,
    skipped_rows: list[int],
) -> pd.DataFrame:
    """Return the data rows of `file`, except for the row numbers `skipped_rows`.

    `text_flags` marks the columns to parse as strings, and `decimal` is the decimal mark.
    """
    file.seek(0)
    for _ in range(header.line_count):
        file.readline()
    first_row_number = header.row_count + 1
    skipped_indices = [row_number - first_row_number for row_number in skipped_rows]
    # An extra column detects a row with too many cells, which pandas may otherwise truncate.
    text_flags = [*text_flags, True]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)
            warnings.simplefilter("error", pd.errors.ParserWarning)
            rows = pd.read_csv(
                file,
                sep=header.separator,
                names=range(len(text_flags)),
                index_col=False,
                dtype={index: str for index, is_text in enumerate(text_flags) if is_text},
                decimal=decimal,
                skipinitialspace=True,
                skip_blank_lines=False,
                skiprows=skipped_indices,
                keep_default_na=False,
                na_values={
                    index: [""] if is_text else _MISSING_NUMBERS
                    for index, is_text in enumerate(text_flags)
                },
            )
    except (pd.errors.ParserError, pd.errors.ParserWarning) as error:
        row_number = first_row_number + _parse_error_row_index(error)
        raise _build_malformed_row_error(path, [row_number]) from None
    indices = np.delete(np.arange(len(rows) + len(skipped_indices)), skipped_indices)
    rows.index = indices + first_row_number
    overflow = rows.iloc[:, -1].dropna()
    if len(overflow):
        raise _build_malformed_row_error(path, overflow.index)
    rows.columns = [*_resolve_column_names(header, rows), ""]
    return _drop_empty_rows_and_columns(rows, path)


def _parse_error_row_index(error: Exception) -> int:
    """Return the zero-based index of the data row that a pandas parser `error` refers to."""
    # pandas numbers lines from 1 and rows from 0. Its warning about the first row has no number.
    match = re.search(r"(line|row) (\d+)", str(error))
    if not match:
        return 0
    return int(match[2]) - 1 if match[1] == "line" else int(match[2])


def _build_malformed_row_error(path: Path, row_numbers: Collection[int]) -> InputError:
    return InputError(
        f"{path}: row {format_truncated_list(row_numbers)} does not match the header's columns. "
        "Quote cells that contain the separator, close every quote, and name every column.",
        code="malformed_row",
    )


def _resolve_column_names(header: Header, rows: pd.DataFrame) -> list[str]:
    """Return the names in `header`, with `_INDEX_COLUMN` for an unnamed first column of ids.

    Other unnamed columns are spreadsheet margins or saved row numbers, and retain the name "".
    """
    names = [unescape_formulas(name) for name in header.names]
    if not header.names[0] and _INDEX_COLUMN not in header.names:
        first_column = rows.dropna(how="all").iloc[:, 0]
        if first_column.notna().all() and not first_column.str.isdigit().any():
            names[0] = _INDEX_COLUMN
    return names


def _drop_empty_rows_and_columns(rows: pd.DataFrame, path: Path) -> pd.DataFrame:
    """Return `rows` without unnamed columns, and without rows and columns that have no value."""
    has_value = rows.notna().to_numpy() & (rows.columns != "")
    if not has_value.any():
        raise InputError(f"{path} has a header but no rows.", code="empty_table")
    rows = rows.loc[:, has_value.any(axis=0)]
    is_nonempty_row = has_value.any(axis=1)
    return rows if is_nonempty_row.all() else rows[is_nonempty_row]


def _map_unique(
    values: pd.Series, function: Callable[[Any], object], dtype: type = str
) -> pd.Series:
    """Return `function` mapped over `values` and cast to `dtype`, calling once per unique value."""
    codes, unique_values = pd.factorize(values, use_na_sentinel=False)
    results = np.array([function(value) for value in unique_values.tolist()], object)
    return pd.Series(results[codes], values.index, object).astype(dtype)


def _convert_to_string(value: object) -> str:
    return "" if pd.isna(value) else unescape_formulas(str(value)).strip("\0").strip()
