"""Normalise free-text covariate values: missing-value tokens, number formats and units."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from jbc.data.csv.numerals import (
    NumberFormat,
    detect_number_format,
    find_decimal_marks,
    parse_number,
)
from jbc.data.csv.parsing import Table, normalize_column_name
from jbc.data.labels import normalize_spelling, standardize_spelling
from jbc.errors import InputError, format_truncated_list

COVARIATE_PREFIX = "column "
"""The name prefix of the columns of `Dataset.cases` that contain normalised covariate values."""
_MISSING_VALUE = re.compile(
    r"[\[<(]?(|n[./]?[ad]\.?|na[nt]|null|unk(nown)?|missing|\?+|\.|--+|–|—|#n/a|#[a-z/0]+[!?]"
    r"|not (known|available|applicable|recorded|reported|done|assessed|evaluated))[\]>)]?"
)
_MEASUREMENT = re.compile(
    r"(?P<bound>[<>≤≥~≈]=?|)\s*(?P<numeral>[-+−]?[\d.,'’ ]*\d(e[-+]?\d+)?)\s*(?P<plus>\+?)\s*"
    r"(?P<unit>%|[^\W\d_][\w/]*|)\.?"
)
_YEAR_UNIT = re.compile(r"y(ea)?r?s?|y/?o")
# Any single letter except g (grams) and y (years) is the suffix of a grade such as 4a.
_GRADE_SUFFIX = re.compile(r"[a-fh-xz]")
_BOOLEAN_VALUES = {
    **dict.fromkeys(["yes", "y", "true", "pos", "positive"], 1.0),
    **dict.fromkeys(["no", "n", "false", "neg", "negative"], 0.0),
}
_MAX_MAGNITUDE = 1e30


class Measurement(NamedTuple):
    """A parsed covariate value."""

    value: float
    """The number, or NaN if the text is not numeric."""
    unit: str = ""
    is_bound: bool = False
    """Whether the text is an inequality or an approximation, such as >90."""


def has_covariate(table: Table, name: str) -> bool:
    """Return whether the header of `table` has the column `name`, even if the column is empty."""
    header_keys = {normalize_column_name(header) for header in table.header_names}
    return bool(table.find_column([name])) or normalize_column_name(name) in header_keys


def read_covariate(table: Table, name: str) -> pd.Series:
    """Return the column `name` as strings, with decimal points and with "" for missing values."""
    if has_covariate(table, name) and not table.find_column([name]):
        return pd.Series("", table.rows.index)
    values = table.get_strings(table.resolve_column(name))
    matches = {value: _MEASUREMENT.fullmatch(_fold_case(value)) for value in values.unique()}
    numerals = [match["numeral"] for match in matches.values() if match]
    if table.number_format.decimal == ",":
        # If the table uses a decimal comma, add one vote for that format to this column's format
        # detection.
        numerals.append("0,5")
    number_format = detect_number_format(numerals, table.separator, table.path)
    normalized = {value: _normalize_text(value, number_format) for value in matches}
    return standardize_spelling(values.map(normalized))


def build_missing_columns_error(names: Sequence[str], table_name: object = "") -> InputError:
    """Return the error for covariates `names` missing from the input or the table `table_name`."""
    message = f"This model was trained with {format_truncated_list(names)}"
    if table_name:
        message += f", which {table_name} lacks. Add each column; empty values are allowed."
    else:
        message += (
            ". List the images in a manifest with the same columns, or pass the values, as in "
            f"--with {names[0]}=VALUE. An empty value counts as missing."
        )
    return InputError(message, code="missing_covariates")


def normalize_covariate_value(value: object) -> str:
    """Return the normalised text of a single `value` that does not come from a table."""
    return "" if pd.isna(value) else _normalize_text(str(value), NumberFormat())


def parse_measurement(text: str) -> Measurement:
    """Return the number and unit in the normalised `text`, with 1 for "yes" and 0 for "no"."""
    key = normalize_spelling(text)
    if key in _BOOLEAN_VALUES:
        return Measurement(_BOOLEAN_VALUES[key])
    match = _MEASUREMENT.fullmatch(key)
    if not match or _GRADE_SUFFIX.fullmatch(match["unit"]):
        return Measurement(math.nan)
    value = parse_number(match["numeral"], NumberFormat())
    if not abs(value) < _MAX_MAGNITUDE:
        value = math.nan
    return Measurement(value, match["unit"], bool(match["bound"]))


def _fold_case(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _normalize_text(text: str, number_format: NumberFormat) -> str:
    """Return "" for a missing value, a canonical form for a measurement, or else `text`."""
    folded_text = _fold_case(text)
    if _MISSING_VALUE.fullmatch(folded_text):
        return ""
    match = _MEASUREMENT.fullmatch(folded_text)
    if not match:
        return text.strip()
    # A column may mix 2.5 and 2,5, so an unambiguous numeral overrides `number_format`.
    decimal_marks = find_decimal_marks(match["numeral"])
    if len(decimal_marks) == 1:
        number_format = NumberFormat(decimal_marks[0], True)
    value = parse_number(match["numeral"], number_format)
    if math.isnan(value):
        return text.strip()
    unit = "y" if _YEAR_UNIT.fullmatch(match["unit"]) else match["unit"]
    return f"{match['bound']}{value:.15g}{match['plus']}{unit}"
