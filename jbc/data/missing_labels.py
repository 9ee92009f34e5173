"""Detect labels that denote a missing value and not a class, such as NA or [Not Evaluated]."""

import re
import unicodedata
from collections.abc import Collection

import pandas as pd

from jbc.errors import format_truncated_list

_NEGATED_PARTICIPLES = (
    r"available|applicable|known|recorded|reported|done|assessed|evaluated|evaluable|assessable"
    r"|performed|tested|determined|specified|stated|provided|given|collected|documented|labell?ed"
    r"|annotated|examined|scored|graded|measured|allowed to collect"
)
_MISSING_TOKEN = re.compile(
    r"n ?[./\\]? ?[ad]|n/k|nan|null|(unk|unknown|missing)( data| value| label| status)?"
    r"|undefined|undetermined|unavailable|unspecified|unlabell?ed|unassigned|untested|unevaluable"
    r"|[cp]?[nmg]x|[cp]tx|pending|tbd|discrepancy|no (data|label|value|info(rmation)?|result)"
    rf"|((data|test) )?not ?({_NEGATED_PARTICIPLES})|cannot be (assessed|determined)"
    r"|performed but not available|#n/a|#[a-z/0]+[!?]|\?*|[-–—−]+"
)
_NUMERIC_CODES = (99, 999, 9999, -9, -99, -999, -9999)


def is_missing_token(text: str) -> bool:
    """Return whether `text` is empty or a missing-value token, ignoring case and brackets."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("_", " ")
    text = re.sub(r"(?<=[a-z])-(?=[a-z])", " ", text)
    text = " ".join(text.split())
    # Excel writes "(blank)". Without the parentheses, "blank" may be a class of tiles.
    return text == "(blank)" or bool(_MISSING_TOKEN.fullmatch(text.strip("[]<>()'\". ")))


def find_missing_labels(labels: pd.Series, requested_classes: Collection[str] = ()) -> pd.Series:
    """Return a boolean mask of the `labels` that denote a missing value.

    A name in `requested_classes` is never treated as missing.
    """
    names = set(labels.unique())
    missing_names = set(filter(is_missing_token, names))
    # If a label ends in "+", then "-" denotes the negative class.
    if any(name.strip("() ").endswith("+") for name in names):
        missing_names = {name for name in missing_names if not re.fullmatch(r"\(?[-–−]\)?", name)}
    for code in _NUMERIC_CODES:
        # A code is a class number if an adjacent integer is also a label, as 98 is for 99.
        if len(names - missing_names) > 2 and names.isdisjoint([str(code - 1), str(code + 1)]):
            missing_names.add(str(code))
    requested_keys = {name.casefold() for name in requested_classes if name}
    return labels.isin([name for name in missing_names if name.casefold() not in requested_keys])


def format_label_counts(labels: pd.Series) -> str:
    """Return the count of each distinct value in `labels` as text, such as "4 empty, 2 'NA'"."""
    counts = labels.value_counts()
    return format_truncated_list(
        f"{count} '{name}'" if name else f"{count} empty" for name, count in counts.items()
    )
