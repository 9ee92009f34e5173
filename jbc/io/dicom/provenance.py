"""Read the acquisition and encoding metadata of a DICOM image."""

import re
from typing import BinaryIO

from jbc.io.dicom.header import read_cached_header
from jbc.io.frames import Provenance

_SCANNER_KEYWORDS = ("Manufacturer", "ManufacturerModelName", "StationName", "InstitutionName")
_LOSSY_SYNTAXES = {f"1.2.840.10008.1.2.4.{number}" for number in (50, 51, 81, 91, 203)}
# Screen captures, digitised films and photographs often contain burnt-in text.
_CAPTURE_MODALITIES = {"US", "IVUS", "SC", "OT", "XC", "ES", "DOC"}
_CAPTURE_CLASS_NAME = re.compile("Ultrasound|Secondary Capture|Photographic")
# BurnedInAnnotation covers only text added by software, and not writing on a glass slide.
_MICROSCOPY_MODALITIES = {"SM", "GM"}


def read_provenance(stream: BinaryIO) -> Provenance:
    """Read the pixel format, compression, scanner and risk of burnt-in text from `stream`."""
    from pydicom.uid import UID

    header = read_cached_header(stream)

    def get_text(keyword: str) -> str:
        return str(header.tags.get(keyword) or "").strip().upper()

    class_name = UID(get_text("SOPClassUID")).name
    modality, photometric = get_text("Modality"), get_text("PhotometricInterpretation")
    is_capture = (
        modality in _CAPTURE_MODALITIES
        or _CAPTURE_CLASS_NAME.search(class_name)
        or get_text("ConversionType")
        or not photometric.startswith("MONOCHROME")
    )
    is_microscopy = modality in _MICROSCOPY_MODALITIES or "Microscop" in class_name
    annotation_flag = get_text("BurnedInAnnotation")
    may_be_annotated = annotation_flag != "NO" if annotation_flag else bool(is_capture)
    is_lossy = get_text("LossyImageCompression") == "01" or header.syntax in _LOSSY_SYNTAXES
    return Provenance(
        format=f"DICOM {photometric} {get_text('BitsStored')}",
        codec="lossy" if is_lossy else "",
        scanner="\n".join(get_text(keyword) for keyword in _SCANNER_KEYWORDS).strip(),
        may_have_burnt_in_text=is_microscopy or may_be_annotated,
    )
