"""DCE studies with one file or series for each phase."""

import json

import numpy as np
import pytest

from jbc.data.sources.spec import VolumeHandling
from jbc.data.volumes.grouping import find_volumes
from jbc.data.volumes.phases import join_phases
from jbc.io.images import decode_image
from tests.assertions import raises_input_error
from tests.data.volumes.exam_files import (
    generate_voxels,
    load_cases,
    read_bag_pixels,
    write_mr_series,
    write_nifti,
)
from tests.inputs import load_images


@pytest.fixture
def phases():
    voxels = np.stack([generate_voxels("study")] * 3)
    voxels[1, :, 4:9, 4:9] *= 3
    voxels[2, :, 4:9, 4:9] *= 2
    return voxels


@pytest.fixture
def expected_pixels(tmp_path_factory, phases):
    """Return the pixels that `phases` give when they are stored in one 4-D file."""
    directory = tmp_path_factory.mktemp("reference")
    write_nifti(directory / "study.nii", phases)
    return read_bag_pixels(load_cases(directory).case_refs[0])


def count_phases(directory):
    files = sorted(path for path in directory.rglob("*") if path.suffix in (".nii", ".dcm"))
    return sorted(len(volume.phases) or 1 for volume in join_phases(find_volumes(files)[0]))


@pytest.mark.parametrize("file_format", ["nifti", "rescaled nifti", "dicom", "dicom directories"])
def test_phases_have_the_pixels_of_a_4d_file(tmp_path, phases, expected_pixels, file_format):
    directory = tmp_path / "benign/w07"
    for index, description in enumerate(["dyn pre", "dyn 1st pass", "dyn 2nd pass"]):
        path = directory / f"w07_{index:04}.nii.gz"
        if file_format == "nifti":
            write_nifti(path, phases[index])
        elif file_format == "rescaled nifti":
            slope, intercept = [(1, 0), (0.5, 20), (-0.25, 900)][index]
            stored = ((phases[index].astype(float) - intercept) / slope).astype(np.int16)
            write_nifti(path, stored, rescale=(slope, intercept))
        else:
            series_directory = directory if file_format == "dicom" else directory / description
            write_mr_series(series_directory, index + 1, description, phases[index])
    (tmp_path / "rows.csv").write_text("path,label\nbenign/w07,no\n")
    for data in (tmp_path, tmp_path / "rows.csv"):
        dataset = load_cases(data)
        assert [*dataset.cases["id"]] == ["benign/w07"]
        np.testing.assert_array_equal(read_bag_pixels(dataset.case_refs[0]), expected_pixels)
    dataset = load_images(directory, volumes=VolumeHandling.GROUP_SLICES)
    names, images = dataset.cases, dataset.image_refs
    assert names["bag"].nunique() == 1
    np.testing.assert_array_equal([decode_image(image).image for image in images], expected_pixels)


def test_nifti_phases_share_a_window_without_bags(tmp_path, phases, expected_pixels):
    for index, voxels in enumerate(phases):
        write_nifti(tmp_path / f"w07_phase{index}.nii", voxels)
    training_images = load_cases(tmp_path, bag_column="none").image_refs
    for images in (
        training_images,
        load_images(tmp_path, volumes=VolumeHandling.SEPARATE_SLICES).image_refs,
    ):
        np.testing.assert_array_equal(
            [decode_image(image).image for image in images], expected_pixels
        )


def test_join_phases_false_reads_files_separately(tmp_path, phases):
    for index, voxels in enumerate(phases):
        write_nifti(tmp_path / f"w07_phase{index}.nii", voxels)
    dataset = load_images(tmp_path, volumes=VolumeHandling.GROUP_SLICES, join_phases=False)
    names, images = dataset.cases, dataset.image_refs
    assert names["bag"].nunique() == 3
    assert all(image.window is None for image in images)


@pytest.mark.parametrize(
    ("names", "expected_counts"),
    [
        ("x/A01_0000 x/A01_0001 x/A02_0000 x/A02_0001 x/A02_0002", [2, 3]),
        ("A01/Pre A01/Post_1 A01/Post_2 A01/Sub_1 A01/Sub_2 A01/T2", [1, 1, 1, 3]),
        ("x/A_01_pre x/A_01_post x/A_02_precontrast x/A_02_postcontrast2", [2, 2]),
        ("x/sub-01_ce-pre_T1w x/sub-01_ce-post_T1w x/sub-01_dwi", [1, 2]),
        ("x/A01_T0_dce_acq0 x/A01_T0_dce_acq1 x/A01_T2_dce_acq0 x/A01_T2_dce_acq1", [2, 2]),
        ("pre/A01 post1/A01 pre/A02 post1/A02", [2, 2]),
        ("A01/pre/image A01/post/image A01/t2/image", [1, 2]),
        ("A01/v1/dce_1 A01/v1/dce_2 A01/v2/dce_1 A01/v2/dce_2", [2, 2]),
        ("A01/dce/0 A01/dce/1 A02/t1 A02/t1c", [2, 2]),
        ("smith/phase1 smith/phase2 x/A01_1 x/A01_2 x/A01_3", [2, 3]),
        ("x/case_0000 x/case_0001 x/case_0002", [1, 1, 1]),
        ("x/dce_1 x/dce_2 x/dce_003 x/dce_004", [1, 1, 1, 1]),
        ("class1/0 class1/1 1/0 1/1 x/site2_0 x/site2_1", [1] * 6),
        ("0_benign/1 0_benign/2 0_benign/3 1_malignant/0 1_malignant/1", [1] * 5),
        ("N0/001 N0/002 N0/003 N1/img_001 N1/img_002 N1/img_003 N1/img_140", [1] * 7),
        ("9/9_0000 9/9_0001 10/10_0000 10/10_0001 8/dce_0 8/dce_1", [2, 2, 2]),
        ("x/A01_visit_1 x/A01_visit_2 x/A01_visit_3 x/A02_1 x/A02_2", [1] * 5),
        ("x/A01_pre_treatment x/A01_post_treatment x/A02_T0 x/A02_T1", [1] * 4),
        ("x/A01_dwi_0000 x/A01_dwi_0001 x/A01_left_pre x/A01_right_post", [1] * 4),
    ],
)
def test_nifti_names_identify_phases(tmp_path, names, expected_counts):
    for name in names.split():
        write_nifti(tmp_path / f"{name}.nii")
    assert count_phases(tmp_path) == expected_counts


def test_nifti_on_another_grid_is_not_a_phase(tmp_path):
    write_nifti(tmp_path / "A01_pre.nii")
    write_nifti(tmp_path / "A01_post1.nii", origin=40)
    write_nifti(tmp_path / "A01_post2.nii", generate_voxels("other", (4, 16, 16)))
    assert count_phases(tmp_path) == [1, 1, 1]


def test_nnunet_channel_of_another_sequence_is_not_a_phase(tmp_path):
    for index in range(3):
        write_nifti(tmp_path / f"imagesTr/A01_{index:04}.nii")
    channels = {"channel_names": {"0": "pre", "1": "post", "2": "T2w"}}
    (tmp_path / "dataset.json").write_text(json.dumps(channels))
    assert count_phases(tmp_path) == [1, 2]


def test_mask_volume_is_neither_a_phase_nor_a_case(tmp_path, phases, expected_pixels):
    for index, voxels in enumerate(phases):
        write_nifti(tmp_path / f"w07_{index:04}.nii", voxels)
    write_nifti(tmp_path / "w07_seg.nii", (phases[1] > phases[0]).astype(np.uint8))
    (source,) = load_cases(tmp_path).case_refs
    np.testing.assert_array_equal(read_bag_pixels(source), expected_pixels)


@pytest.mark.parametrize(
    ("series", "expected_counts"),
    [
        (["ax 3d dyn", "Ph1/ax 3d dyn", "Ph2/ax 3d dyn", "ax t1"], [1, 3]),
        (["ax 3d pre", "1st ax dyn", "2nd ax dyn", "ax t2", "ax dyn SUB"], [1, 1, 3]),
        (["T1 FS", "T1 FS post", "T1 non FS"], [1, 2]),
        (["vibrant", "vibrant", "DWI", "DWI"], [1, 1, 2]),
        (["dyn1_dixon_W", "dyn2_dixon_W", "dyn1_dixon_F", "dyn2_dixon_F"], [2, 2]),
        (["", ""], [1, 1]),
        ([{"TemporalPositionIdentifier": 1}, {"TemporalPositionIdentifier": 2}], [2]),
        ([{"RepetitionTime": 5}, {"RepetitionTime": 5.1}, {"RepetitionTime": 4000}], [1, 2]),
        (["dyn", {"SeriesDescription": "dyn", "StudyInstanceUID": "1.8"}], [1, 1]),
        (["dyn", {"SeriesDescription": "dyn", "PatientID": "subject-y"}], [1, 1]),
        (["dyn", {"SeriesDescription": "dyn", "ImageType": ["DERIVED", "PRIMARY", "SUB"]}], [1, 1]),
    ],
)
def test_dicom_headers_identify_phases(tmp_path, series, expected_counts):
    for number, item in enumerate(series, 1):
        tags = item if isinstance(item, dict) else {"SeriesDescription": item}
        write_mr_series(tmp_path / "exam", number, **tags)
    assert count_phases(tmp_path) == expected_counts


def test_join_phases_separates_studies_with_identical_anonymised_ids(tmp_path):
    for name in ("a", "b"):
        write_mr_series(tmp_path / name, 1, "pre")
        write_mr_series(tmp_path / name, 2, "post")
    assert count_phases(tmp_path) == [2, 2]


def test_load_dataset_rejects_phases_with_different_labels(tmp_path):
    write_nifti(tmp_path / "A01_pre.nii")
    write_nifti(tmp_path / "A01_post.nii")
    (tmp_path / "rows.csv").write_text("path,label\nA01_pre.nii,no\nA01_post.nii,yes\n")
    with raises_input_error("inconsistent_phases", "join_phases=false"):
        load_cases(tmp_path / "rows.csv")
    assert len(load_cases(tmp_path / "rows.csv", join_phases=False).cases) == 2
