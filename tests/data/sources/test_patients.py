"""How `load_dataset` determines the patients of a model's inputs."""

import numpy as np
import pandas as pd
import pytest

from jbc.data.dataset import DataOptions
from jbc.data.load import load_dataset
from jbc.data.sources.spec import InputSpec
from tests.assertions import raises_input_error


def create_files(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def load_patients(source, feature_columns=None, **options):
    spec = InputSpec(feature_columns=feature_columns, require_patients=True)
    return load_dataset(source, DataOptions(**options), spec=spec).cases["patient"].tolist()


@pytest.mark.parametrize(
    ("names", "pattern", "expected"),
    [
        ("ann/1.png ann/2.png bea/1.png", "", "ann ann bea"),
        ("71/CC/1.png 71/MLO/1.png 82/CC/1.png", "", "71 71 82"),
        ("benign/P1/1.png malignant/P1/2.png malignant/P2/1.png", "", "P1 P1 P2"),
        ("SOB_B_A-14-22549AB-40-001.png SOB_B_A-14-22549G-40-001.png", "", "14-22549 14-22549"),
        ("mdb001.png mdb002.png", "", "mdb001-002 mdb001-002"),
        ("a-1.png a-2.png b-1.png", "{patient}-*", "a a b"),
    ],
)
def test_find_patients_parses_directory_layout(tmp_path, names, pattern, expected):
    create_files(tmp_path, names.split())
    assert load_patients(tmp_path, pattern=pattern) == expected.split()
    assert load_patients(sorted(tmp_path.iterdir()), pattern=pattern) == expected.split()


def test_find_patients_never_uses_class_directories(tmp_path):
    create_files(tmp_path, ["benign/1.png", "benign/2.png", "malignant/1.png"])
    with raises_input_error("missing_patient_ids", "--pattern"):
        load_patients(tmp_path)


def test_find_patients_reads_column_of_manifest_and_feature_table(tmp_path):
    create_files(tmp_path, ["scans/01.png", "scans/02.png", "scans/03.png"])
    expected, csv_path = ["a", "b", "a"], tmp_path / "list.csv"
    rows = pd.DataFrame({"scan": ["03", "01", "02"], "who": expected, "size": 0.5})
    rows.to_csv(csv_path, index=False)
    assert load_patients(csv_path, path="scans/{scan}.png", patient_column="who") == expected
    for source in (csv_path, rows):
        assert load_patients(source, ("size",), patient_column="who") == expected
        with raises_input_error("missing_patient_ids", "--patient COLUMN"):
            load_patients(source, ("size",))


def test_predict_by_patient_pools_rows_per_patient(cli, table, table_csv):
    settings = ["--set", "selection.optimizer=none", "--set", "classifier.kind=logistic"]
    assert cli("train", table_csv, "--out", "run", *settings).exit_code == 0
    cli("predict", "run", table_csv, "--by", "patient", "--out", "patients.csv")
    predictions = pd.read_csv("patients.csv")
    assert list(predictions["patient"]) == list(table["patient"].unique())
    is_malignant = table.groupby("patient")["label"].first().to_numpy() == "malignant"
    assert np.mean((predictions["score"] > 0.5) == is_malignant) > 0.8


def test_load_dataset_matches_data_frame_columns_and_index_like_csv_headers():
    frame = pd.DataFrame({0: [1.0, 2.0], " Size ": [3, 4]}, pd.Index([7, 8], name="patient"))
    spec = InputSpec(feature_columns=("Size", "0"), require_patients=True)
    dataset = load_dataset(frame, DataOptions(), spec=spec)
    assert dataset.table.tolist() == [[3, 1], [4, 2]]
    assert dataset.cases["patient"].tolist() == ["7", "8"]
