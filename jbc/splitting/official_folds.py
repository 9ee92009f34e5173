"""Read the five published training and test lists of BreaKHis."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from jbc.data.breakhis import BREAKHIS_FILE_NAME
from jbc.data.labels import normalize_spelling
from jbc.errors import InputError, format_truncated_list
from jbc.io.text_files import read_text

_FOLD_COUNT = 5
_MAX_LIST_MIB = 8
# The published lists use "|", which a spreadsheet program may replace with another delimiter.
_DELIMITER = re.compile(r'[|,;"\s]+')


def read_official_splits(directory: Path, paths: pd.Series) -> list[np.ndarray]:
    """Return one array per dsfoldN.txt in `directory`, with "train" or "test" per image path."""
    image_keys = paths.map(lambda path: _parse_image_key(Path(path).name))
    splits = []
    for fold in range(1, _FOLD_COUNT + 1):
        file = directory / f"dsfold{fold}.txt"
        if not file.is_file():
            raise InputError(
                f"{file} does not exist. Set split.official to the directory of the fold lists.",
                code="fold_list_not_found",
            )
        subsets = image_keys.map(_read_fold_list(file))
        if subsets.isna().any():
            raise InputError(
                f"{file} has no row for {subsets.isna().sum()} of the {len(paths)} images: "
                f"{format_truncated_list(paths[subsets.isna()], 3)}.",
                code="incomplete_fold_list",
            )
        splits.append(subsets.to_numpy())
    return splits


def _read_fold_list(file: Path) -> dict[str, str]:
    """Return the subset, "train" or "test", that `file` assigns to each image key."""
    subsets_by_key: dict[str, str] = {}
    lines = read_text(file, _MAX_LIST_MIB, "a list of folds").split("\n")
    for row_number, line in enumerate(lines, 1):
        key = _parse_image_key(line)
        if not key:
            continue
        subsets = {"train", "test"}.intersection(map(normalize_spelling, _DELIMITER.split(line)))
        if len(subsets) != 1:
            raise InputError(
                f"{file}: row {row_number} must contain either train or test, but is "
                f"{line[:120]!r}.",
                code="invalid_fold_list_row",
            )
        subset = subsets.pop()
        if subsets_by_key.setdefault(key, subset) != subset:
            raise InputError(
                f"{file}: row {row_number} assigns {key} to {subset}, but an earlier row assigns "
                f"the same image to {subsets_by_key[key]}.",
                code="conflicting_fold_list_rows",
            )
    if not subsets_by_key:
        raise InputError(
            f"{file} has no rows of the form name|magnification|fold|train or test.",
            code="empty_fold_list",
        )
    return subsets_by_key


def _parse_image_key(text: str) -> str:
    """Return the BreaKHis image name in `text`, or "" if there is none.

    The key omits the directory and suffix, because redistributed copies often change both.
    """
    match = BREAKHIS_FILE_NAME.search(text)
    return match[0].upper() if match else ""
