"""The error that the command line maps to exit status 2, and helpers that format messages."""

import difflib
import re
from collections.abc import Iterable

# Matches the C0 control characters except tab and newline, DEL, the C1 control characters,
# bidirectional controls, line and paragraph separators, and the code points that XML forbids.
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
    r"\ud800-\udfff\ufffe\uffff]"
)


class InputError(ValueError):
    """Invalid user input. The message names the file or option at fault, and the remedy.

    Args:
        message: The text for the user. Its wording may change between releases.
        code: An identifier of the cause in snake case, for programs and tests.

    Example:
        >>> InputError("fold=9 is out of range.", code="fold_out_of_range").code
        'fold_out_of_range'
    """

    def __init__(self, message: str, *, code: str = "invalid_input") -> None:
        super().__init__(message)
        self.code = code

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


def escape_control_characters(text: str) -> str:
    r"""Replace each control character with its Python escape, such as \x1b, for display."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def format_truncated_list(items: Iterable[object], max_count: int = 8) -> str:
    """Join the first `max_count` items with commas, and append the number of omitted items."""
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_count} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + suffix


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that proposes the choice closest to `word`, or lists all `choices`."""
    choices = list(choices)
    matches = difflib.get_close_matches(word, choices, n=1, cutoff=0.7)
    return (
        f"Did you mean '{matches[0]}'?"
        if matches
        else f"Choose from {format_truncated_list(choices, 20)}."
    )
