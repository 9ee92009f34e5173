"""Writers and readers for the tests of laterality, DCE phases and localizers."""

import zlib

import nibabel
import numpy as np
import pydicom
from pydicom import uid

from jbc.data.bags import list_case_images
from jbc.data.dataset import DataOptions
from jbc.data.load import load_dataset
from jbc.io.images import decode_image

ORIENTATIONS = {0: [0, 1, 0, 0, 0, -1], 1: [1, 0, 0, 0, 0, -1], 2: [1, 0, 0, 0, 1, 0]}


def generate_voxels(seed_text, shape=(3, 16, 16)):
    generator = np.random.default_rng(zlib.crc32(str(seed_text).encode()))
    return generator.integers(100, 250, shape).astype(np.uint16)


def write_dicom(path, pixels=None, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = uid.DigitalMammographyXRayImageStorageForPresentation
    dataset.Modality = "MG"
    dataset.set_pixel_data(
        generate_voxels(path)[0] if pixels is None else pixels, "MONOCHROME2", 16
    )
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)


def write_mr_series(directory, number, description="", voxels=None, axis=2, **tags):
    voxels = generate_voxels((directory, number, axis)) if voxels is None else voxels
    for index, pixels in enumerate(voxels):
        series_tags = {
            "SOPClassUID": uid.MRImageStorage,
            "Modality": "MR",
            "PatientID": "subject-x",
            "StudyInstanceUID": "1.9",
            "SeriesInstanceUID": f"1.9.{number}",
            "SeriesNumber": number,
            "SeriesDescription": description,
            "ImageOrientationPatient": ORIENTATIONS[axis],
            "ImagePositionPatient": (3 * index * np.eye(3)[axis]).tolist(),
        }
        write_dicom(directory / f"{number}-{axis}-{index}.dcm", pixels, **series_tags | tags)


def write_nifti(path, voxels=None, origin=0, rescale=None):
    """`voxels` is [slice, row, column], or [time, slice, row, column]."""
    affine = np.diag([-1.0, -1, 3, 1])
    affine[:3, 3] = origin
    image = nibabel.Nifti1Image((generate_voxels(path) if voxels is None else voxels).T, affine)
    if rescale:
        image.header.set_slope_inter(*rescale)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(path)


def load_cases(data, **options):
    return load_dataset(data, DataOptions(**options), require_labels=False)


def read_bag_pixels(source):
    return np.array([decode_image(image).image for image in list_case_images(source)])
