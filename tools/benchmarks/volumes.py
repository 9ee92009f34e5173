"""Measure the AUC on synthetic volumes in which a lesion spans three of 20 to 28 slices.

    python -m tools.benchmarks.volumes DIRECTORY [--dicom]

Half of the volumes have a lesion. Anatomy, gain, noise and slice count are random for each volume.
"""

import argparse
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pydicom
from scipy.ndimage import gaussian_filter

import jbc

SIZE_PX, SLICE_THICKNESS_MM = 64, 3.0


def build_volume(has_lesion: bool, rng: np.random.Generator) -> np.ndarray:
    """Return a textured ellipsoid as uint16 [slice, row, column]."""
    shape = np.array([rng.integers(20, 29), SIZE_PX, SIZE_PX])
    coordinates = np.moveaxis(np.indices(shape), 0, -1) - shape / 2
    inside = np.linalg.norm(coordinates / (shape * rng.uniform(0.42, 0.52, 3)), axis=-1) < 1
    texture = gaussian_filter(rng.normal(size=shape), (0.7, 2, 2))
    values = inside * (1 + 0.15 * texture / texture.std())
    # Every volume has bright vessels, so that its intensity range does not reveal a lesion.
    for column in rng.integers(20, 44, 3):
        values[:, rng.integers(20, 44), column] = 2.4
    values *= inside
    if has_lesion:
        radii = np.array([1.6, *rng.uniform(4, 6, 2)])
        values += 0.9 * (
            np.linalg.norm((coordinates - shape * rng.uniform(-0.2, 0.2, 3)) / radii, axis=-1) < 1
        )
    return (rng.uniform(200, 900) * np.abs(values + rng.normal(0, 0.05, shape))).astype(np.uint16)


def write_series(values: np.ndarray, directory: Path) -> None:
    directory.mkdir()
    for number, slice_pixels in enumerate(values):
        file = pydicom.Dataset()
        file.SOPClassUID, file.Modality = pydicom.uid.MRImageStorage, "MR"
        file.set_pixel_data(slice_pixels, "MONOCHROME2", 16)
        file.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        file.ImagePositionPatient = [0, 0, SLICE_THICKNESS_MM * number]
        file.save_as(directory / f"IM{number}", enforce_file_format=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--patients", type=int, default=80)
    parser.add_argument("--dicom", action="store_true", help="Write series in place of NIfTI.")
    args, rng, rows = parser.parse_args(), np.random.default_rng(0), []
    args.directory.mkdir()
    for number in range(args.patients):
        values = build_volume(bool(number % 2), rng)
        path = f"v{number}" if args.dicom else f"v{number}.nii.gz"
        if args.dicom:
            write_series(values, args.directory / path)
        else:
            nibabel.Nifti1Image(values.T, np.diag([-1, -1, SLICE_THICKNESS_MM, 1])).to_filename(
                args.directory / path
            )
        rows.append({"path": path, "label": ("benign", "malignant")[number % 2], "patient": number})
    manifest = args.directory / "volumes.csv"
    pd.DataFrame(rows).to_csv(manifest, index=False)
    config = jbc.load_config().with_values({"network.trunk": "resnet18", "split.folds": 5})
    for name, values in {"bags": {}, "slices": {"data.bag_column": "none"}}.items():
        metrics = jbc.train(manifest, config.with_values(values), out=args.directory / name).metrics
        print(
            "As {}, a patient's AUC is {value:.3f} ({low:.2f} to {high:.2f}).".format(
                name, **metrics["patient"]["auc"]
            )
        )


if __name__ == "__main__":
    main()
