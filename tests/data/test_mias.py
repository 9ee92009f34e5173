"""The ground-truth table of mini-MIAS, including copies that an editor has re-saved."""

import pytest

from jbc.data.mias import find_ground_truth_table
from tests.assertions import raises_input_error

TABLE_TEXT = "mdb001 G CIRC B 535 425 197\nmdb002 D NORM\n"


def parse_table(directory, text, name="Info.txt", encoding="utf-8"):
    (directory / name).write_bytes(text.encode(encoding))
    return find_ground_truth_table(directory, [directory / "mdb001.pgm"])


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (TABLE_TEXT.replace(" ", ";").replace("NORM", "NORM;;;;"), "info.csv"),
        (TABLE_TEXT.swapcase().replace(" ", '","').replace("535", "535.0"), "Info.txt"),
    ],
)
def test_find_ground_truth_table_accepts_spreadsheet_formats(tmp_path, text, name):
    lesion, normal = parse_table(tmp_path, text, name).to_numpy().tolist()
    assert lesion == ["mdb001", "G", "CIRC", "B", 535, 425, 197]
    assert normal[:3] == ["mdb002", "D", "NORM"]


def test_find_ground_truth_table_ignores_prose_file(tmp_path):
    text = "Each image, such as mdb001, © MIAS"
    assert parse_table(tmp_path, text, "Licence.txt", "latin-1") is None


def test_find_ground_truth_table_rejects_utf16(tmp_path):
    with raises_input_error("invalid_mias_table", "Info.txt", "UTF-8"):
        parse_table(tmp_path, TABLE_TEXT, encoding="utf-16")


def test_find_ground_truth_table_rejects_conflicting_rows(tmp_path):
    with raises_input_error("conflicting_mias_rows", "1, 3"):
        parse_table(tmp_path, TABLE_TEXT + "mdb001 G CIRC M 535 425 197\n")
