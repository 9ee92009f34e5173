"""Detect patient identifiers in file names and other text."""

import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate

# Identifiers below these lengths occur by chance, so a short identifier matches only as a whole
# token, and only in text that belongs to the same patient.
_MIN_LETTER_COUNT, _MIN_DIGIT_COUNT = 4, 6
_UMLAUTS = str.maketrans({"ä": "ae", "ö": "oe", "ü": "ue", "ø": "oe", "å": "aa"})


class IdentifierMatcher:
    """A predicate that detects identifiers, ignoring letter case, accents and punctuation."""

    def __init__(self, identifiers_by_patient: Iterable[tuple[str, ...]]) -> None:
        self._long_identifiers = {
            spelling
            for identifiers in identifiers_by_patient
            for spelling in _list_spellings(identifiers)
            if len(spelling) >= (_MIN_DIGIT_COUNT if spelling.isdigit() else _MIN_LETTER_COUNT)
        }
        self._lengths = {len(identifier) for identifier in self._long_identifiers}

    def __call__(self, text: str, patient_identifiers: tuple[str, ...] = ()) -> bool:
        """Return whether `text` contains an identifier.

        A long identifier of any patient matches as a substring. The `patient_identifiers` also
        match as whole tokens, regardless of length.
        """
        return self._has_long_identifier(text) or _has_token(text, patient_identifiers)

    def _has_long_identifier(self, text: str) -> bool:
        """Return whether any patient's long identifier is a substring of the normalised `text`."""
        normalized = normalize_identifier(text)
        return not self._long_identifiers.isdisjoint(
            normalized[start : start + length]
            for length in self._lengths
            for start in range(len(normalized) - length + 1)
        )


def normalize_identifier(text: str) -> str:
    """Return the letters and digits of `text`, in lowercase and without accents."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.casefold())))


def _has_token(text: str, identifiers: tuple[str, ...]) -> bool:
    """Return whether consecutive tokens of `text` concatenate to any of `identifiers`.

    For example, the text "7-0-4" matches the identifier "704".
    """
    # Single letters, such as initials, would match by chance.
    spellings = {
        spelling.lstrip("0")
        for spelling in _list_spellings(identifiers)
        if spelling.isdigit() or len(spelling) > 1
    }
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)
    tokens = [normalize_identifier(token) for token in re.findall(r"\d+|[^\W\d_]+", spaced)]
    return any(
        joined.lstrip("0") in spellings
        for start in range(len(tokens))
        for joined in accumulate(tokens[start : start + _MIN_DIGIT_COUNT])
    )


@lru_cache(maxsize=2**16)
def _list_spellings(identifiers: tuple[str, ...]) -> frozenset[str]:
    """Return the normalised `identifiers`, with and without transliterated umlauts."""
    transliterated = [identifier.casefold().translate(_UMLAUTS) for identifier in identifiers]
    return frozenset(map(normalize_identifier, [*identifiers, *transliterated])) - {""}
