"""The fold lists of BreaKHis, including copies that an editor has re-saved."""

import pandas as pd
import pytest

from jbc.splitting.official_folds import read_official_splits
from tests.assertions import raises_input_error

NAMES = ["SOB_B_A-14-1AB-100-001.png", "SOB_M_DC-14-2-40-002.png"]
FOLD_LIST = f"{NAMES[0]}|100|1|train\n{NAMES[1]}|40|1|test\n"


def parse_fold_list(directory, text, encoding="utf-8"):
    for fold in range(1, 6):
        (directory / f"dsfold{fold}.txt").write_bytes(text.encode(encoding))
    return list(read_official_splits(directory, "copy/" + pd.Series(NAMES))[4])


@pytest.mark.parametrize("delimiter", ["|", ",", ";", "\t", " | "])
def test_read_official_splits_accepts_spreadsheet_formats(tmp_path, delimiter):
    text = "name|zoom|fold|part\n" + FOLD_LIST.upper()
    text = text.replace("\n", "|\r\n").replace("|", delimiter)
    assert parse_fold_list(tmp_path, text, "utf-8-sig") == ["train", "test"]


@pytest.mark.parametrize(
    ("text", "encoding", "code", "expected_value"),
    [
        (FOLD_LIST.replace("test", ""), "utf-8", "invalid_fold_list_row", "row 2"),
        (FOLD_LIST + f"{NAMES[0]}|100|1|test", "utf-8", "conflicting_fold_list_rows", "row 3"),
        (FOLD_LIST.split()[0], "utf-8", "incomplete_fold_list", f"copy/{NAMES[1]}"),
        (FOLD_LIST, "utf-16", "invalid_text_encoding", "UTF-8"),
    ],
)
def test_read_official_splits_rejects_invalid_list(tmp_path, text, encoding, code, expected_value):
    with raises_input_error(code, "dsfold1.txt", expected_value):
        parse_fold_list(tmp_path, text, encoding)
