"""Escape text that a spreadsheet would evaluate as a formula (CSV injection)."""

import re

# A spreadsheet that expects a different separator starts a new cell inside the text.
_CELL_START = r"(?:^|(?<=[;\t\r\n]))"
_FORMULA_START = r"""(?=['" ]*[=+\-@＝＋－＠\t\r])"""
_FORMULA = re.compile(_CELL_START + _FORMULA_START)
_ESCAPED_FORMULA = re.compile(f"{_CELL_START}'{_FORMULA_START}")


def escape_formulas(value: object) -> object:
    """Return `value` with an apostrophe before each formula, or unchanged if not a string."""
    return _FORMULA.sub("'", value) if isinstance(value, str) else value


def unescape_formulas(text: str) -> str:
    """Return `text` without the apostrophes that `escape_formulas` inserts."""
    return _ESCAPED_FORMULA.sub("", text) if "'" in text else text
