"""Convert the first sheet of an Excel workbook to CSV, in time linear in the number of values."""

import csv
import io
import re
import zipfile
import zlib
from contextlib import closing
from pathlib import Path

from jbc.errors import InputError

# The limit on the decompressed size, which is low because a workbook parses far slower than CSV.
MAX_WORKBOOK_MIB = 256
# The limit on empty cells is `_MAX_EMPTY_CELLS`, plus `_MAX_EMPTY_CELLS_PER_VALUE` for each
# non-empty cell.
_MAX_EMPTY_CELLS, _MAX_EMPTY_CELLS_PER_VALUE = 5_000_000, 20
_MAX_EMPTY_ELEMENTS = 1_000_000
# Patterns for cells and rows that have formatting but no value. Such elements can be removed
# because the attribute `r` stores each element's position explicitly.
_EMPTY_CELL = re.compile(rb'<(?:\w+:)?c (?=[^<>]*\br=")[^<>]*(?:/>|></(?:\w+:)?c>)')
_EMPTY_ROW = re.compile(rb'<(?:\w+:)?row (?=[^<>]*\br=")[^<>]*(?:/>|>\s*</(?:\w+:)?row>)')

_Rows = dict[int, dict[int, object]]
"""The cell values of a sheet, keyed by one-based row number and then by one-based column number."""


def convert_workbook(path: Path, max_rows: int, max_cells: int) -> bytes:
    """Return the first sheet as UTF-8 CSV with the same row numbers, without empty columns."""
    try:
        rows = _read_values(path, max_rows, max_cells)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, LookupError, ValueError, TypeError, SyntaxError):
        raise InputError(
            f"{path} is corrupt, or is not an Excel workbook. Save the file as .xlsx or CSV.",
            code="corrupt_workbook",
        ) from None
    columns = sorted({column for values in rows.values() for column in values})
    row_count, value_count = max(rows, default=0), sum(map(len, rows.values()))
    cell_limit = min(max_cells, _MAX_EMPTY_CELLS + _MAX_EMPTY_CELLS_PER_VALUE * value_count)
    if row_count * len(columns) > cell_limit:
        raise InputError(
            f"{path} has {value_count:,} values in {row_count:,} rows of {len(columns):,} columns, "
            f"which exceeds the limit of {cell_limit:,} cells. Delete any cells outside the table, "
            f"such as the cells in row {row_count}.",
            code="table_too_large",
        )
    text = io.StringIO()
    writer = csv.writer(text)
    for row_number in range(1, row_count + 1):
        writer.writerow(map(rows[row_number].get, columns) if row_number in rows else ())
    return text.getvalue().encode()


def _read_values(path: Path, max_rows: int, max_cells: int) -> _Rows:
    """Return the non-empty, non-error values of the first sheet, with integral floats as ints."""
    # Importing openpyxl would slow down every command that reads no workbook.
    import openpyxl
    from openpyxl.cell.cell import ERROR_CODES

    archive = _remove_empty_cells(path)
    rows: _Rows = {}
    cell_count = 0
    workbook = openpyxl.load_workbook(archive, read_only=True, data_only=True, keep_links=False)
    with closing(workbook):
        sheet = workbook.worksheets[0]
        sheet.reset_dimensions()  # The declared range may be too small or too large.
        for row_number, row in enumerate(sheet.iter_rows(values_only=True), 1):
            cell_count += len(row)
            if row_number > max_rows or cell_count > max_cells:
                raise InputError(
                    f"{path} exceeds the limit of {max_rows:,} rows or {max_cells:,} cells in row "
                    f"{row_number}. Delete any cells outside the table.",
                    code="table_too_large",
                )
            values = {
                column: int(value) if isinstance(value, float) and value.is_integer() else value
                for column, value in enumerate(row, 1)
                if value is not None and value != "" and value not in ERROR_CODES
            }
            if values:
                rows[row_number] = values
    return rows


def _remove_empty_cells(path: Path) -> io.BytesIO:
    """Return a copy of the workbook `path` without empty cells, which openpyxl parses slowly."""
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        size_bytes = sum(member.file_size for member in source.infolist())
        if size_bytes > MAX_WORKBOOK_MIB * 2**20:
            raise InputError(
                f"{path} exceeds the limit of {MAX_WORKBOOK_MIB} MiB when decompressed, with "
                f"{size_bytes / 2**20:,.1f} MiB. Save the sheet as CSV.",
                code="table_too_large",
            )
        for name in dict.fromkeys(source.namelist()):
            content = source.read(name)
            if "worksheets/" in name:
                content = _EMPTY_ROW.sub(b"", _EMPTY_CELL.sub(b"", content))
                empty_count = content.count(b"/>")
                if empty_count > _MAX_EMPTY_ELEMENTS:
                    raise InputError(
                        f"{path} has {empty_count:,} empty cells or merged ranges in one sheet, "
                        f"but the limit is {_MAX_EMPTY_ELEMENTS:,}. Save the sheet as CSV.",
                        code="table_too_large",
                    )
            target.writestr(name, content)
    return copy
