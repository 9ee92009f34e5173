import shutil

import numpy as np
import pytest
from PIL import Image

from jbc.data.discovery import scan_directory

RNG = np.random.default_rng(0)
ROWS, COLUMNS = np.mgrid[:64, :64]
DISC = np.hypot(ROWS - 30, COLUMNS - 25) < 18
MASKS = {
    "binary.png": np.uint8(DISC) * 255,
    "ones.tif": np.uint16(DISC),
    "inverse.bmp": np.uint8(~DISC) * 255,
    "labels.png": np.uint8(DISC * (1 + ROWS // 12 * 6 + COLUMNS // 12)),
    "red.jpg": np.uint8(DISC[..., None] * [255, 0, 0]),
}


def save_image(path, pixels=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    scan = np.uint8(DISC * RNG.integers(20, 200, DISC.shape))
    Image.fromarray(scan if pixels is None else pixels).save(path, quality=95, subsampling=0)
    return path


@pytest.mark.parametrize("encoding", MASKS)
@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("benign/case{}.png", "benign/case{}_tumor1"),
        ("benign/{}.png", "benign/Outline/{}"),
        ("imgs/scan_{}.png", "truth/gt_{}"),
        ("P{}/scan.png", "P{}/roi"),
        ("a/b{}.png", "masks/unrelated{}x"),
    ],
)
def test_scan_directory_detects_masks_for_any_naming_and_encoding(tmp_path, image, mask, encoding):
    images = [save_image(tmp_path / image.format(number)) for number in range(3)]
    for number in range(3):  # A healthy case's mask is empty.
        save_image(
            tmp_path / f"{mask.format(number)}.{encoding[-3:]}", MASKS[encoding] * (number > 0)
        )
    scan = scan_directory(tmp_path)
    assert scan.images == images
    assert len(scan.masks) == 3
    assert list(scan.skipped_counts.values()) == [3]


@pytest.mark.parametrize(
    "files",
    [
        {"benign/1.png": None, "benign/lesion_mask.png": None, "mask/2.png": None},
        {"benign/1.png": None, "benign/1_seg.png": None},
        {"tumour/1.png": None, "empty/1.png": np.zeros((9, 9), np.uint8)},
        {"tumour/1.png": None, "glass/1.png": RNG.integers(250, 253, (9, 9), np.uint8)},
        {"benign/1.png": MASKS["binary.png"], "malignant/1.png": MASKS["labels.png"]},
        {"benign/1.png": None, "malignant/1.png": MASKS["binary.png"]},
        {"benign/1.png": None, "drawn/2.png": MASKS["binary.png"]},
        {"benign/a_overview.png": None, "malignant/b_overview.png": None},
    ],
)
def test_scan_directory_keeps_files_that_meet_only_one_mask_criterion(tmp_path, files):
    images = sorted(save_image(tmp_path / name, pixels) for name, pixels in files.items())
    assert scan_directory(tmp_path)[:2] == (images, {})


def test_scan_directory_counts_skipped_files_without_naming_them(tmp_path):
    images = [save_image(tmp_path / name) for name in ("Doe_1.jp2", "Doe_2.png")]
    save_image(tmp_path / "Doe_label.jpg")
    shutil.copy(images[1], tmp_path / ".Doe.png")
    for name in ("Doe.tar.gz", "Roe.TAR.GZ", "Doe.vsi", "Doe.19500101", "run/splits.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"not an image")
    save_image(tmp_path / "run/figures/mistake.png")
    scan = scan_directory(tmp_path)
    assert scan.images == images
    assert scan.notes == (
        "Skipped: .tar.gz files (2), .vsi files (1), hidden or system files and "
        "directories (1), label or overview photographs of slides (1), other files (1), "
        "run directories (1).",
    )


@pytest.mark.parametrize(
    ("dataset_name", "image_count"), [("bus-uclm", 180), ("mri", 24), ("nuclei-train", 24)]
)
def test_scan_directory_detects_real_masks_without_mask_word(
    real_data, tmp_path, dataset_name, image_count
):
    (tmp_path / "images").symlink_to(real_data / dataset_name / "images")
    (tmp_path / "drawn").symlink_to(real_data / dataset_name / "masks")
    assert [path.parent.name for path in scan_directory(tmp_path).images] == [
        "images"
    ] * image_count
