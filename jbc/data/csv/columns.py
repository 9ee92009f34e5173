"""Infer the role of a column (label, path, patient, id, position) from its header."""

import re
from collections.abc import Collection
from itertools import chain

import numpy as np
import pandas as pd

from jbc.data.class_semantics import split_words


def _build_id_headers(*nouns: str) -> tuple[str, ...]:
    """Return the spellings of an id header for each noun, such as "case id" and "case-no"."""
    suffixes = ("id", "no", "no.", "nr", "num", "number", "code", "#")
    separators = ("", " ", "-", ".")
    return tuple(
        noun + separator + suffix
        for noun in nouns
        for separator in separators
        for suffix in suffixes
    )


_PATIENT_NOUNS = ("patient", "subject", "participant")

LABEL_HEADERS = ("label", "class", "diagnosis", "target", "labels", "classification")
PATH_HEADERS = (
    *("path", "file", "filename", "file name", "filepath", "file path"),
    *("image", "image path"),
)
PATIENT_HEADER_TIERS = (
    (*_PATIENT_NOUNS, *_build_id_headers(*_PATIENT_NOUNS)),
    ("pid", "mrn", "case", *_build_id_headers("case")),
    ("person", "donor", "patient name", *_build_id_headers("person", "donor", "pat", "pt")),
)
"""Headers of a patient column, by descending priority. The first tier with a match is used."""
PATIENT_HEADERS = tuple(chain.from_iterable(PATIENT_HEADER_TIERS))
SPLIT_HEADERS = ("split", "part")
ID_HEADERS = ("id",)
SITE_HEADERS = ("site",)
MASK_HEADERS = ("mask", "masks", "mask path", "mask file", "mask filename", "maskpath")
SPLIT_GROUP = "split_group"
SPECIMEN_HEADERS = (
    "slide",
    *_build_id_headers("slide", "specimen", "biopsy", "sample", "accession"),
    *_build_id_headers("study", "exam", "examination", "series", "lesion", "wsi", "image", "scan"),
    *("sample code number", "id number", "accession", "StudyInstanceUID", "SeriesInstanceUID"),
)
"""Headers of columns in which equal values imply the same patient."""
TEXT_HEADERS = (
    *LABEL_HEADERS,
    *PATH_HEADERS,
    *PATIENT_HEADERS,
    *SPLIT_HEADERS,
    *ID_HEADERS,
    *SPECIMEN_HEADERS,
    *SITE_HEADERS,
    SPLIT_GROUP,
)
"""Headers of columns that are parsed as strings and are never features."""

MASK_PATTERN = re.compile(
    r"mask|(?<![a-z])(seg(mentations?)?|roi|annotations?|gt)(?![a-z])", re.IGNORECASE
)
IMAGE_ID_PATTERN = re.compile(
    r"(image|img|file|dicom|sop[\s_]?instance)[\s_.-]?(u?id|name|path|no|number)?|path",
    re.IGNORECASE,
)
# Headers of attributes whose values many patients have in common.
_NON_PATIENT_PATTERN = re.compile(
    r"site|cent(er|re)|hospital|institution|machine|scanner|device|model|reader|batch|fold(?!er)"
    r"|split|(?<![a-z])(age|year)(?![a-z])|mask",
    re.IGNORECASE,
)
_ID_PATTERN = re.compile(
    # "glcm_Id" is a PyRadiomics feature: the inverse difference of the GLCM.
    r"(?!.*glcm_Id$)(.*[a-z](U?ID|Id)|(?i:(.*[\s_.-])?u?id\d?|id[\s_.-].*|accession"
    r"|(sample|slide|image|lesion|record|study|exam|scan|file|hospital)"
    r"[\s_.-]?(id|n[or]\.?|num|number|index|idx|code.*|#)))"
)
_PATIENT_WORD = r"(pa[ctz]ient[a-z]{0,2}|subj(ect)?|participant)"
_PATIENT_ID_PATTERN = re.compile(
    rf"{_PATIENT_WORD}"
    rf"|.*{_PATIENT_WORD}[\W_]*(u?id(entifier)?|n[or]\.?|num([bm]er)?|(bar)?code|name)",
    re.IGNORECASE,
)
_BOOKKEEPING_PATTERN = re.compile(
    r"unnamed:.*|level_\d|index|idx|(k|cv)?[\s_-]?fold|n[or]\.?|#|mpp([\s_][xy])?|mask"
    r"|magnification|(serial|row|fold|tile|patch|frame|slice|batch|object|instance)"
    r"([\s_.-]?(id|n[or]\.?|num|number|index|idx|code.*|#))?",
    re.IGNORECASE,
)
_PAIRED_AXES = {"x": "y", "cx": "cy", "row": "col", "col": "row", "column": "row", "left": "top"}
_POSITION_PATTERN = re.compile(
    r"(c?[xyz]|row|col(umn)?|left|top|tile|patch|coord\w*|pos\w*|loc\w*|cent\w+|min|max|start|end"
    r"|offset|origin|px|pixels?|[uμ]m|idx|index|b?box|array|grid|global|slide|level|[012]| )+"
)
_AXIS_PREFIX_PATTERN = re.compile(r"(?i)^([xy])(?=m[ia]|pos|coord|loc)")
_NUMBERED_AXIS_PATTERN = re.compile(r"(?i)(centroid|coord(inate)?s?|bbox)[\s_.-]?[0-3]")
_MIN_COUNTER_ROWS = 20


def is_id_header(header: str) -> bool:
    """Return whether `header` denotes an id of any entity, such as `SampleID` or `patient`."""
    return bool(_ID_PATTERN.fullmatch(header)) or is_patient_header(header)


def is_patient_header(header: str) -> bool:
    """Return whether `header` denotes a patient id, such as `bcr_patient_barcode`."""
    return bool(_PATIENT_ID_PATTERN.fullmatch(header))


def can_group_patients(header: str) -> bool:
    """Return whether a column named `header` may identify patients.

    The result is False for an attribute that many patients share, such as a site or an age.
    """
    return is_patient_header(header) or not _NON_PATIENT_PATTERN.search(header)


def is_integer_valued(values: np.ndarray) -> bool:
    """Return whether all `values` are finite integers."""
    return bool(np.isfinite(values).all() and (values == np.rint(values)).all())


def find_position_columns(headers: Collection[str]) -> list[str]:
    """Return the `headers` that denote coordinates, such as `x` and `y`, or `tile_row`.

    A header is returned only if the header of the paired axis is present, so `x1` without `y1`
    remains a feature.
    """
    words_by_header = {
        header: tuple(split_words(_AXIS_PREFIX_PATTERN.sub(r"\1 ", header)))
        for header in headers
        if _POSITION_PATTERN.fullmatch(" ".join(split_words(header)))
    }
    headers_by_words = {words: header for header, words in words_by_header.items()}
    positions = {header for header in headers if _NUMBERED_AXIS_PATTERN.fullmatch(header)}
    for header, words in words_by_header.items():
        paired_words = tuple(_PAIRED_AXES.get(word, word) for word in words)
        paired_header = headers_by_words.get(paired_words, header)
        if paired_header != header:
            z_words = tuple("z" if word == "x" else word for word in words)
            positions |= {header, paired_header, headers_by_words.get(z_words, header)}
    return [header for header in headers if header in positions]


def is_bookkeeping_column(header: str, values: np.ndarray) -> bool:
    """Return whether a numeric column is an id, a row counter or acquisition metadata.

    Such a column leaks the label if the table was sorted by class, and so must not be a feature.
    A column is a counter if `values` are strictly increasing integers, or a permutation of
    consecutive integers.
    """
    if is_id_header(header) or _BOOKKEEPING_PATTERN.fullmatch(header):
        return True
    if header.casefold() == "level":
        # A pyramid level is an integer, whereas a hormone level is a measurement.
        return is_integer_valued(values)
    row_count = len(values)
    if row_count < _MIN_COUNTER_ROWS or not is_integer_valued(values):
        return False
    is_permutation = np.ptp(values) == row_count - 1 and len(pd.unique(values)) == row_count
    return bool(is_permutation or (np.diff(values) > 0).all())
