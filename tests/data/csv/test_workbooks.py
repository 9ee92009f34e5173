"""Excel workbooks with isolated cells, incorrect dimensions and formatted empty ranges."""

import tracemalloc
import zipfile

import openpyxl
import pandas as pd
import pytest
from openpyxl.utils import get_column_letter

from jbc.data.csv.parsing import read_table
from tests.assertions import raises_input_error

TABLE = pd.DataFrame(
    {"patient": ["007", "7", "P, 3"], "label": ["a", "b", "a"], "size": [1.5, 2, 3e-7]}
)


def write_workbook(path, coordinates=(), replacements=()):
    """Save TABLE plus a value at each of `coordinates`, then apply `replacements` to the XML."""
    workbook = openpyxl.Workbook()
    for row in [TABLE.columns, *TABLE.to_numpy()]:
        workbook.active.append(list(row))
    for coordinate in coordinates:
        workbook.active[coordinate] = "x"
    workbook.save(path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    sheet_name = "xl/worksheets/sheet1.xml"
    for old, new in replacements:
        assert old.encode() in members[sheet_name]
        members[sheet_name] = members[sheet_name].replace(old.encode(), new.encode())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def assert_reads_table(path):
    rows = read_table(path, ["label"], ["patient", "label"]).rows
    assert rows.index.tolist() == [2, 3, 4]
    assert rows.to_dict("list") == TABLE.to_dict("list")


@pytest.mark.parametrize("coordinate", ["XFD1048576", "XFD2", "E1048576"])
def test_read_table_ignores_isolated_cell(tmp_path, coordinate):
    assert_reads_table(write_workbook(tmp_path / "table.xlsx", [coordinate]))


FORMATTED_ROWS = "".join(f'<row r="{n}"><c r="XFD{n}" s="0"/></row>' for n in range(5, 20_000))
MERGED_RANGE = '<mergeCells><mergeCell ref="E5:XFD1048576"/></mergeCells>'


@pytest.mark.parametrize(
    "replacement",
    [
        ('ref="A1:C4"', 'ref="A1:XFD1048576"'),
        ('ref="A1:C4"', 'ref="A1:A1"'),
        ("</sheetData>", FORMATTED_ROWS + "</sheetData>"),
        ("</sheetData>", "</sheetData>" + MERGED_RANGE),
    ],
    ids=["large dimension", "small dimension", "formatted cells", "merged range"],
)
def test_read_table_ignores_ranges_without_values(tmp_path, replacement):
    assert_reads_table(write_workbook(tmp_path / "table.xlsx", replacements=[replacement]))


def test_read_table_rejects_sparse_workbook_with_bounded_memory(tmp_path):
    coordinates = [f"{get_column_letter(column)}9" for column in range(5, 305)]
    path = write_workbook(tmp_path / "table.xlsx", [*coordinates, "A20000"])
    tracemalloc.start()
    try:
        with raises_input_error("table_too_large", "row 20000"):
            read_table(path, ["label"], [])
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


def test_read_table_rejects_row_number_above_limit(tmp_path):
    path = write_workbook(
        tmp_path / "table.xlsx", replacements=[('row r="4"', 'row r="4000000000"')]
    )
    with raises_input_error("table_too_large", "1,048,576"):
        read_table(path, ["label"], [])
