"""Read DICOM acquisition parameters, and detect localisers and tomosynthesis projections."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jbc.io.dicom.display import get_first_number, get_functional_group

if TYPE_CHECKING:
    from pydicom import Dataset

LOCALIZERS, PROJECTIONS = "localisers", "tomosynthesis projections"
TOMOGRAPHIC_MODALITIES = ("MR", "CT", "PT")

_LOCALIZER_NAME = re.compile(
    r"lo[ck]ali[sz]+(er|ador|atore|ateur)|scout|topogram|surview|scanogram|rep[eé]rage"
    r"|(?<![a-z])(loc|locator|(smart)?survey|calibration|(asset|pure)[\W_]?cal"
    r"|(sense[\W_]?)?ref[\W_]?scan|((?<!\d)3|three|tri)[\W_]?pl(anes?|anar|n)?)(?![a-z])",
    re.IGNORECASE,
)
# Matches the names of needle localisations, which are diagnostic series and not localisers.
_INTERVENTION_NAME = re.compile(r"needle|wire|seed", re.IGNORECASE)
_PROJECTION_NAME = re.compile(r"(tomo|dbt|3d).*(?<![a-z])proj|(?<![a-z])proj.*(tomo|dbt)", re.I)
_SYNTHETIC_NAME = re.compile(r"generated_2d|tomo_2d|synth(?<!tomosynth)|c-?view|intensity", re.I)
_STUDY_KEYWORDS = ("PatientID", "StudyInstanceUID", "StudyDate")
_PROTOCOL_KEYWORDS = ("Rows", "Columns", "ScanningSequence", "MRAcquisitionType")


@dataclass(frozen=True, repr=False)
class Acquisition:
    """The header values that all phases of a dynamic contrast-enhanced (DCE) MRI study share.

    The values are never written to disk, because patient identifiers are among the fields.
    """

    modality: str
    description: str
    image_type: tuple[str, ...]
    study_key: tuple[str, ...]
    """The patient id, the study UID and the study date. A missing value is ""."""
    protocol_key: tuple[str, ...]
    contrast_parameters: tuple[float, ...]
    """The MR repetition time, echo time and flip angle. A missing value is 0."""
    has_phase_tags: bool
    """Whether the header declares a temporal position or a contrast agent."""


def read_acquisition(tags: "Dataset") -> Acquisition:
    """Read the acquisition parameters from `tags`, using the first frame of an enhanced image."""
    timing = get_functional_group(tags, 0, "MRTimingAndRelatedParametersSequence")
    echo = get_functional_group(tags, 0, "MREchoSequence")
    image_type = tags.get("ImageType") or ()
    return Acquisition(
        modality=str(tags.get("Modality") or ""),
        # ProtocolName is only a fallback, because some scanners set it to the name of the whole
        # exam.
        description=str(tags.get("SeriesDescription") or tags.get("ProtocolName") or ""),
        image_type=(image_type,) if isinstance(image_type, str) else tuple(image_type),
        study_key=tuple(str(tags.get(keyword) or "") for keyword in _STUDY_KEYWORDS),
        protocol_key=tuple(str(tags.get(keyword) or "") for keyword in _PROTOCOL_KEYWORDS),
        contrast_parameters=(
            _read_number(timing, "RepetitionTime"),
            _read_number(echo, "EffectiveEchoTime") or _read_number(tags, "EchoTime"),
            _read_number(timing, "FlipAngle"),
        ),
        has_phase_tags=bool(
            tags.get("TemporalPositionIdentifier") or tags.get("ContrastBolusAgent")
        ),
    )


def is_localizer_name(name: str) -> bool:
    """Return whether a series description or a file name denotes a localiser or calibration."""
    return bool(_LOCALIZER_NAME.search(name)) and not _INTERVENTION_NAME.search(name)


def get_skip_reason(tags: "Dataset", acquisition: Acquisition) -> str:
    """Return `LOCALIZERS` or `PROJECTIONS` for a non-diagnostic image, and otherwise ""."""
    from pydicom.uid import UID

    if "LOCALIZER" in acquisition.image_type:
        return LOCALIZERS
    text = " ".join([*acquisition.image_type[2:], acquisition.description])
    if acquisition.modality in TOMOGRAPHIC_MODALITIES and is_localizer_name(text):
        return LOCALIZERS
    if UID(str(tags.SOPClassUID)).name.startswith("Breast Projection X-Ray"):
        return PROJECTIONS
    is_projection = "TOMO_PROJ" in acquisition.image_type or (
        acquisition.modality == "MG" and _PROJECTION_NAME.search(text)
    )
    return PROJECTIONS if is_projection and not _SYNTHETIC_NAME.search(text) else ""


def _read_number(tags: "Dataset", keyword: str) -> float:
    """Return the numeric attribute `keyword` of `tags`, or 0 if missing or malformed.

    A malformed value must not exclude the slice from its volume.
    """
    try:
        return get_first_number(tags, keyword) or 0
    except ValueError:
        return 0
