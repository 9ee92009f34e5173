"""Decoding of NIfTI files that nibabel wrote."""

import gzip
import itertools

import nibabel
import numpy as np
import pytest

from jbc.data.discovery import scan_directory
from jbc.io.frames import Frame, UnreadableImageError, clear_thread_cache
from jbc.io.images import decode_image, list_frame_numbers, nifti
from jbc.runtime.threads import map_in_threads
from tests.assertions import raises_input_error

# The axes are [slice, row, column] as in axial DICOM: superior, posterior and left.
AXIAL = np.random.default_rng(0).integers(256, size=(5, 7, 6)).astype(np.int16)
AXIAL[0, 0, :2] = 0, 255
LPS = np.diag([-1.0, -1, 3, 1])


def write_volume(path, voxels=AXIAL.T, affine=LPS, image_class=nibabel.Nifti1Image):
    image_class(voxels, affine).to_filename(path)
    return path


def read_slices(file):
    return np.array(
        [decode_image(Frame(file, number)).image for number in list_frame_numbers(file)]
    )


def test_nifti_slices_match_dicom_for_every_axis_order(tmp_path):
    image = nibabel.Nifti1Image(AXIAL.T, LPS)
    for axes, flips in itertools.product(
        itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)
    ):
        reoriented = image.as_reoriented(np.column_stack([axes, flips]))
        np.testing.assert_array_equal(read_slices(reoriented.to_bytes()), AXIAL)


def test_sagittal_nifti_keeps_slice_plane_with_superior_side_up(tmp_path):
    path = write_volume(tmp_path / "a.nii", affine=np.diag([-3.0, -1, 1, 1]))
    np.testing.assert_array_equal(read_slices(path), AXIAL[::-1].transpose(2, 0, 1))


@pytest.mark.parametrize(
    ("name", "voxels", "image_class"),
    [
        ("a.nii.gz", AXIAL.T, nibabel.Nifti1Image),
        ("a.nii", AXIAL.T, nibabel.Nifti2Image),
        ("a.nii", (AXIAL.T * 0.013 - 2).astype(np.float32), nibabel.Nifti1Image),
        ("a.nii", (AXIAL.T * 9.0 - 1024), nibabel.Nifti1Image),
        (
            "a.nii",
            AXIAL.T.astype(np.uint8).repeat(3).view([(c, "u1") for c in "RGB"]).reshape(6, 7, 5),
            nibabel.Nifti1Image,
        ),
    ],
)
def test_nifti_pixels_are_invariant_to_format_and_dtype(tmp_path, name, voxels, image_class):
    pixels = read_slices(write_volume(tmp_path / name, voxels, image_class=image_class))
    np.testing.assert_array_equal(pixels.reshape(*AXIAL.shape, -1)[..., -1], AXIAL)


def test_nifti_decodes_big_endian_data_with_negative_slope():
    header = nibabel.Nifti1Header(endianness=">")
    header.set_data_dtype(">i2")
    image = nibabel.Nifti1Image(100 - AXIAL.T, LPS, header)
    image.header.set_slope_inter(-2, 200)
    np.testing.assert_array_equal(read_slices(image.to_bytes()), AXIAL)


def test_nifti_time_points_share_window_that_ignores_outliers(tmp_path):
    series = np.stack([np.tile(AXIAL.T, (9, 9, 1)) * scale for scale in (0.5, 1)], -1)
    series[3, 3, 3], series[4, 4, 3] = (1e6, np.inf), np.nan
    pixels = read_slices(write_volume(tmp_path / "a.nii", series))[:, -7:, -6:]
    np.testing.assert_allclose(pixels, np.vstack([AXIAL / 2, AXIAL]), atol=0.51)


def test_threads_decode_a_volume_once_and_release_it(tmp_path, monkeypatch):
    paths, decode, calls = (
        [write_volume(tmp_path / f"{n}.nii.gz") for n in range(3)],
        nifti._decode,
        [],
    )
    monkeypatch.setattr(nifti, "_decode", lambda stream: calls.append(1) or decode(stream))
    clear_thread_cache()
    assert len([*map_in_threads(read_slices, paths)]) == len(calls) == 3
    assert not nifti._decoded


def make_header_only_file(shape, dtype=np.int16, offset=352):
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(dtype)
    header["vox_offset"] = offset
    return gzip.compress(header.binaryblock + bytes(2000))


COMPLETE_FILE = gzip.compress(nibabel.Nifti1Image(AXIAL.T, LPS).to_bytes(), 0)


@pytest.mark.parametrize(
    ("content", "code", "expected_value"),
    [
        (make_header_only_file((1000, 1000, 900), np.float64), "decompressed_size_limit", "2 GiB"),
        (make_header_only_file((64, 64, 50, 50)), "too_many_frames", "2,000"),
        (make_header_only_file((8, 8, 3), offset=1e12), "corrupt_image", "vox_offset"),
        (make_header_only_file((8, 8, 3), np.complex64), "unsupported_pixel_format", "complex64"),
        (make_header_only_file((64, 64, 20)), "corrupt_image", ""),
        (COMPLETE_FILE[:-100], "corrupt_image", ""),
        (COMPLETE_FILE[:-100] + b"x" + COMPLETE_FILE[-99:], "corrupt_image", ""),
    ],
    ids=range(7),
)
def test_nifti_decoder_rejects_invalid_files(content, code, expected_value):
    with raises_input_error(code, expected_value) as exception_info:
        read_slices(content)
    assert exception_info.errisinstance(UnreadableImageError)


@pytest.mark.parametrize("mask", ["p{}_mask.nii.gz", "p{}_seg.nii", "labelsTr/p{}.nii.gz"])
def test_scan_directory_skips_nifti_masks(tmp_path, mask):
    (tmp_path / "labelsTr").mkdir()
    lesion = np.zeros_like(AXIAL)
    lesion[0, 2:4, 2:4] = 1
    images = [write_volume(tmp_path / f"p{n}.nii.gz") for n in range(3)]
    for n in range(3):
        write_volume(tmp_path / mask.format(n), lesion.T)
    assert scan_directory(tmp_path).images == images
