from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jbc.data.dataset import DataOptions
from jbc.data.discovery.mask_names import pair_masks
from jbc.data.ground_truth_masks import drop_unusable_masks, has_masks, list_case_masks, read_mask
from jbc.data.read import read_dataset
from jbc.io.lesions import Lesion

FOREGROUND = np.zeros((48, 64), bool)
FOREGROUND[8:24, 16:40] = True
SCAN = np.random.default_rng(0).integers(0, 255, FOREGROUND.shape, np.uint8)


def save_image(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)
    return path


@pytest.mark.parametrize(
    "expected",
    [
        {"b/b (1).png": ["b/b (1)_mask.png", "b/b (1)_mask_1.png"], "b/b (11).png": []},
        {"a_1.png": ["a_1_mask_1.png"], "a_1_1.png": ["a_1_1_Mask.png"]},
        {"images/a.jpg": ["masks/a.png"], "images/b.jpg": ["masks/b_gt.png"]},
        {"images/x/1.png": ["masks/x/1.png"], "images/y/1.png": ["masks/y/1.png"]},
        {"train/img/1.png": ["train/gt/1.png"], "test/img/1.png": ["test/gt/1.png"]},
        {"Images/bus_01-l.png": ["Masks/mask_01-l.png"], "Images/bus_01-r.png": []},
        {"case1.png": ["case1_other1.png", "case1_tumor.png"], "case2.png": ["mask_case2.png"]},
        {"p1/scan.png": ["p1/mask.png"], "p2/scan.png": ["p2/mask.png"]},
    ],
)
def test_pair_masks_matches_common_naming_conventions(expected):
    masks = [Path(mask) for mask_paths in expected.values() for mask in mask_paths]
    pairs = pair_masks([Path(image) for image in expected], masks).masks
    for image, mask_names in expected.items():
        assert [str(mask) for mask in pairs.get(Path(image), [])] == mask_names


def test_pair_masks_rejects_ambiguous_and_mismatched_masks():
    images = [Path(name) for name in ("i/x/1.png", "i/y/1.png", "i/y/2.png", "i/y/benign_3.png")]
    images += [Path("i/y/malignant_4.png")]
    masks = [Path(name) for name in ("m/1.png", "m/x/2.png", "m/y/malignant_3.png")]
    assert pair_masks(images, masks) == ({}, [Path("m/1.png")])


@pytest.mark.parametrize(
    ("suffix", "values"),
    [
        ("png", FOREGROUND),
        ("png", FOREGROUND.astype("u1")),
        ("png", (FOREGROUND[..., None] * (0, 255, 0)).astype("u1")),
        ("png", (FOREGROUND[..., None] * (255, 0, 0, 128)).astype("u1")),
        ("png", (FOREGROUND[..., None] * (0, 0, 0, 255)).astype("u1")),
        ("png", (FOREGROUND[..., None] * (9, 9, 9, 0) + (0, 0, 0, 255)).astype("u1")),
        ("jpg", (FOREGROUND * 120).astype("u1")),
        ("tif", (FOREGROUND * np.where(np.arange(64) < 30, 1, 4000)).astype("u2")),
        ("tif", FOREGROUND.astype("f4")),
    ],
)
def test_read_mask_gives_same_foreground_for_every_encoding(tmp_path, suffix, values):
    assert np.array_equal(
        read_mask([save_image(tmp_path / f"m.{suffix}", values)], SCAN), FOREGROUND
    )


def test_read_mask_crops_to_lesion_box(tmp_path):
    mask = read_mask([save_image(tmp_path / "m.png", FOREGROUND)], Lesion(SCAN, 30, 20, 16))
    assert np.array_equal(mask, FOREGROUND[4:36, 14:46])


def test_read_dataset_pairs_masks_in_parallel_directory(tmp_path):
    for label in ("benign", "malignant"):
        save_image(tmp_path / f"images/{label}/1.png", SCAN)
        save_image(tmp_path / f"masks/{label}/1.png", FOREGROUND)
    dataset = read_dataset(tmp_path, DataOptions())
    assert dataset.cases["label"].tolist() == ["benign", "malignant"]
    assert list_case_masks(dataset) == [
        [tmp_path / f"masks/{label_name}/1.png"] for label_name in dataset.cases["label"]
    ]


def test_drop_unusable_masks_reports_cases_and_keeps_images(tmp_path):
    for name in "abcd":
        save_image(tmp_path / f"{name}.png", SCAN)
    for name, values in {
        "left": FOREGROUND,
        "right": FOREGROUND[:, ::-1],
        "small": FOREGROUND[1:],
    }.items():
        save_image(tmp_path / f"m/{name}.png", values)
    rows = ["a.png,0,m/left.png", "a.png,0,m\\right.png", "b.png,0,m/small.png", "c.png,1,"]
    (tmp_path / "t.csv").write_text("\n".join(["path,label, Mask", *rows, "d.png,1,m/gone.png"]))
    dataset = drop_unusable_masks(read_dataset(tmp_path / "t.csv", DataOptions()))
    assert has_masks(dataset).tolist() == [True, False, False, False]
    assert np.array_equal(
        read_mask(list_case_masks(dataset)[0], SCAN), FOREGROUND | FOREGROUND[:, ::-1]
    )
    for reason, name in (("another size", "b"), ("no mask,", "c"), ("missing", "d")):
        assert any(reason in note and note.endswith(f" {name}.png.") for note in dataset.notes)
    assert not any("not used" in note for note in dataset.notes)


@pytest.mark.parametrize(
    ("image", "mask", "patient_count", "split_count"),
    [
        ("images/{p}{n}.png", "masks/{p}{n}.png", 0, 0),
        ("{p}/{n}.png", "{p}/{n}_mask.png", 4, 0),
        ("images/{p}/{n}.png", "masks/{p}/{n}.png", 4, 0),
        ("{part}/images/{p}{n}.png", "{part}/masks/{p}{n}.png", 0, 2),
    ],
)
def test_masks_task_treats_no_directory_as_class(tmp_path, image, mask, patient_count, split_count):
    for patient, split in zip(["ab", "cd", "ef", "gh"], ["train", "test"] * 2, strict=True):
        for image_name in "xy":
            for name, values in ((image, SCAN), (mask, FOREGROUND)):
                save_image(tmp_path / name.format(p=patient, n=image_name, part=split), values)
    dataset = read_dataset(tmp_path, DataOptions(task="masks"))
    assert has_masks(dataset).sum() == 8 and {*dataset.cases["label"]} == {""}
    assert len({*dataset.cases["patient"]} - {""}) == patient_count
    assert len({*dataset.cases.get("part", ())}) == split_count
