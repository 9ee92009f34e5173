"""Masks, crops, overlays and additional channels are paired or skipped, and never become cases."""

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import uid
from scipy import ndimage

from jbc.data.dataset import DataOptions
from jbc.data.discovery import scan_directory
from jbc.data.discovery.overlays import OVERLAYS_CATEGORY
from jbc.data.ground_truth_masks import list_case_masks, read_mask
from jbc.data.read import read_dataset
from tests.assertions import raises_input_error

LESION = np.zeros((60, 80), bool)
LESION[20:40, 25:55] = True
CONTOUR = LESION & ~ndimage.binary_erosion(LESION)


def generate_scan(seed):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=LESION.shape), 1)
    return (90 + 25 * noise / noise.std() + 40 * LESION).clip(0, 240).astype(np.uint8)


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, quality=90)
    return path


def save_dicom(path, pixels, patient, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality = uid.SecondaryCaptureImageStorage, "MG"
    dataset.PatientID, dataset.SeriesInstanceUID = (
        patient,
        uid.generate_uid(entropy_srcs=[str(path.parent)]),
    )
    dataset.set_pixel_data(pixels, "MONOCHROME2", 8 * pixels.itemsize)
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def read_pairs(source, **options):
    dataset = read_dataset(source, DataOptions(**options))
    return dict(zip(dataset.files, list_case_masks(dataset), strict=True))


@pytest.mark.parametrize("channel_count", [1, 3])
def test_nnunet_layout_gives_one_case_for_each_label_map(tmp_path, channel_count):
    expected = {}
    for index, split in enumerate(["Tr", "Tr", "Tr", "Ts", "Ts"]):
        channels = [
            save_image(
                tmp_path / f"images{split}/bc_{index}_{channel:04}.png", generate_scan(index)
            )
            for channel in range(channel_count)
        ]
        label_map = (LESION * (index > 0)).astype(np.uint8)
        expected[channels[0]] = [save_image(tmp_path / f"labels{split}/bc_{index}.png", label_map)]
    assert read_pairs(tmp_path, task="masks") == expected
    dataset = read_dataset(tmp_path, DataOptions(task="masks"))
    assert dataset.cases["part"].tolist() == 3 * ["train"] + 2 * ["test"]
    assert scan_directory(tmp_path).skipped_counts.total() == 5 * channel_count
    assert len(scan_directory(tmp_path / "imagesTs").images) == 2


def test_decathlon_case_numbers_are_not_channels(tmp_path):
    expected = {}
    for index in range(3):
        image = save_image(tmp_path / f"imagesTr/bc_{index:04}.png", generate_scan(index))
        expected[image] = [save_image(tmp_path / f"labelsTr/bc_{index:04}.png", LESION)]
    assert read_pairs(tmp_path, task="masks") == expected
    assert len(scan_directory(tmp_path / "imagesTr").images) == 3


@pytest.mark.parametrize("series", ["ROI mask images", "1.3.6.1"])
@pytest.mark.parametrize("has_full_images", [True, False])
def test_dicom_masks_and_crops_are_not_cases(tmp_path, series, has_full_images):
    expected = {}
    for index, label in enumerate(["benign", "malignant"] * 2):
        case, scan = f"Mass_P_{index // 2}{label[0]}_LEFT_CC", generate_scan(index) * np.uint16(200)
        masks = []
        for lesion in (1, 2):
            directory = tmp_path / label / f"{case}_{lesion}" / series
            mask, patient = LESION * np.uint8(255), f"{case}_{lesion}"
            masks.append(save_dicom(directory / f"1-{lesion}.dcm", mask, patient))
            crop = save_dicom(directory / f"1-{3 - lesion}.dcm", scan[15:45, 20:60].copy(), patient)
            if not has_full_images:
                expected[crop] = []
        if has_full_images:
            expected[save_dicom(tmp_path / label / case / "full/1-1.dcm", scan, case)] = masks
    scan = scan_directory(tmp_path)
    assert {image: scan.mask_pairs.get(image, []) for image in scan.images} == expected
    assert (
        scan.skipped_counts["masks"] == 8 and scan.skipped_counts.total() == 8 + 8 * has_full_images
    )
    assert np.array_equal(read_mask(scan.masks[:1], generate_scan(0)), LESION)


def test_dicom_mask_leaves_other_views_and_blank_slices_as_cases(tmp_path):
    scan = generate_scan(0)
    images = [save_dicom(tmp_path / f"p/{view}.dcm", scan, "p") for view in ("cc", "mlo")]
    images.append(save_dicom(tmp_path / "p/spot.dcm", scan[:50, :60].copy(), "p"))
    for index, pixels in enumerate([scan, scan * 0, np.uint8(scan == scan.max())]):
        position = [0, 0, index]
        images.append(
            save_dicom(tmp_path / f"q/{index}.dcm", pixels, "q", ImagePositionPatient=position)
        )
    source = pydicom.Dataset()
    source.ReferencedSOPInstanceUID = pydicom.dcmread(images[1]).SOPInstanceUID
    mask = save_dicom(tmp_path / "p/3.dcm", np.uint8(LESION), "p", SourceImageSequence=[source])
    save_dicom(tmp_path / "p/4.dcm", np.uint8(LESION), "p", SOPClassUID=uid.SegmentationStorage)
    result = scan_directory(tmp_path)
    assert (result.images, result.mask_pairs) == (images, {images[1]: [mask]})
    assert result.skipped_counts.total() == 2


def test_described_dicom_crop_is_skipped_only_beside_its_full_image(tmp_path):
    scan, tags = generate_scan(0), {"SeriesDescription": "cropped images"}
    images = [save_dicom(tmp_path / "a/1.dcm", scan, "P_LEFT_CC")]
    save_dicom(tmp_path / "b/1.dcm", scan[:30, :30].copy(), "P_LEFT_CC_1", **tags)
    images.append(save_dicom(tmp_path / "c/1.dcm", scan[:30, :30].copy(), "Q_LEFT_CC_1", **tags))
    assert scan_directory(tmp_path).images == images


def draw_overlay(scan, style):
    pixels = np.dstack([scan] * 3)
    if style == "fill":
        pixels[LESION] = 0.6 * pixels[LESION] + (100, 0, 0)
    else:
        pixels[CONTOUR] = (255, 255, 255) if style == "white" else (0, 255, 0)
    return pixels


@pytest.mark.parametrize(
    ("template", "style"),
    [
        ("benign/c{}_overlay.png", "green"),
        ("benign/c{}_mask_overlay.jpg", "fill"),
        ("overlays/c{}.png", "fill"),
        ("masks/c{}_overlay.png", "green"),
        ("benign/c{}_annotated.png", "white"),
        ("benign/check/c{}.jpg", "fill"),
        ("benign/vis_c{}.png", "green"),
    ],
)
def test_overlays_are_skipped_and_counted(tmp_path, template, style):
    expected = {}
    for index in range(3):
        image = save_image(tmp_path / f"benign/c{index}.png", generate_scan(index))
        expected[image] = [save_image(tmp_path / f"benign/c{index}_mask.png", LESION)]
        save_image(tmp_path / template.format(index), draw_overlay(generate_scan(index), style))
    assert read_pairs(tmp_path) == expected
    assert scan_directory(tmp_path).skipped_counts[OVERLAYS_CATEGORY] == 3


@pytest.mark.parametrize("variant", ["enhanced", "flipped", "copy", "doppler", "alone"])
def test_other_related_images_are_not_overlays(tmp_path, variant):
    for index in range(3):
        scan = generate_scan(index)
        variants = {
            "enhanced": np.where(LESION, np.uint8(255), scan),
            "flipped": scan[:, ::-1],
            "copy": scan,
            "doppler": draw_overlay(generate_scan(9 + index), "fill"),
        }
        if variant == "alone":
            save_image(tmp_path / f"c{index}_overlay.png", draw_overlay(scan, "green"))
        else:
            save_image(tmp_path / f"c{index}.png", scan)
            save_image(tmp_path / f"c{index}_{variant}.png", variants[variant])
    assert scan_directory(tmp_path).images == sorted(tmp_path.iterdir())


@pytest.fixture
def table_pairs(tmp_path):
    """Write t.csv, whose ids are only part of the masks' names. Return each image's masks."""
    rows, pairs = ["key,label,scan,outline,code"], {}
    for index, label in enumerate(["benign", "malignant"] * 2):
        image, mask = f"scans/us_0{index}-l.png", f"drawn/roi_0{index}-l.png"
        rows.append(f"us_0{index}-l,{label},{image},{mask},0{index}")
        save_image(tmp_path / image, generate_scan(index))
        pairs[tmp_path / image] = [save_image(tmp_path / mask, LESION)]
    (tmp_path / "t.csv").write_text("\n".join(rows))
    return pairs


@pytest.mark.parametrize(
    "mask", ["outline", "drawn", "drawn/*.png", "drawn/roi_{code}-l.png", "d*/roi_{code}-*"]
)
def test_mask_option_locates_masks_of_table(tmp_path, table_pairs, mask):
    assert read_pairs(tmp_path / "t.csv", path="scans/{key}.png", mask=mask) == table_pairs


@pytest.mark.parametrize("mask", ["drawn/{key}.png", "scans"])
def test_mask_option_that_matches_no_file_is_rejected(tmp_path, table_pairs, mask):
    with raises_input_error("no_matching_masks", "--mask", mask):
        read_pairs(tmp_path / "t.csv", path="scan", mask=mask)


@pytest.mark.parametrize(("mask", "column"), [("outlines", "outlines"), ("drawn/{kee}.png", "kee")])
def test_mask_option_with_unknown_column_is_rejected(tmp_path, table_pairs, mask, column):
    with raises_input_error("unknown_column", f"'{column}'"):
        read_pairs(tmp_path / "t.csv", path="scan", mask=mask)


def test_mask_column_is_detected_only_if_it_is_the_only_one(tmp_path, table_pairs):
    table = tmp_path / "t.csv"
    header, *rows = table.read_text().replace("outline", "Mask_tumor_file").splitlines()
    table.write_text("\n".join([header, *rows]))
    assert read_pairs(table) == table_pairs
    assert not any(read_pairs(table, mask="none").values())
    table.write_text("\n".join([f"{header},seg", *(f"{row},{row.split(',')[3]}" for row in rows)]))
    with raises_input_error("ambiguous_mask_column", "--mask Mask_tumor_file"):
        read_pairs(table, task="masks")


def test_mask_template_overrides_detection_in_directory(tmp_path):
    expected = {}
    for index, label in enumerate(["benign", "malignant"]):
        image = save_image(tmp_path / f"{label}/a [1].png", generate_scan(index))
        save_image(tmp_path / f"{label}/a [1]_breast.png", ~LESION)
        expected[image] = [save_image(tmp_path / f"{label}/a [1].{n}.png", LESION) for n in (1, 2)]
    assert read_pairs(tmp_path, mask="{parent}/{stem}.*.png") == expected


def test_bus_bra_table_gives_the_masks_of_its_manifest(real_data):
    directory = real_data / "bus-bra"
    options = {"path": "Images/{ID}.jpg", "label_column": "Pathology", "mask": "Masks"}
    expected = read_pairs(directory / "manifest.csv", patient_column="patient")
    assert read_pairs(directory / "bus_data.csv", patient_column="Case", **options) == expected


def test_additional_mask_in_unlabelled_row_is_paired(tmp_path):
    for name in ("a", "b"):
        save_image(tmp_path / f"{name}.png", generate_scan(0))
    rows = ["path,mask,label", "a.png,m1.png,benign", "a.png,m2.png,", "b.png,m3.png,NA", ",,NA"]
    (tmp_path / "cases.csv").write_text("\n".join(rows))
    dataset = read_dataset(tmp_path / "cases.csv", DataOptions())
    assert list_case_masks(dataset) == [[tmp_path / "m1.png", tmp_path / "m2.png"]]
