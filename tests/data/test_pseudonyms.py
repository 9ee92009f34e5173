import json
import logging
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest

import jbc
from jbc.commands.audit import audit
from jbc.commands.features import describe_cases
from jbc.data.csv.identifier_columns import find_identifier_columns
from jbc.data.dataset import DataOptions
from jbc.data.load import hash_dataset, load_dataset
from jbc.splitting.training_record import TrainingSetRecord
from tests.assertions import raises_input_error
from tests.data.volumes.exam_files import write_dicom, write_mr_series

PATIENT_COUNT = 16
SURNAMES = [
    f"{first}{last}"
    for first in ("Ak", "Bor", "Cav", "Müll")
    for last in ("ashi", "enko", "ova", "ini")
]
MRNS = [str(number) for number in np.random.default_rng(3).integers(10**7, 10**8, PATIENT_COUNT)]


def build_patient_table(rows_per_patient=2):
    patients = np.repeat(np.arange(PATIENT_COUNT), rows_per_patient)
    return pd.DataFrame(
        {
            "mrn": [MRNS[patient] for patient in patients],
            "Patient Name": [f"{SURNAMES[patient]}, Henrietta" for patient in patients],
            "DOB": [f"{patient + 10}/03/1961" for patient in patients],
            "accession": [f"S21-{730_000 + 37 * row}" for row in range(len(patients))],
            "label": np.array(["benign", "malignant"])[patients % 2],
        }
    )


def build_feature_table(seed=0):
    table = build_patient_table()
    features = np.random.default_rng(seed).normal(size=(len(table), 3))
    features[:, 0] += 2 * (table["label"] == "malignant")
    return table.join(pd.DataFrame(features).add_prefix("f"))


def assert_no_identifier(content: bytes):
    identifiers = [*MRNS, *SURNAMES, "Henrietta", "19610310", "10/03/1961", "730037", "730074"]
    for identifier in identifiers:
        # NumPy stores text as UTF-32, and JSON escapes letters outside ASCII.
        spellings = [identifier.encode(encoding) for encoding in ("utf-8", "utf-32-le")]
        for spelling in [*spellings, json.dumps(identifier)[1:-1].encode()]:
            assert spelling.lower() not in content.lower(), identifier


def read_directory_bytes(directory):
    files = [path for path in directory.rglob("*") if path.is_file()]
    return b"\n".join(str(path).encode() + path.read_bytes() for path in files)


def load(data, **options):
    return load_dataset(data, DataOptions(**options))


def serialize_recorded_values(dataset):
    cases = dataset.unbagged.cases.filter(regex="^(id|path|bag|site|column .*|(own_)?patient)$")
    return (cases.to_csv() + " ".join([*dataset.cases["id"], *dataset.notes])).encode()


@pytest.fixture(scope="module")
def manifest(images, tmp_path_factory):
    """Each path has the patient's number, name or birth date, or the accession number."""
    directory, table = tmp_path_factory.mktemp("manifest"), build_patient_table()
    sources = {label: sorted(images.glob(f"{label}/*/[01].png")) for label in set(table["label"])}
    paths = []
    for row, (mrn, _, _, accession, label) in enumerate(table.to_numpy()):
        patient = row // 2
        parents = [f"mrn{mrn}", SURNAMES[patient].upper(), f"196103{patient + 10}"]
        paths.append(f"{label}/{parents[patient % 3]}/{accession.replace('-', '_')}_L.png")
        (directory / paths[-1]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(sources[label].pop(), directory / paths[-1])
    table.assign(path=paths).to_csv(directory / "cases.csv", index=False)
    return directory / "cases.csv"


def test_train_audit_and_embed_write_no_identifier(manifest, small_config, tmp_path, caplog):
    caplog.set_level(logging.INFO, "jbc")
    config = small_config.with_values({"data.by_columns": ["dob", "patient name"]})
    run = jbc.train(manifest, config, out=tmp_path / "run")
    jbc.embed(manifest, config, out=tmp_path / "vectors.npz")
    assert_no_identifier(read_directory_bytes(tmp_path))
    assert_no_identifier((json.dumps(audit(manifest, config)) + caplog.text).encode())

    # The row numbers in the pseudonyms lead back to the table, whose header is row 1.
    table = pd.read_csv(manifest, dtype=str).rename(lambda index: index + 2)
    image_rows = run.splits["path"].str.extract(r"(\d+)$")[0].astype(int)
    patient_rows = run.splits["patient"].str.extract(r"(\d+)$")[0].astype(int)
    assert sorted(image_rows) == list(table.index)
    assert list(table["mrn"][image_rows]) == list(table["mrn"][patient_rows])
    assert list(table["label"][image_rows]) == list(run.splits["label"])
    assert run.splits["part"].groupby(table["mrn"][image_rows].to_numpy()).nunique().max() == 1


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"patient_column": "Patient Name"},
        {"patient_column": "accession:S21-{patient}"},
        {"patient_column": "none", "bag_column": "mrn"},
        {"bag_column": "patient"},
        {"bag_column": "folder"},
        {"by_columns": ("mrn", "accession"), "site_column": "dob"},
        {"ignore_columns": ("mrn", "Patient Name", "DOB"), "patient_column": "none"},
    ],
)
def test_load_dataset_pseudonymizes_identifiers_in_every_role(manifest, options):
    dataset = load(manifest, **options)
    assert_no_identifier(serialize_recorded_values(dataset))
    assert dataset.unbagged.cases["path"].is_unique
    assert len(dataset.cases) == PATIENT_COUNT * (1 if "bag_column" in options else 2)


def test_study_ids_and_paths_without_identifiers_are_retained(images):
    files = sorted(images.glob("*/*/0.png"))
    table = build_patient_table(1).assign(
        path=files, patient=[f"P{number:02}" for number in range(PATIENT_COUNT)]
    )
    table["race"] = ["Akashi", "Other"] * (PATIENT_COUNT // 2)
    with_identifiers = load(table, by_columns=("race",))
    expected = load(table[["path", "patient", "label", "race"]], by_columns=("race",))
    columns = ["id", "path", "patient", "own_patient", "column race"]
    assert with_identifiers.cases[columns].equals(expected.cases[columns])


@pytest.mark.parametrize(
    "header",
    [
        "MRN",
        "Medical Record Number",
        "NHS No.",
        "hospital_number",
        "PatientMRN",
        "MR #",
        "epic_mrn",
    ],
)
def test_record_number_groups_patients_and_is_neither_feature_nor_row_id(header):
    table = build_feature_table().drop(columns=["Patient Name", "DOB", "accession"])
    table = table.assign(id=table["mrn"] + "_" + table.index.astype(str))
    dataset = load(table.rename(columns={"mrn": header}))
    assert dataset.columns == ("f0", "f1", "f2")
    assert list(dataset.groups) == list(pd.factorize(table["mrn"])[0])
    assert dataset.cases["id"].is_unique
    assert_no_identifier(serialize_recorded_values(dataset))


@pytest.mark.parametrize(
    ("header", "values", "expected"),
    [
        ("PatientBirthDate", ["19610310"], True),
        ("D.O.B. (dd/mm/yyyy)", ["10/03/1961"], True),
        ("date_of_birth", ["1961-03-10"], True),
        ("AccessionNumber", ["A1"], True),
        ("Patient's name", ["Li"], True),
        ("surname", ["Li"], True),
        ("name", ["Li", "Akashi"], True),
        ("patient", ["Akashi^Henrietta", "Mei Li"], True),
        ("patient_id", ["MRN-48213", "MRN-90211"], True),
        ("NHS", ["943 476 5919", "401 023 2137"], True),
        ("NHS", ["3", "7", "9"], False),
        ("hospital_number", ["1", "2", "3"], False),
        ("name", ["slide_1", "slide_2"], False),
        ("patient", ["Patient A", "Patient B"], False),
        ("patient", ["ALWI", "ANFO"], False),
        ("patient_id", ["10006", "10011"], False),
        ("case", ["TCGA-3C-AALI", "TCGA-3C-AALJ"], False),
        ("mRNA", ["1.5"], False),
        ("age_at_first_birth", ["25"], False),
        ("days_to_birth", ["-20000"], False),
        ("file name", ["a"], False),
    ],
)
def test_find_identifier_columns_uses_header_and_values(header, values, expected):
    assert bool(find_identifier_columns([header], lambda _: pd.Series(values))) is expected


def test_spellings_of_one_record_number_are_one_patient():
    table = build_feature_table().drop(columns=["Patient Name", "DOB"])
    table.loc[1::2, "mrn"] = [f"00{mrn[:4]} {mrn[4:]}" for mrn in MRNS]
    assert list(load(table).groups) == list(np.repeat(np.arange(PATIENT_COUNT), 2))


def test_ambiguous_patient_error_prints_no_identifier():
    table = build_feature_table().assign(patient=[f"P{row:02}" for row in range(2 * PATIENT_COUNT)])
    with raises_input_error("ambiguous_patient_column", "--patient mrn") as raised:
        load(table)
    assert_no_identifier(str(raised.value).encode())


def test_identifier_as_covariate_is_rejected():
    with raises_input_error("identifier_covariate", "'dob'"):
        load(build_feature_table(), with_columns=("dob",))


def test_splits_and_data_hash_do_not_depend_on_the_secret(monkeypatch):
    first = load(build_feature_table())
    monkeypatch.setenv("JBC_SECRET", "another secret, as on another machine")
    second = load(build_feature_table())
    assert hash_dataset(first) == hash_dataset(second) and list(first.groups) == list(second.groups)


def test_seen_patients_are_recognized_by_identifier_and_not_by_pseudonym(small_config, monkeypatch):
    def export(dataset):
        features = pd.DataFrame(dataset.table, columns=dataset.columns)
        return describe_cases(dataset, small_config).drop(columns="path").join(features)

    training = load(build_feature_table()[:PATIENT_COUNT])
    # In reverse order, the new patients get the pseudonyms that the training patients had.
    table = build_feature_table(seed=1)[::-1]
    external = load(table)
    renamed = load(
        table.drop(columns=["Patient Name", "DOB", "accession"]).rename(columns={"mrn": "patient"})
    )
    expected = list(table["mrn"].isin(MRNS[: PATIENT_COUNT // 2]))
    for recorded, queried in [
        (training, external),
        (training, renamed),
        (training, load(export(external))),
        (load(export(training)), external),
        (load(export(training)), load(export(external))),
    ]:
        seen = TrainingSetRecord().add_cases(recorded, np.arange(PATIENT_COUNT))
        assert (
            list(seen.model_copy(update={"matching_ids": "same"}).find_overlap(queried).seen)
            == expected
        )

    exported = export(training)
    assert list(load(exported).groups) == list(training.groups)
    monkeypatch.setenv("JBC_SECRET", "another secret, as on another machine")
    assert set(export(training)["patient"]).isdisjoint(exported["patient"])


def test_feature_files_named_after_identifiers_are_read_and_reported_by_pseudonym(tmp_path):
    table = build_patient_table(1)
    for index, mrn in enumerate(table["mrn"]):
        with h5py.File(tmp_path / f"{mrn}.h5", "w") as file:
            file["features"] = np.random.default_rng(index).normal(size=(4, 3))
    (tmp_path / f"{MRNS[0]}.h5").write_bytes(b"damaged")
    table.assign(path=table["mrn"] + ".h5").to_csv(tmp_path / "cases.csv", index=False)
    report = audit(tmp_path / "cases.csv")
    assert report["patients"] == PATIENT_COUNT - 1
    assert [entry["path"] for entry in report["unreadable"]] == ["hidden-row-02.h5"]
    assert_no_identifier(json.dumps(report).encode())


def test_laterality_matches_directories_named_after_identifiers(tmp_path):
    for laterality in "LR":
        write_dicom(tmp_path / MRNS[0] / f"{laterality}.dcm", ImageLaterality=laterality)
    write_mr_series(tmp_path / MRNS[1], 1)
    rows = [(MRNS[0], "L", "benign"), (MRNS[0], "R", "")]
    rows += [(MRNS[1], laterality, "malignant") for laterality in "LR"]
    table = pd.DataFrame(rows, columns=["mrn", "side", "label"])
    table.assign(path=table["mrn"]).to_csv(tmp_path / "cases.csv", index=False)
    dataset = load(tmp_path / "cases.csv")
    assert list(dataset.cases["id"]) == ["hidden-row-2#L", "hidden-row-4"]
    assert [file.name for file in dataset.members.files if MRNS[0] in file.parts] == ["L.dcm"]
    assert not any("duplicate earlier" in note for note in dataset.notes)
    assert_no_identifier(serialize_recorded_values(dataset))


def test_identifier_from_an_unlabelled_row_is_pseudonymized(tmp_path):
    table = build_patient_table().head(4)[["mrn", "accession", "label"]]
    table.loc[1, "label"] = ""
    # Each patient's directory is named after the accession number of the second row.
    directories = table.groupby("mrn")["accession"].transform("last")
    table["path"] = directories + ["/a.dcm", "/b.dcm"] * 2
    for path in table["path"]:
        write_dicom(tmp_path / path)
    table.to_csv(tmp_path / "cases.csv", index=False)
    assert_no_identifier(serialize_recorded_values(load(tmp_path / "cases.csv")))


def test_identifier_arrays_of_an_archive_are_pseudonymized(tmp_path):
    table = build_feature_table()
    arrays = {name: table[name].to_numpy(str) for name in ("mrn", "accession", "label")}
    np.savez(tmp_path / "a.npz", vectors=table[["f0", "f1"]], id=arrays["accession"], **arrays)
    dataset = load(tmp_path / "a.npz", patient_column="mrn")
    assert_no_identifier(serialize_recorded_values(dataset))
    assert list(dataset.groups) == list(pd.factorize(table["mrn"])[0])
