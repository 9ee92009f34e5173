"""Parse numbers that have locale-specific decimal marks and thousands separators."""

import math
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from jbc.errors import InputError

_OPPOSITE_MARKS = {".": ",", ",": "."}
_THOUSANDS_SEPARATORS = {".": ",' ’", ",": ".' ’"}
"""The characters that may separate thousands, by decimal mark."""
_NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{separators}]\d{{3}})+)"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?",
        re.ASCII,
    )
    for mark, separators in _THOUSANDS_SEPARATORS.items()
}
_TO_FLOAT_LITERAL = {
    mark: str.maketrans({**dict.fromkeys(separators), mark: "."})
    for mark, separators in _THOUSANDS_SEPARATORS.items()
}
_INTEGER_PATTERN = re.compile(r"(\d+|[1-9]\d{0,2}(?:[,'’\s]\d{3})+)(?:\.0+)?")
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}


class NumberFormat(NamedTuple):
    """The notation of the numbers in a table."""

    decimal: str = "."
    """The decimal mark: "." or ","."""
    grouped: bool = False
    """Whether thousands are separated, by "," with a decimal point or by "." with a decimal comma.
    """


def parse_number(text: str, number_format: NumberFormat) -> float:
    """Return the numeric value of `text` in `number_format`, or NaN if `text` is not a number.

    A percentage is divided by 100, and "true" and "false" are 1 and 0.
    """
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-")
    numeral = text.removesuffix("%").rstrip()
    decimal, grouped = number_format
    has_invalid_mark = not grouped and _OPPOSITE_MARKS[decimal] in numeral
    if has_invalid_mark or not _NUMBER_PATTERNS[decimal].fullmatch(numeral):
        return _BOOLEAN_VALUES.get(text.casefold(), math.nan)
    value = float(numeral.translate(_TO_FLOAT_LITERAL[decimal]))
    return value / 100 if text.endswith("%") else value


def normalize_integer_text(text: str) -> str:
    """Return only the digits of a formatted integer such as "1,001.0". Other text is unchanged."""
    match = _INTEGER_PATTERN.fullmatch(text)
    return re.sub(r"\D", "", match[1]) if match else text


def find_decimal_marks(text: str) -> list[str]:
    """Return the decimal marks with which `text` parses as a number, or [] for non-numeric text."""
    return [
        mark
        for mark in ".,"
        if not math.isnan(parse_number(text, NumberFormat(mark, grouped=True)))
    ]


def detect_number_format(values: Iterable[str], separator: str, path: Path) -> NumberFormat:
    """Return the number format of `values`, by a majority vote of the unambiguous values.

    Args:
        values: The text of the cells.
        separator: The file's cell separator, which is evidence of the locale.
        path: The file, for error messages.

    Raises:
        InputError: If a value such as "1,200" is ambiguous, and no other value decides the format.
    """
    votes = {".": 0, ",": 0}
    thousands_marks: set[str] = set()
    ambiguous_values = {}
    for value in values:
        present_marks = [mark for mark in votes if mark in value]
        valid_marks = find_decimal_marks(value) if present_marks else []
        if len(valid_marks) == 1:
            votes[valid_marks[0]] += 1
            thousands_marks.update(set(present_marks) - set(valid_marks))
        elif valid_marks:
            ambiguous_values[present_marks[0]] = value.strip()

    decimal = "," if votes[","] > votes["."] else "."
    opposite = _OPPOSITE_MARKS[decimal]
    if opposite in thousands_marks or (separator == opposite and votes[decimal] > 0):
        return NumberFormat(decimal, grouped=True)
    unresolved_marks = [opposite]
    if separator == ";" and not votes[decimal]:
        # Locales that separate cells with semicolons often separate thousands with a point.
        unresolved_marks.append(decimal)
    for mark in unresolved_marks:
        if mark in ambiguous_values:
            raise InputError(
                f"{path}: '{mark}' in '{ambiguous_values[mark]}' may be a decimal mark or a "
                "thousands separator. Save the file with commas between cells, a decimal point "
                "and no thousands separator.",
                code="ambiguous_number_format",
            )
    return NumberFormat(decimal, grouped=False)
