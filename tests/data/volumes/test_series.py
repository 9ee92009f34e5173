"""DICOM series and tomosynthesis as bags of slices, in loading, training and serving."""

import io

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from pydicom import uid

import jbc
from jbc.data.bags import list_case_images
from jbc.data.dataset import DataOptions
from jbc.data.load import load_dataset
from jbc.io.images import decode_image, nifti
from jbc.serve.app import create_app
from jbc.serve.scorer import Scorer

AXIAL, SAGITTAL = [1, 0, 0, 0, 1, 0], [0, 1, 0, 0, 0, -1]
LESION_SLICE = 3


def generate_volume(seed, slices=4):
    """Return random voxels [slices, 16, 16] whose intensity increases with the slice index."""
    values = np.random.default_rng(seed).integers(200, size=(slices, 16, 16))
    return (values + 200 * np.arange(slices)[:, None, None]).astype(np.uint16)


def write_dicom(path, values, **tags):
    file = pydicom.Dataset()
    file.SOPClassUID, file.Modality = uid.MRImageStorage, "MR"
    file.set_pixel_data(values, "MONOCHROME2", 16)
    file.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)


def write_series(
    directory, values, series=1, plane=AXIAL, get_slice_tags=lambda slice_pixels: {}, **tags
):
    """Write one DICOM file per slice, with file names and instance numbers in random order.

    `get_slice_tags` returns additional tags from the pixels of a slice.
    """
    normal = np.abs(np.cross(plane[:3], plane[3:]))
    for number, slice_index in enumerate(np.random.default_rng(series).permutation(len(values))):
        series_tags = {
            "PatientID": directory.name + "-id",
            "SeriesInstanceUID": f"1.2.{series}",
            "SeriesNumber": series,
            "InstanceNumber": number,
            "ImageOrientationPatient": plane,
            "ImagePositionPatient": (normal * (9.5 * slice_index - 12)).tolist(),
        }
        write_dicom(
            directory / f"IM{series}{number}",
            values[slice_index],
            **series_tags | get_slice_tags(values[slice_index]) | tags,
        )


def load_cases(data, **options):
    return load_dataset(data, DataOptions(**options), require_labels=False)


def read_bags(dataset):
    return {
        name: np.array([decode_image(image).image for image in list_case_images(source)])
        for name, source in zip(dataset.cases["id"], dataset.case_refs, strict=True)
    }


def apply_window(values, low=None, high=None):
    low, high = (values.min(), values.max()) if low is None else (low, high)
    return np.rint(255 * ((values - low) / (high - low)).clip(0, 1))


def test_series_in_one_directory_are_separated_ordered_and_windowed_as_nifti(tmp_path):
    write_series(tmp_path / "benign/a", generate_volume(0), series=2)
    write_series(tmp_path / "benign/a", generate_volume(1), series=7, plane=SAGITTAL)
    write_series(
        tmp_path / "benign/a",
        generate_volume(2),
        series=1,
        ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"],
    )
    (tmp_path / "malignant").mkdir()
    nibabel.Nifti1Image(generate_volume(1).T, np.diag([-1, -1, 9.5, 1])).to_filename(
        tmp_path / "malignant/b.nii.gz"
    )
    bags = read_bags(dataset := load_cases(tmp_path))
    assert [*bags] == ["benign/a#series2", "benign/a#series7", "malignant/b.nii.gz"]
    for slice_pixels, seed in zip(bags.values(), (0, 1, 1), strict=True):
        np.testing.assert_array_equal(slice_pixels, apply_window(generate_volume(seed)))
    assert "volumes" in dataset.description
    assert "Skipped: localisers (4)." in dataset.notes


@pytest.mark.parametrize(
    ("get_slice_tags", "window"),
    [
        (lambda slice_pixels: {"WindowCenter": 300.5, "WindowWidth": 401}, (100, 500)),
        (
            lambda slice_pixels: {
                "WindowCenter": 100 + 200 * (int(slice_pixels.min()) // 200),
                "WindowWidth": 300,
            },
            (-50, 850),
        ),
    ],
)
def test_series_uses_one_window_for_all_slices(tmp_path, get_slice_tags, window):
    write_series(tmp_path / "a", generate_volume(0), get_slice_tags=get_slice_tags)
    np.testing.assert_allclose(
        read_bags(load_cases(tmp_path))["a"],
        apply_window(1.0 * generate_volume(0), *window),
        atol=1,
    )


def test_series_applies_rescale_per_slice(tmp_path):
    def get_slice_tags(slice_pixels):
        return {"RescaleSlope": 1, "RescaleIntercept": int(slice_pixels.min()) // 200 * -200}

    write_series(tmp_path / "a", generate_volume(0), get_slice_tags=get_slice_tags)
    np.testing.assert_array_equal(
        read_bags(load_cases(tmp_path))["a"], apply_window(generate_volume(0) % 200)
    )


def test_tomosynthesis_is_a_volume_and_a_cine_loop_is_not(tmp_path):
    write_dicom(
        tmp_path / "t.dcm",
        generate_volume(0),
        Modality="MG",
        SOPClassUID=uid.BreastTomosynthesisImageStorage,
    )
    write_dicom(
        tmp_path / "u.dcm",
        generate_volume(1, 2),
        Modality="US",
        SOPClassUID=uid.UltrasoundMultiFrameImageStorage,
    )
    bags = read_bags(load_cases(tmp_path))
    assert [*bags] == ["t.dcm", "u.dcm#1", "u.dcm#2"]
    np.testing.assert_array_equal(bags["t.dcm"], apply_window(generate_volume(0)))
    assert len(load_cases(tmp_path, bag_column="none").cases) == 6


def test_slices_with_different_labels_remain_separate_cases(tmp_path):
    write_series(tmp_path / "a", generate_volume(0))
    rows = pd.DataFrame(
        {"path": sorted((tmp_path / "a").iterdir()), "label": ["no", "no", "no", "yes"]}
    )
    assert len(load_cases(rows).cases) == 4
    assert len(load_cases(rows.assign(label="yes")).cases) == 1
    with pytest.raises(jbc.InputError, match=r"\bage\b"):
        load_cases(rows.assign(label="yes", age=[50, "", 50, 61]), with_columns=("age",))


def test_manifest_directories_become_bags_with_covariates(tmp_path):
    write_series(tmp_path / "a", generate_volume(0))
    (tmp_path / "b").mkdir()
    for number, values in zip(
        (8, 9, 10), slices := (generate_volume(1, 3) // 3).astype(np.uint8), strict=True
    ):
        Image.fromarray(values).save(tmp_path / f"b/{number}.png")
    (tmp_path / "m.csv").write_text("path,label,age\na,no,50\nb/,yes,60\n")
    bags = read_bags(dataset := load_cases(tmp_path / "m.csv", with_columns=("age",)))
    assert [*bags] == ["a", "b"]
    np.testing.assert_array_equal(bags["b"], slices)
    assert [*dataset.cases["column age"]] == ["50", "60"]


def test_audit_detects_reencoded_volume_but_not_volumes_with_equal_contour(tmp_path):
    coordinates = np.moveaxis(np.indices((96, 96, 20)), 0, -1) - [48, 45, 10]
    inside = np.linalg.norm(coordinates / [40, 30, 9], axis=-1) < 1
    noise = np.random.default_rng(0).normal(300, 20, (8, *inside.shape))
    for name, values in zip("abcdefghz", [*noise, noise[0].round() // 2], strict=True):
        image = nibabel.Nifti1Image(np.float32(values * inside), np.diag([1, 1, 3, 1]))
        image.to_filename(tmp_path / f"{name}.nii")
    report = jbc.audit(tmp_path)
    assert [duplicate["ids"] for duplicate in report["duplicates"]] == [["a.nii", "z.nii"]]
    assert not report["blank"]
    assert load_cases(tmp_path).cases["patient"].nunique() == 8


def generate_scan(number):
    values = np.random.default_rng(number).integers(100, 300, (6, 64, 64)).astype(np.uint16)
    values[:, 0, :8] = 900
    values[LESION_SLICE, 20:44, 20:44] += 500 * (number % 2)
    return values


@pytest.fixture(scope="module")
def run(tmp_path_factory, small_config):
    directory, rows = tmp_path_factory.mktemp("volumes"), []
    for number in range(16):
        if number % 4 < 2:
            write_series(directory / (path := f"v{number}"), generate_scan(number))
        else:
            image = nibabel.Nifti1Image(generate_scan(number).T, np.diag([-1, -1, 9.5, 1]))
            image.to_filename(directory / (path := f"v{number}.nii.gz"))
        rows.append((path, ("benign", "malignant")[number % 2], f"p{number}", 40 + number * 7 % 11))
    pd.DataFrame(rows, columns=["path", "label", "patient", "age"]).to_csv(
        directory / "m.csv", index=False
    )
    values = {"data.with_columns": "age", "features.families": (), "bags.pooling": "top-k"}
    return jbc.train(directory / "m.csv", small_config.with_values(values), out=directory / "run")


@pytest.fixture(scope="module")
def model(run):
    return jbc.load(run.folder)


def test_predict_reproduces_training_scores_of_volumes(run, model):
    assert run.metrics["clinical"]["auc"]["images"]["value"] == 1
    predictions = model.predict(manifest := run.folder.parent / "m.csv")
    assert len(predictions) == len(model.predict(manifest, by="patient")) == 16
    predictions = predictions.set_index(predictions["id"].str.rpartition("/")[2]).loc[
        run.predictions["id"]
    ]
    np.testing.assert_allclose(predictions["log_odds"], run.predictions["log_odds"], atol=1e-3)


def test_server_scores_nifti_and_multi_frame_dicom_as_predict_does(run, model, tmp_path):
    # Earlier tests in this process may have left volumes in the cache.
    cached_keys = set(nifti._decoded)
    client = TestClient(
        create_app(Scorer(model, ""), io.BytesIO()), base_url="http://127.0.0.1:8000"
    )
    write_dicom(frames := tmp_path / "frames.dcm", generate_scan(3))
    write_series(tmp_path / "series", generate_scan(3))
    (expected,) = model.predict(tmp_path / "series", columns={"age": 45})["log_odds"]
    for file in (run.folder.parent / "v3.nii.gz", frames):
        (result,) = client.post("/predict?age=45", content=file.read_bytes()).json()["results"]
        assert result["log_odds"] == pytest.approx(expected, abs=1e-3)
        assert (result["slices"], result["top_slices"][0]) == (6, LESION_SLICE + 1)
    assert set(nifti._decoded) <= cached_keys
