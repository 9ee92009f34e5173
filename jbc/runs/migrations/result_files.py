"""Add the columns and keys that the result files of earlier versions lack.

Result files have no format number, so each function detects the missing entries. Only this module
parses the description strings in `details.json`, and the parser matches the wording of the earlier
versions.
"""

import re
from typing import Any

import pandas as pd

from jbc.config.schema import Config
from jbc.data.dataset import CaseType, SplitUnit

_CASE_TYPES = {
    "images": CaseType.IMAGE,
    "crops": CaseType.LESION,
    "slides": CaseType.SLIDE,
    "exams": CaseType.VOLUME,
    "volumes": CaseType.VOLUME,
    "bags": CaseType.BAG,
    "rows": CaseType.ROW,
}
_SPLIT_UNITS = {
    "patients": SplitUnit.PATIENT,
    "split groups": SplitUnit.SPLIT_GROUP,
    "clusters of": SplitUnit.CLUSTER,
}


def migrate_data_details(data: dict[str, Any]) -> dict[str, Any]:
    """Return `data` with any missing `case_type` and `split_units` parsed from the display text."""
    if "case_type" in data:
        return data
    unit = data.get("unit") or ("patients" if data["patients_known"] else "groups of duplicates")
    return data | {
        "unit": unit,
        "case_type": _parse_case_type(data["kind"]).value,
        "split_units": [_parse_split_unit(phrase) for phrase in unit.split(" and ")],
    }


def migrate_tables(
    splits: pd.DataFrame, predictions: pd.DataFrame, config: Config
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return `splits` and `predictions` of format 1 or 2 with the current columns added.

    `split_group` is copied from `patient`, which stored the split groups in those formats.
    `predictions` also gains the column `repeat`.
    """
    repeats = config.split.get_repeat_number(predictions["fold"])
    return (
        splits.assign(split_group=splits["patient"]),
        predictions.assign(split_group=predictions["patient"], repeat=repeats),
    )


def _parse_case_type(description: str) -> CaseType:
    """Return the type that the first plural noun of `description` names, or else `ROW`."""
    for word in re.findall(r"\w+", description):
        if word in _CASE_TYPES:
            return _CASE_TYPES[word]
    return CaseType.ROW


def _parse_split_unit(phrase: str) -> str:
    """Return the lower-case name of the `SplitUnit` that `phrase` describes."""
    matches = (unit for prefix, unit in _SPLIT_UNITS.items() if phrase.startswith(prefix))
    return str(next(matches, SplitUnit.CASE).name).lower()
