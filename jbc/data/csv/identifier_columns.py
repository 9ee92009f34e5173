"""Detect the columns of a table that contain direct identifiers, as opposed to study ids."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from enum import Enum, auto

import pandas as pd


class IdentifierType(Enum):
    """The category of a direct identifier."""

    PERSON_NUMBER = auto()
    """A number that identifies one patient, such as a medical record number."""
    NAME = auto()
    BIRTH_DATE = auto()
    OTHER = auto()
    """An accession number or a contact detail."""


# Header patterns match the output of `_normalize_header`, in which a space is optional.
_NUMBER = r"(n[or]|nbr|num|number|nummer|numero|id|identifier)"
_PERSON = r"(pa[ctz]ient[a-z]{0,2}|pat|pt|subject|participant|person|donor) ?(s )?"
_BIRTH = r"(dob|d o b|date ?(of ?)?birth|birth ?(date|day|dt)|geburtsdatum|geb ?datum)"
_IDENTIFIER_HEADERS = {
    IdentifierType.PERSON_NUMBER: (
        rf"(.* |{_PERSON})?(p?mrn|m r n|ssn|empi|nhs ?{_NUMBER}|personnummer"
        rf"|(med|medical|health|hospital) ?rec(ord)? ?{_NUMBER}?|social ?security ?{_NUMBER}?"
        rf"|(mrn|mr|chi|nhi|cpr|national( ?(id|health))?|insurance|medicare|medicaid|passport"
        rf"|health ?card) ?{_NUMBER})( \d+)?"
    ),
    IdentifierType.NAME: (
        rf"{_PERSON}(full ?)?(names?|initials)|name ?(of )?(the )?{_PERSON}"
        rf"|({_PERSON})?((first|last|full|family|given|middle|maiden|sur|fore|l|vor|nach) ?name)"
    ),
    IdentifierType.BIRTH_DATE: (
        rf"(.* |{_PERSON})?{_BIRTH}( (dd?|mm?|y+|[dmy]{{6,8}}))*"
        r"|(date|fecha|data) (de |di )?(naissance|nacimiento|nascimento|nascita)"
    ),
    IdentifierType.OTHER: (
        rf"(.* )?(accession ?{_NUMBER}?|(acc|accn|pathology) ?{_NUMBER})"
        rf"|({_PERSON}|home )?((tele)?phone ?{_NUMBER}?|e ?mail( ?address)?|(street )?address"
        r"|post(al)? ?code|zip ?code)"
    ),
}
# The following header patterns may also denote sites, genes or scores, so the column's values are
# checked too.
_AMBIGUOUS_NUMBER_HEADER = (
    rf"({_PERSON})?(nhs|chi|nhi|cpr|bsn|ipp|urn|uhid"
    rf"|(hospital|hosp|chart|unit|pas|emr|ehr) ?{_NUMBER}|record ?(n[or]|num|number))"
)
_NAME_HEADER = r"f?names?|initials|nom|nombre|nome"
_ID_HEADER = rf"({_PERSON}|case ?){_NUMBER}?|p?id"

_LONG_NUMBER = r"[^\W\d_]{0,4}[ /-]?(\d[ /-]?){5,}\w?"
_PREFIXED_NUMBER = r"(?i)(mrn|nhs|ssn)[\W_]*[\d -]{4,}"
_TEXT_WITHOUT_DIGITS = r"(?!.*\.(?i:png|jpe?g|tiff?|dcm|svs)$)[^\d/\\]+"
_FULL_NAME = r"[^\W\d_]+([ ,.^'’_-]+[^\W\d_]+)+\.?"
_MAX_SITE_COUNT = 8
_SAMPLED_ROW_COUNT = 100_000


def find_identifier_columns(
    headers: Iterable[str], read_column: Callable[[str], pd.Series]
) -> dict[str, IdentifierType]:
    """Return the `IdentifierType` of each of `headers` whose column contains direct identifiers.

    `read_column` maps a header to the column's values as strings.
    """
    columns = {}
    for header in headers:
        if identifier_type := _classify_column(header, read_column):
            columns[header] = identifier_type
    return columns


def _classify_column(header: str, read_column: Callable[[str], pd.Series]) -> IdentifierType | None:
    """Return the identifier type of the column `header`, or None for a non-identifier column.

    `read_column` is called only if the header alone is ambiguous.
    """
    words = _normalize_header(header)
    for identifier_type, pattern in _IDENTIFIER_HEADERS.items():
        if re.fullmatch(pattern, words):
            return identifier_type
    is_number = re.fullmatch(_AMBIGUOUS_NUMBER_HEADER, words)
    is_name = re.fullmatch(_NAME_HEADER, words)
    is_id = re.fullmatch(_ID_HEADER, words)
    if not (is_number or is_name or is_id):
        return None
    column = read_column(header).head(_SAMPLED_ROW_COUNT)
    values = pd.Series(column[column != ""].unique(), dtype=object)

    def matches_majority(pattern: str) -> bool:
        return 2 * int(values.str.fullmatch(pattern).sum()) > len(values)

    if matches_majority(_PREFIXED_NUMBER):
        return IdentifierType.PERSON_NUMBER
    has_many_values = len(values) > min(_MAX_SITE_COUNT, len(column) / 4)
    if is_number and has_many_values and matches_majority(_LONG_NUMBER):
        return IdentifierType.PERSON_NUMBER
    if is_name and has_many_values and matches_majority(_TEXT_WITHOUT_DIGITS):
        return IdentifierType.NAME
    # "Patient A" and "Patient B" share their first word, and are study ids.
    has_common_prefix = values.str.extract(r"^([^\W_]*)")[0].nunique() == 1
    if is_id and not has_common_prefix and matches_majority(_FULL_NAME):
        return IdentifierType.NAME
    return None


def _normalize_header(header: str) -> str:
    """Return `header` as lowercase words, such as "patient mrn no" for "PatientMRN #"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z][a-zA-Z])|(?<=[A-Za-z])(?=\d)", " ", header)
    decomposed = unicodedata.normalize("NFKD", spaced.replace("#", " no ").casefold())
    letters = "".join(character for character in decomposed if not unicodedata.combining(character))
    return " ".join(re.findall(r"[^\W\d_]+|\d+", letters))
