"""Round trips and validation of NPZ and HDF5 archives with one feature vector per case."""

import os
import zipfile

import h5py
import numpy as np
import pandas as pd
import pytest

from jbc.data.dataset import DataOptions
from jbc.data.load import load_dataset
from jbc.data.read import read_dataset
from jbc.data.vectors import limits, pack_vectors
from jbc.data.vectors.archives import read_arrays
from tests.assertions import raises_input_error
from tests.inputs import load_rows

VECTORS = pd.DataFrame(np.arange(12, dtype=np.float32).reshape(4, 3) / 7, columns=[*"abc"])
CASES = pd.DataFrame(
    {
        "id": ["é.png", os.fsdecode(b"caf\xe9.png"), "=3.png", "4.png"],
        "path": ["", "b", "c", "d"],
        "patient": ["007", "7", "", ""],
        "split_group": ["007", "7", "cluster-1", "cluster-1"],
        "site": ["north", "north", "south", "south"],
        "label": ["benign", "malignant", "benign", "malignant"],
        "part": ["train", "train", "test", "test"],
        "subtype": ["adenosis", "ductal", "adenosis", "lobular"],
        "magnification": ["40", "100", "40", "40"],
        "benign": [1, -1, 1, 0],
    }
)
MINIMAL_ARRAYS = {"vectors": VECTORS.to_numpy(), "label": np.array([0, 1, 0, 1])}


@pytest.fixture(params=[".npz", ".H5"])
def archive_path(request, tmp_path):
    path = tmp_path / f"vectors{request.param}"
    path.write_bytes(pack_vectors(CASES, VECTORS, "", request.param))
    return path


def read_archive(path, **options):
    return read_dataset(path, DataOptions(**options))


def test_pack_vectors_round_trips_cases_and_features(archive_path):
    dataset = read_archive(archive_path)
    assert dataset.cases.to_dict("list") == CASES.to_dict("list")
    assert (dataset.columns, dataset.notes) == (("a", "b", "c"), ())
    np.testing.assert_array_equal(dataset.table, VECTORS)


def test_read_vectors_applies_label_patient_row_and_column_options(archive_path):
    dataset = read_archive(archive_path, task="subtype", magnifications=[40], ignore_columns=["B"])
    assert [*dataset.cases["label"]] == ["adenosis", "adenosis", "lobular"]
    np.testing.assert_array_equal(dataset.table, VECTORS.iloc[[0, 2, 3], [0, 2]])
    assert [*read_archive(archive_path, patient_column="Site").cases["patient"]] == [*CASES["site"]]
    independent_cases = read_archive(archive_path, patient_column="none").cases
    assert {*independent_cases["patient"]} == {""}
    assert "split_group" not in independent_cases


def test_read_named_vectors_selects_columns_by_name(archive_path):
    dataset = load_rows([archive_path, archive_path], ["c", "a"])
    names, table = dataset.cases, dataset.table
    assert [*names["id"]] == 2 * [*CASES["id"]]
    np.testing.assert_array_equal(table[:4], VECTORS[["c", "a"]])
    with raises_input_error("missing_feature_columns", "'d'"):
        load_rows(archive_path, ["a", "d"])


def test_read_vectors_rejects_truncated_or_oversized_file(archive_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_GIB", 1e-8)
        with raises_input_error("array_too_large"):
            read_archive(archive_path)
    for content in (archive_path.read_bytes()[:600], b"", b"id,label\n"):
        archive_path.write_bytes(content)
        with raises_input_error("corrupt_archive", archive_path.name):
            read_archive(archive_path)


def test_read_vectors_normalizes_names_and_dtypes_of_external_archive(tmp_path):
    np.savez_compressed(
        path := tmp_path / "own.npz",
        Vectors=MINIMAL_ARRAYS["vectors"].astype(np.float16),
        LABEL=np.array([[0.0], [1], [0], [1]]),
        patient=np.array([b"a ", b"a", b"nan", b"b"]),
        patients=np.arange(4),
    )
    dataset = read_archive(path)
    assert [*dataset.cases["label"]] == [*"0101"]
    assert [*dataset.cases["patient"]] == ["a", "a", "", "b"]
    assert dataset.notes == ("These arrays are not used: patients.",)


@pytest.mark.parametrize(
    ("changes", "code", "expected_value"),
    [
        ({"vectors": None, "features": np.eye(4)}, "missing_vectors_array", "label, features"),
        ({"vectors": np.ones(4)}, "invalid_array_shape", "(4,)"),
        ({"vectors": np.array([[1], [np.nan], [1e300], [1]])}, "non_finite_feature", "row 2, 3"),
        ({"label": None}, "unknown_array", "'label'"),
        ({"label": np.full(4, np.nan)}, "empty_label_column", "'label'"),
        ({"label": np.array([*"abab"], object)}, "pickled_array", "'label'"),
        ({"patient": np.arange(3)}, "invalid_array_shape", "'patient'"),
        ({"part": np.array(["Train", "val", "test", "?"])}, "invalid_split_name", "row 4"),
        ({"columns": np.array([*"abA"])}, "invalid_column_names", "'columns'"),
    ],
)
def test_read_vectors_reports_invalid_array(changes, code, expected_value, tmp_path):
    arrays = {
        name: array for name, array in (MINIMAL_ARRAYS | changes).items() if array is not None
    }
    np.savez(tmp_path / "own.npz", **arrays)
    with raises_input_error(code, expected_value):
        read_archive(tmp_path / "own.npz")


def test_read_vectors_rejects_npy_header_larger_than_its_data(tmp_path):
    with zipfile.ZipFile(tmp_path / "own.npz", "w") as file, file.open("vectors.npy", "w") as array:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**7)}
        np.lib.format.write_array_header_1_0(array, header)
    with raises_input_error("corrupt_archive"):
        read_archive(tmp_path / "own.npz")


def test_read_vectors_ignores_hdf5_references_to_other_files(tmp_path):
    with h5py.File(tmp_path / "private.h5", "w") as file:
        file["vectors"] = MINIMAL_ARRAYS["vectors"]
    (raw := tmp_path / "private.bin").write_bytes(bytes(48))
    with h5py.File(tmp_path / "own.h5", "w") as file:
        file["vectors"] = h5py.ExternalLink("private.h5", "vectors")
        file.create_dataset("label", (4, 3), "f4", external=[(str(raw), 0, 48)])
    with raises_input_error("missing_vectors_array"):
        read_archive(tmp_path / "own.h5")
    assert read_arrays(tmp_path / "own.h5") == {}


def test_load_dataset_drops_and_counts_vectors_without_label(tmp_path):
    np.savez(tmp_path / "vectors.npz", **MINIMAL_ARRAYS | {"label": np.array([0, 1, np.nan, 1])})
    dataset = load_dataset(tmp_path / "vectors.npz", DataOptions())
    assert dataset.classes == ("0", "1")
    np.testing.assert_array_equal(dataset.table, MINIMAL_ARRAYS["vectors"][[0, 1, 3]])
    assert any("1 cases have no label" in note for note in dataset.notes)
