"""Localizers and tomosynthesis projections are excluded from the cases."""

import pytest
from pydicom import uid

from jbc.data.sources.spec import VolumeHandling
from tests.data.volumes.exam_files import (
    generate_voxels,
    load_cases,
    write_dicom,
    write_mr_series,
    write_nifti,
)
from tests.inputs import load_images


def assert_only_files_remain(directory, expected_files, note):
    """Assert that training, with and without bags, and prediction read only `expected_files`."""
    for bag_column in ("", "none"):
        dataset = load_cases(directory, bag_column=bag_column)
        assert set(dataset.unbagged.files) == expected_files
        assert f"Skipped: {note}." in dataset.notes
        volumes = VolumeHandling.SEPARATE_SLICES if bag_column else VolumeHandling.GROUP_SLICES
        names = load_images(directory, volumes=volumes).cases
        assert set(names["path"]) == set(map(str, expected_files))


@pytest.mark.parametrize(
    ("description", "axes"),
    [
        *[(name, [0]) for name in ("3-Pl Loc", "AAScout", "SURVEY_MST", "localiser", "ASSET cal")],
        ("", [0, 1, 2]),
    ],
)
def test_localizer_series_is_skipped(tmp_path, description, axes):
    write_mr_series(tmp_path, 5, "t1")
    expected_files = set(tmp_path.iterdir())
    for axis in axes:
        write_mr_series(tmp_path, 1, description, axis=axis)
    assert_only_files_remain(tmp_path, expected_files, f"localisers ({3 * len(axes)})")


def test_reference_image_in_another_plane_is_skipped(tmp_path):
    write_mr_series(tmp_path, 5, "t1")
    expected_files = set(tmp_path.iterdir())
    write_mr_series(tmp_path, 5, "t1", generate_voxels("reference")[:1], axis=0)
    assert_only_files_remain(tmp_path, expected_files, "localisers (1)")


def test_nifti_localizer_is_skipped(tmp_path):
    write_nifti(tmp_path / "t1.nii")
    write_nifti(tmp_path / "localizer_i00001.nii")
    assert_only_files_remain(tmp_path, {tmp_path / "t1.nii"}, "localisers (1)")


@pytest.mark.parametrize("description", ["needle loc post", "block 3", "local shim", "sagittal"])
def test_diagnostic_series_is_not_skipped(tmp_path, description):
    write_mr_series(tmp_path, 5, "t1")
    write_mr_series(tmp_path, 6, description, axis=0)
    assert len(load_cases(tmp_path).cases) == 2


@pytest.mark.parametrize(
    ("frame_count", "tags"),
    [
        (1, {"ImageType": ["ORIGINAL", "PRIMARY", "TOMO_PROJ"]}),
        (3, {"SOPClassUID": uid.BreastProjectionXRayImageStorageForPresentation}),
        (1, {"SeriesDescription": "L CC Tomosynthesis Projection"}),
    ],
)
def test_tomosynthesis_projections_are_skipped(tmp_path, frame_count, tags):
    write_dicom(tmp_path / "plain.dcm")
    synthetic_type = ["DERIVED", "PRIMARY", "TOMO_PROJ", "GENERATED_2D"]
    write_dicom(tmp_path / "synthetic.dcm", ImageType=synthetic_type)
    expected_files = set(tmp_path.iterdir())
    pixels = generate_voxels("projections")[:frame_count].squeeze()
    write_dicom(tmp_path / "projections.dcm", pixels, **tags)
    assert_only_files_remain(tmp_path, expected_files, "tomosynthesis projections (1)")


def test_projections_are_not_skipped_if_dataset_has_no_other_images(tmp_path):
    write_dicom(tmp_path / "a.dcm", ImageType=["ORIGINAL", "PRIMARY", "TOMO_PROJ"])
    assert len(load_cases(tmp_path).cases) == 1
