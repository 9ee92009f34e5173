"""Detect the header row, the separator and the column names of a CSV file."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from jbc.errors import InputError

_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 50
_SPACING = re.compile(r"[\s_]+")
_LETTER = re.compile(r"[^\W\d_]")
_SEPARATOR_DIRECTIVE = re.compile(r'"?sep=.?"?')
# The row of data types among the "#" rows above the header of cBioPortal's clinical tables.
_CBIOPORTAL_TYPES = re.compile(r'"?#((STRING|NUMBER|BOOLEAN)[\s,;"]*)+', re.IGNORECASE)
_WDBC_MEASUREMENTS = (
    *("radius", "texture", "perimeter", "area", "smoothness", "compactness", "concavity"),
    *("concave points", "symmetry", "fractal dimension"),
)
# UCI's wdbc.data and breast-cancer-wisconsin.data have no header, and are recognized by the pattern
# of their first row. The column names for wdbc.data are scikit-learn's.
_WISCONSIN_HEADERS = {
    r"\d+,[BM](,[\d.]+){30}": [
        "id",
        "diagnosis",
        *(f"mean {name}" for name in _WDBC_MEASUREMENTS),
        *(f"{name} error" for name in _WDBC_MEASUREMENTS),
        *(f"worst {name}" for name in _WDBC_MEASUREMENTS),
    ],
    r"\d{5,8}(,([1-9]|10|\?)){9},[24]": [
        *("id", "clump thickness", "uniformity of cell size", "uniformity of cell shape"),
        *("marginal adhesion", "single epithelial cell size", "bare nuclei", "bland chromatin"),
        *("normal nucleoli", "mitoses", "class"),
    ],
}


class Header(NamedTuple):
    """The column names and separator of a CSV file, and the position of the first data row."""

    names: list[str]
    separator: str
    line_count: int
    """The number of text lines above the first data row."""
    row_count: int
    """The number of spreadsheet rows above the first data row. A row may span several lines."""


def normalize_column_name(name: str) -> str:
    """Return `name` case-folded, with one underscore per run of whitespace and underscores."""
    return _SPACING.sub("_", name.strip().casefold())


def find_header(first_lines: list[str], path: Path, expected_names: Collection[str]) -> Header:
    """Return the header among the `first_lines` of the file `path`.

    The header is the row that contains the most `expected_names` under any separator. If no row
    contains an expected name, the header is the row with the most cells that contain a letter.
    """
    if not any(line.strip() for line in first_lines):
        raise InputError(
            f"{path} is empty: expected a header and at least one data row.", code="empty_table"
        )
    for first_row_pattern, names in _WISCONSIN_HEADERS.items():
        if re.fullmatch(first_row_pattern, first_lines[0].strip()):
            return Header(names, ",", line_count=0, row_count=0)

    metadata_count = count_metadata_lines(first_lines)
    candidates = [row for row in _iter_candidates(first_lines) if row.line_count > metadata_count]
    if not candidates:
        raise build_malformed_csv_error(path)
    expected_keys = {normalize_column_name(name) for name in expected_names}

    def count_expected_names(header: Header) -> int:
        return len(expected_keys.intersection(map(normalize_column_name, header.names)))

    # A title row may contain an expected name too, but it has fewer non-empty cells.
    best = max(candidates, key=lambda row: (count_expected_names(row), sum(map(bool, row.names))))
    if count_expected_names(best):
        return best
    return max(candidates, key=lambda row: sum(bool(_LETTER.search(name)) for name in row.names))


def count_metadata_lines(first_lines: list[str]) -> int:
    """Return the number of cBioPortal metadata lines at the start of `first_lines`."""
    comments = list(takewhile(lambda line: line.lstrip('"').startswith("#"), first_lines))
    return len(comments) if any(map(_CBIOPORTAL_TYPES.fullmatch, comments)) else 0


def build_malformed_csv_error(path: Path) -> InputError:
    """Return the error for a file `path` that Python's `csv` module cannot parse."""
    return InputError(
        f"{path} has a cell that exceeds the CSV field size limit of {csv.field_size_limit():,} "
        "characters, or an unclosed quote. Check the quoting of the cells.",
        code="malformed_csv",
    )


def _iter_candidates(first_lines: list[str]) -> Iterator[Header]:
    """Yield each leading row, parsed with each separator, as a candidate header."""
    # Excel hides a first line such as "sep=;", so that line has no row number.
    first_row_number = 0 if _SEPARATOR_DIRECTIVE.fullmatch(first_lines[0].strip()) else 1
    for separator in _SEPARATORS:
        reader = csv.reader(first_lines, delimiter=separator, skipinitialspace=True)
        # With the wrong separator, a wide row is one cell that exceeds the field size limit.
        with suppress(csv.Error):
            for row_number, row in enumerate(islice(reader, _MAX_TITLE_ROWS), first_row_number):
                names = [cell.strip() for cell in row]
                yield Header(names, separator, reader.line_num, row_number)
