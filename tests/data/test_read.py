"""Format detection and class resolution for BreaKHis, class directories and manifests."""

import shutil

import numpy as np
import pandas as pd
import pytest

from jbc.data.dataset import DataOptions
from jbc.data.labels import resolve_classes
from jbc.data.read import read_dataset
from tests.assertions import raises_input_error

BREAKHIS_PATHS = [
    "benign/SOB/adenosis/SOB_B_A_14-22549AB/40X/SOB_B_A-14-22549AB-40-001.png",
    "flat/SOB_B_A-14-22549G-100-002.jpg",
    "benign/SOB_M_DC-14-13412-100-003.png",
    "sob_m_lc-14-13412-400-001.PNG",
]


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def read_with_classes(path, **options):
    return resolve_classes(read_dataset(path, DataOptions(**options)), DataOptions(**options))


def list_patients_and_labels(dataset):
    return sorted(zip(dataset.cases["patient"], dataset.cases["label"], strict=True))


def test_read_dataset_parses_breakhis_file_names_and_ignores_directories(tmp_path):
    create_files(tmp_path, *BREAKHIS_PATHS, "benign/README.txt")
    assert list_patients_and_labels(read_with_classes(tmp_path)) == 2 * [
        ("14-13412", "malignant")
    ] + 2 * [("14-22549", "benign")]
    subtypes = read_with_classes(tmp_path, task="subtype", magnifications=[100])
    assert list_patients_and_labels(subtypes) == [
        ("14-13412", "ductal_carcinoma"),
        ("14-22549", "adenosis"),
    ]
    with raises_input_error("unknown_magnification", 200):
        read_with_classes(tmp_path, magnifications=[200])
    with raises_input_error("invalid_breakhis_name", "holiday.png"):
        read_with_classes(create_files(tmp_path, "holiday.png"))


def test_official_breakhis_names_give_70_patients(real_data, tmp_path):
    names = pd.read_csv(real_data / "breakhis-folds/dsfold1.txt", sep="|", header=None)[0]
    dataset = read_with_classes(create_files(tmp_path, *names))
    assert np.bincount(dataset.labels).tolist() == [2480, 5429]
    assert dataset.cases["patient"].nunique() == 70
    assert len(read_with_classes(tmp_path, task="subtype").classes) == 8


def test_read_dataset_parses_splits_and_patients_and_skips_other_files(tmp_path):
    create_files(
        tmp_path, "Train/Benign/p1/a.png", "val/benign/P1/deep/b.png", "test/malignant/c.png"
    )
    create_files(tmp_path, "Train/Benign/p1/a_mask.png", "Train/Benign/._a.png", "__MACOSX/x/a.png")
    create_files(tmp_path, "test/malignant/Thumbs.db", "test/masks/c.png")
    create_files(tmp_path, "runs/old/splits.csv", "runs/old/figures/mistake-1-image.jpg")
    (tmp_path / "test/malignant/loop").symlink_to(tmp_path)
    dataset = read_with_classes(tmp_path)
    assert list_patients_and_labels(dataset) == [
        ("", "malignant"),
        ("p1", "Benign"),
        ("p1", "Benign"),
    ]
    assert list(dataset.cases["part"]) == ["train", "test", "validation"]


@pytest.mark.parametrize(
    ("classes", "options", "order"),
    [
        (["normal", "Malignant", "benign"], {}, ("benign", "normal", "Malignant")),
        (["cancer", "normal"], {}, ("normal", "cancer")),
        (["0", "1"], {}, ("0", "1")),
        (["0", "1"], {"positive": "0"}, ("1", "0")),
        (["a", "b", "c"], {"classes": ["B", "a"]}, ("a", "b")),
    ],
)
def test_resolve_classes_sorts_positive_class_last(tmp_path, classes, options, order):
    assert (
        read_with_classes(
            create_files(tmp_path, *(f"{name}/x.png" for name in classes)), **options
        ).classes
        == order
    )


def test_manifest_gives_same_cases_as_class_directories(images, tmp_path):
    expected = read_with_classes(images).cases
    shutil.copytree(images, tmp_path, dirs_exist_ok=True)
    manifest = expected.drop(columns="id").assign(age=50)
    manifest.loc[0, "path"] = str(tmp_path / manifest["path"][0])
    manifest.loc[1, "path"] = manifest["path"][1].replace("/", "\\")
    manifest.rename(columns={"patient": "Patient ID"}).to_csv(tmp_path / "list.csv", index=False)
    dataset = read_with_classes(tmp_path / "list.csv")
    pd.testing.assert_frame_equal(dataset.cases[expected.columns], expected)
    assert "not used: age" in dataset.notes[-1]


def test_manifest_finding_columns_determine_label(tmp_path):
    (create_files(tmp_path, "a.png", "b.png") / "m.csv").write_text(
        "path,benign,malignant\na.png,1,1\nb.png,,0\n"
    )
    cases = read_with_classes(tmp_path / "m.csv").cases
    assert list(cases["label"]) == ["malignant", "not malignant"]
    assert list(cases["benign"]) == [1, -1]
