"""Match patient ids that differ only in letter case, separators or zero padding."""

import re
import unicodedata
from itertools import product

_TOKEN = re.compile(r"\d+|[^\W\d_]+")
_SEPARATOR = re.compile(r"[\W_]+")
_FLOAT_SUFFIX = re.compile(r"^(\d+)\.0$")
_COMMON_SEPARATORS = ("", " ", "_", "-", ".")
_MAX_PERMUTED_TOKENS, _MAX_PADDED_WIDTH = 3, 8


def normalize_patient_id(patient_id: str) -> str:
    """Return `patient_id` in lower case, without separators or zero padding.

    `P_01`, `p-01` and `P1` all become `p1`. Adjacent numbers remain separated by "-", so `1-11` and
    `11-1` remain distinct.
    """
    normalized = ""
    for token in _split_tokens(patient_id):
        if not token.isdecimal():
            normalized += token
        elif normalized[-1:].isdecimal():
            normalized += "-" + _strip_padding(token)
        else:
            normalized += _strip_padding(token)
    return normalized or patient_id


def list_recorded_keys(patient_id: str) -> set[str]:
    """Return the keys whose hashes a run records for `patient_id`."""
    normalized, concatenated = normalize_patient_id(patient_id), _concatenate_tokens(patient_id)
    # The prefix lets `12-345` match `12345`, but not `123-45`.
    return {normalized} if normalized == concatenated else {normalized, f"#{concatenated}"}


def list_lookup_keys(patient_id: str) -> set[str]:
    """Return every key under which a run may have recorded `patient_id`."""
    normalized = normalize_patient_id(patient_id)
    equivalent_ids = {normalized, _concatenate_tokens(patient_id)}
    # Removing a separator and changing the padding can give another id: `1-1` becomes `101`.
    spellings = {
        spelling
        for spelling in _list_spellings(patient_id)
        if normalize_patient_id(spelling) in equivalent_ids
    }
    return {f"#{normalized}", *equivalent_ids, *spellings}


def _list_spellings(patient_id: str) -> set[str]:
    """Return variants of `patient_id` with common separators and zero padding.

    Run formats 1 to 3 hashed the case-folded id verbatim, so a lookup must try each variant.
    """
    verbatim = patient_id.casefold()
    spellings = {verbatim, *(_SEPARATOR.sub(new, verbatim) for new in _COMMON_SEPARATORS)}
    tokens = _split_tokens(patient_id)
    if not tokens:
        return spellings
    if len(tokens) <= _MAX_PERMUTED_TOKENS:
        separator_sequences = list(product(_COMMON_SEPARATORS, repeat=len(tokens) - 1))
    else:
        separator_sequences = [(separator,) * (len(tokens) - 1) for separator in _COMMON_SEPARATORS]
    for first_token, *other_tokens in _list_paddings(tokens):
        for separators in separator_sequences:
            spellings.add(first_token + "".join(map(str.__add__, separators, other_tokens)))
    return spellings


def _list_paddings(tokens: list[str]) -> list[list[str]]:
    """Return `tokens`, and copies with the last number zero-padded up to `_MAX_PADDED_WIDTH`."""
    number_indices = [index for index, token in enumerate(tokens) if token.isdecimal()]
    variants = [tokens]
    for index in number_indices[-1:]:
        number = _strip_padding(tokens[index])
        for width in range(len(number), _MAX_PADDED_WIDTH + 1):
            variants.append([*tokens[:index], number.zfill(width), *tokens[index + 1 :]])
    return variants


def _split_tokens(patient_id: str) -> list[str]:
    """Return the case-folded runs of letters or digits in `patient_id`, ignoring a final `.0`."""
    text = unicodedata.normalize("NFKC", patient_id).casefold().strip()
    return _TOKEN.findall(_FLOAT_SUFFIX.sub(r"\1", text))


def _concatenate_tokens(patient_id: str) -> str:
    """Return the normalised form of `patient_id` with all separators removed."""
    return normalize_patient_id("".join(_split_tokens(patient_id))) or patient_id


def _strip_padding(number: str) -> str:
    return number.lstrip("0") or "0"
