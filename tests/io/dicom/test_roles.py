import numpy as np
import pytest
from pydicom import uid

import jbc
from jbc.data.discovery import scan_directory
from jbc.io.frames import Frame
from jbc.io.images import read_frame_provenance
from tests.dicom_files import encode_dicom

MAMMOGRAM = np.random.default_rng(0).integers(0, 4096, (20, 30), np.uint16)
RAW = {"PresentationIntentType": "FOR PROCESSING"}
RAW_CLASS = {"SOPClassUID": uid.DigitalMammographyXRayImageStorageForProcessing}


def write_mammograms(directory, files):
    for name, tags in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(encode_dicom(MAMMOGRAM, Modality="MG", **tags))


def test_raw_mammogram_is_a_case_only_without_processed_duplicate(tmp_path):
    left = {"PatientID": "A17", "ImageLaterality": "L", "ViewPosition": "CC"}
    duplicates = {"raw/twin": left | RAW, "raw/by-class": left | RAW_CLASS, "anonymous/raw": RAW}
    unpaired = {
        "raw/other-side": left | RAW | {"ImageLaterality": "R"},
        "raw/other-year": left | RAW | {"StudyDate": "20200101"},
        "raw/other-woman": left | RAW | {"PatientID": "B18"},
        "raw/anonymous": RAW,
    }
    write_mammograms(tmp_path, duplicates | unpaired)
    assert len(scan_directory(tmp_path).images) == 7
    processed = {"processed/1": left, "anonymous/processed": {}}
    write_mammograms(tmp_path, processed)
    scan = scan_directory(tmp_path)
    assert scan.images == sorted(tmp_path / name for name in unpaired | processed)
    assert scan.skipped_counts == {"raw duplicates of processed mammograms": 3}


def test_scan_directory_skips_slide_label_and_overview(tmp_path):
    image_types = ("VOLUME", "LABEL", "OVERVIEW", "THUMBNAIL")
    files = {
        f"{index}": {"ImageType": ["ORIGINAL", "PRIMARY", image_type]}
        for index, image_type in enumerate(image_types)
    }
    write_mammograms(tmp_path, files)
    assert scan_directory(tmp_path)[:2] == (
        [tmp_path / "0"],
        {"label or overview photographs of slides": 3},
    )


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ({"SOPClassUID": uid.MRImageStorage}, False),
        ({"SOPClassUID": uid.MRImageStorage, "BurnedInAnnotation": "YES"}, True),
        ({"SOPClassUID": uid.UltrasoundMultiFrameImageStorage}, True),
        ({"SOPClassUID": "1.2.3.4", "Modality": "US", "BurnedInAnnotation": ""}, True),
        ({"SOPClassUID": uid.UltrasoundImageStorage, "BurnedInAnnotation": "NO"}, False),
        ({"SOPClassUID": uid.SecondaryCaptureImageStorage, "Modality": "MG"}, True),
        ({"SOPClassUID": uid.VLMicroscopicImageStorage}, True),
        ({"SOPClassUID": "1.2.3.4", "Modality": "SM", "BurnedInAnnotation": "NO"}, True),
        ({"SOPClassUID": "1.2.3.4", "PhotometricInterpretation": "PALETTE COLOR"}, True),
    ],
)
def test_provenance_flags_burnt_in_text_if_declared_or_in_capture(tags, expected):
    assert (
        read_frame_provenance(Frame(encode_dicom(MAMMOGRAM, **tags))).may_have_burnt_in_text
        is expected
    )


def test_audit_detects_scanner_confounder_without_naming_scanner(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(24):
        (directory := tmp_path / ("benign", "malignant")[number % 2]).mkdir(exist_ok=True)
        tags = {"PatientID": f"W{number:04}", "StationName": f"Ward{number % 2}"}
        (directory / f"{number}.dcm").write_bytes(encode_dicom(rng.permuted(MAMMOGRAM), **tags))
    report = jbc.audit(tmp_path)
    assert report["shortcuts"]["scanner"]["verdict"] == "gives the class away"
    assert "ward" not in str(report).casefold()
