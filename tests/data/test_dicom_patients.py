"""Group DICOM files by the patient ids in their headers, without disclosing those ids."""

import hashlib
import logging
import os
import re

import numpy as np
import pytest
from PIL import Image

import jbc
from jbc.config.resolution import load_and_summarise
from jbc.data.load import hash_dataset
from jbc.splitting.training_record import TrainingSetRecord
from tests.dicom_files import encode_dicom

IDENTIFIER_PATTERN = re.compile(
    rb"(?i)m\xc3\xbcller|m(ue|u|\xfc)ller|henrietta|(?<![\d.])7700\d\d\b|19470823"
)


def create_patient_tags(number):
    return {
        "SpecificCharacterSet": "ISO_IR 192",
        "PatientID": f"7700{number:02}",
        "PatientName": f"Müller^Henrietta{chr(65 + number)}",
        "PatientBirthDate": "19470823",
    }


@pytest.fixture
def write_dicom(tmp_path):
    """Return a function that writes a random DICOM image under `tmp_path`/data."""
    rng = np.random.default_rng(0)

    def save(name, frames=(), **tags):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(
            encode_dicom(rng.integers(0, 256, (*frames, 16, 16), dtype=np.uint8), **tags)
        )

    return save


def load_unlabelled(data, **options):
    values = {f"data.{key}": value for key, value in options.items()}
    return load_and_summarise(data, jbc.load_config().with_values(values), labelled=False)[0]


def group_ids_by_patient(dataset):
    return sorted(sorted(ids) for _, ids in dataset.cases.groupby("patient")["id"])


def test_identifiers_are_absent_from_run_cache_and_log(images, tmp_path, cli, recwarn):
    for path in images.rglob("*.png"):
        label, number = path.parts[-3], int(path.parts[-2][-3:])
        patient_tags = create_patient_tags(number)
        names = [
            "Mueller_H{}/{}",
            "{}x/MULLER-{}.dcm",
            "{}-{}_1947-08-23",
            "{}_{}_" + patient_tags["PatientID"],
        ]
        file = tmp_path / "data" / label / names[number // 2 % 4].format(number, path.stem)
        file.parent.mkdir(parents=True, exist_ok=True)
        # pydicom quotes this invalid UID in a warning.
        file.write_bytes(
            encode_dicom(
                np.asarray(Image.open(path)), "RGB", StudyInstanceUID="Henrietta", **patient_tags
            )
        )
    (tmp_path / "data/benign/Mueller_H0/cut").write_bytes(file.read_bytes()[:900])
    logging.getLogger().addHandler(handler := logging.FileHandler(tmp_path / "log"))
    recwarn.clear()
    fast_arguments = ["network.trunk=none", "features.families=glcm", "selection.optimizer=none"]
    fast_arguments.append("classifier.kind=logistic")
    fast_arguments = [argument for setting in fast_arguments for argument in ("--set", setting)]
    rejected, audit = cli("train", "data", *fast_arguments), cli("audit", "data", "--json")
    trained = cli("train", "data", *fast_arguments, "--skip-unreadable", "--out", "run")
    logging.getLogger().removeHandler(handler)
    handler.close()

    assert (rejected.exit_code, audit.exit_code, trained.exit_code) == (2, 0, 0)
    assert "8 patients" in trained.output
    report = (tmp_path / "run/report.html").read_text()
    assert "hidden-" in report and "data.skip_unreadable" in report
    assert "48 × DICOM colour" in report
    assert "skip_unreadable = true" in (tmp_path / "run/config.toml").read_text()
    files = [tmp_path / "log", *(tmp_path / "run").rglob("*.*")]
    files += (tmp_path / os.environ["JBC_CACHE"]).glob("stage-outputs/*")
    texts = [result.output for result in (rejected, audit, trained)]
    texts += [str(warning) for warning in recwarn]
    written = [file.read_bytes() for file in files if file.is_file()]
    written += [text.encode() for text in texts]
    for content in written:
        assert IDENTIFIER_PATTERN.search(content) is None
    for digest in (
        hashlib.sha256(create_patient_tags(n)["PatientID"].encode()).hexdigest() for n in range(16)
    ):
        assert not any(digest[:10].encode() in content for content in written)


def test_identifying_path_component_is_replaced_by_its_index(write_dicom, tmp_path):
    write_dicom("a/7.dcm", PatientID="0007")
    write_dicom("a/LiWei.dcm", PatientID="x8", PatientName="Li^Wei")
    write_dicom("a/list17.dcm", PatientID="7", PatientName="Li^Anonymous")
    write_dicom("Okafor/1.dcm", PatientName="Okafor^Ada")
    dataset = load_unlabelled(tmp_path / "data")
    assert list(dataset.cases["id"]) == [
        "hidden-1/1.dcm",
        "a/hidden-1",
        "a/hidden-2",
        "a/list17.dcm",
    ]
    assert dataset.classes == ("a", "hidden-1")
    assert all(file.is_file() for file in dataset.files)


def test_manifest_merges_but_never_splits_header_patients(write_dicom, tmp_path):
    rows = {"a": ("p", 1), "b": ("q", 1), "c": ("r", 2), "d": ("r", 3), "e": ("770004", 4)}
    for name, (_, number) in rows.items():
        write_dicom(name, **create_patient_tags(number))
    Image.effect_noise((16, 16), 50).save(tmp_path / "data/f", "PNG")
    lines = [f"{name},benign,{patient}" for name, (patient, _) in rows.items()]
    lines = ["path,label,patient", *lines, "f,benign,770004"]
    (manifest := tmp_path / "data/list.csv").write_text("\n".join(lines))
    dataset = load_unlabelled(manifest)
    assert group_ids_by_patient(dataset) == [["a", "b"], ["c", "d"], ["e", "f"]]
    assert [name[:8] for name in dataset.cases["patient"][::2]] == ["p", "r", "patient-"]
    assert group_ids_by_patient(load_unlabelled(manifest, header_patients=False))[:2] == [
        ["a"],
        ["b"],
    ]


def test_header_patients_override_view_subdirectories(write_dicom, tmp_path):
    for number in range(3):
        for view in ("CC", "MLO"):
            write_dicom(
                f"benign/{view}/{number}", PatientID=f"Mass-Test_P_0082{number}_LEFT_{view}"
            )
    assert group_ids_by_patient(load_unlabelled(tmp_path / "data")) == [
        [f"benign/CC/{number}", f"benign/MLO/{number}"] for number in range(3)
    ]


def test_anonymous_files_are_grouped_by_study_and_frames_by_file(write_dicom, tmp_path):
    for name, study in {"a": "1.1", "b": "1.1", "c": "1.2"}.items():
        write_dicom(name, PatientID="ANON", PatientName="Anonymous", StudyInstanceUID=study)
    write_dicom("d", frames=(2,))
    dataset = load_unlabelled(tmp_path / "data")
    assert group_ids_by_patient(dataset) == [["a", "b"], ["c"], ["d#1", "d#2"]]
    assert dataset.cases["fingerprint"].is_unique
    assert (dataset.cases["own_patient"] == "").all()


def test_training_record_matches_variant_spelling_of_header_id(write_dicom, tmp_path):
    write_dicom("old/a", PatientID="MRN-0770002")
    write_dicom("new/a", PatientID="mrn 770002")
    write_dicom("new/b", PatientID="mrn 770003")
    record = TrainingSetRecord().add_cases(load_unlabelled(tmp_path / "data/old"), np.arange(1))
    record = record.model_copy(update={"matching_ids": "same"})
    assert list(record.find_overlap(load_unlabelled(tmp_path / "data/new")).seen) == [True, False]


def test_training_record_matches_patient_in_new_files(write_dicom, tmp_path):
    write_dicom("old/a", **create_patient_tags(1))
    write_dicom("old/b", PatientID="770002")
    for name, number in zip("abc", (1, 2, 3), strict=True):
        # De-identification may have changed the birth date between the two exports.
        write_dicom(f"new/{name}", **create_patient_tags(number) | {"PatientBirthDate": "19470101"})
    record = TrainingSetRecord().add_cases(load_unlabelled(tmp_path / "data/old"), np.arange(2))
    record = record.model_copy(update={"matching_ids": "same"})
    assert list(record.find_overlap(load_unlabelled(tmp_path / "data/new")).seen) == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("header_id", "manifest_id"), [("7004", "7004"), ("7004", "P7004"), ("7-0-04", "7-0-04")]
)
def test_short_id_is_pseudonymized_in_all_files_of_patient(
    write_dicom, tmp_path, header_id, manifest_id
):
    write_dicom(f"{manifest_id}.dcm", PatientID=header_id)
    write_dicom("other.dcm", PatientID="8")
    Image.effect_noise((16, 16), 50).save(tmp_path / f"data/{manifest_id}.png")
    lines = [
        f"{name},benign,{manifest_id}"
        for name in (f"{manifest_id}.png", f"{manifest_id}.dcm", "other.dcm")
    ]
    (manifest := tmp_path / "data/list.csv").write_text("\n".join(["path,label,patient", *lines]))
    cases = load_unlabelled(manifest).cases
    assert list(cases["id"]) == list(cases["path"]) == ["hidden-2", "hidden-1", "other.dcm"]
    assert cases["own_patient"].str.fullmatch("patient-[0-9a-f]{10}").all()


def test_only_keyed_hashes_depend_on_ids_and_secret(write_dicom, tmp_path, monkeypatch):
    for number in range(3):
        write_dicom(f"{number}.dcm", PatientID=f"7{number}")
    dataset = load_unlabelled(tmp_path / "data")
    record = TrainingSetRecord().add_cases(dataset, np.arange(3))
    assert hash_dataset(dataset) == hash_dataset(
        dataset.assign(header_id="x", header_person="y", file="z")
    )
    monkeypatch.setenv("JBC_SECRET", "another " * 5)
    other_dataset = load_unlabelled(tmp_path / "data")
    assert other_dataset.cases.equals(dataset.cases)
    other_record = TrainingSetRecord().add_cases(other_dataset, np.arange(3))
    assert not {patient_hash[-20:] for patient_hash in record.patients} & {
        patient_hash[-20:] for patient_hash in other_record.patients
    }
    assert record.find_overlap(other_dataset).seen.all()
