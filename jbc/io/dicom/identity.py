"""Read the patient identifiers of a DICOM header, which are never stored or displayed."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from jbc.io.dicom.header import is_dicom, read_header
from jbc.io.frames import open_file

if TYPE_CHECKING:
    from pydicom import Dataset

PLACEHOLDER_PATTERN = re.compile(
    r"([\W_]|x|anon(ym(ous|i[sz]ed)?)?|unknown|none|null|name|n/?a|removed|redacted"
    r"|de-?identified|no|patient|id)*+",
    re.IGNORECASE,
)
"""A pattern for the placeholder values that de-identification tools write for every patient."""
# CBIS-DDSM has a separate PatientID for each view, such as Mass-Test_P_00820_RIGHT_CC.
_CBIS_DDSM_ID = re.compile(r"(?:mass|calc)-(?:training|test)_(p_\d+)_.*")
_OTHER_ID_KEYWORDS = ("OtherPatientIDs", "AccessionNumber")


@dataclass(frozen=True, repr=False)
class Identity:
    """The case-folded identifiers of one file. A missing or placeholder value is ""."""

    patient: str = ""
    """The patient id, or else the patient's name and birth date."""
    birth_date: str = ""
    study_uid: str = ""
    identifiers: tuple[str, ...] = ()
    """The patient's ids, names and formatted dates, which may also occur in a file's path."""


def read_identity(path: Path) -> Identity | None:
    """Return the identifiers in the file at `path`, or None unless the file is readable DICOM.

    Damage to a file is reported later, when the pixels are decoded.
    """
    with suppress(Exception), open_file(path) as stream:
        if is_dicom(stream):
            return _parse_identity(read_header(stream).tags)
    return None


def _parse_identity(tags: "Dataset") -> Identity:
    """Return the `Identity` of `tags`: the patient key and all identifying strings."""
    patient_id = _get_identifier(tags, "PatientID")
    name = _get_identifier(tags, "PatientName")
    birth_date = _get_identifier(tags, "PatientBirthDate")
    name_parts = [part for part in re.split(r"[\W_]+", name) if part]
    patient = _CBIS_DDSM_ID.sub(r"\1", patient_id)
    if not patient and name_parts:
        patient = " ".join([*name_parts, birth_date])
    year, month, day = birth_date[:4], birth_date[4:6], birth_date[6:]
    identifiers = (
        patient_id,
        name,
        *(
            part
            for part in name_parts
            if part.isalpha() and not PLACEHOLDER_PATTERN.fullmatch(part)
        ),
        birth_date,
        day + month + year,
        month + day + year,
        *(_get_identifier(tags, keyword) for keyword in _OTHER_ID_KEYWORDS),
    )
    study_uid = _get_identifier(tags, "StudyInstanceUID")
    return Identity(patient, birth_date, study_uid, tuple(filter(None, identifiers)))


def _get_identifier(tags: "Dataset", keyword: str) -> str:
    """Return the case-folded attribute `keyword`, or "" if missing, malformed or a placeholder."""
    value = ""
    with suppress(Exception):
        value = str(tags.get(keyword) or "").strip().casefold()
    return "" if PLACEHOLDER_PATTERN.fullmatch(value) else value
