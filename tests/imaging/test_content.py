"""Detection of synthetic borders and fills, and the absence of false positives."""

from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageOps

from jbc.config.tiles import TileOptions
from jbc.encoders.tiler import Tiler
from jbc.imaging.content import (
    crop_to_content,
    erase_fills,
    extract_content,
    pad_to_source,
    segment_content,
)
from jbc.imaging.nuclei import segment_nuclei_by_stain
from jbc.imaging.tissue import select_nuclei_tiles
from tests.imaging import annotations
from tests.imaging.annotations import compress_jpeg, make_mammogram, make_tissue, make_ultrasound

COLORS = ["black", "white", "gray", "navy", "red"]
WIDTHS = [(3, 3, 3, 3), (20, 20, 20, 20), (0, 37, 0, 37), (11, 0, 0, 0), (5, 9, 0, 30)]
FILLS = {
    "field_stop": annotations.paint_field_stop,
    "black_corners": partial(annotations.paint_corners, color="black"),
    "white_corners": partial(annotations.paint_corners, color="white"),
    "black_rectangle": partial(annotations.paint_rectangle, color="black"),
    "green_rectangle": partial(annotations.paint_rectangle, color="green"),
    "black_bar": partial(annotations.paint_scale_bar, color="black"),
    "yellow_bar": partial(annotations.paint_scale_bar, color="yellow", caption=""),
}


@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize("color", COLORS)
def test_extract_content_recovers_tissue_inside_border(color, widths):
    tissue = make_tissue()
    framed = ImageOps.expand(tissue, widths, color)
    np.testing.assert_array_equal(extract_content(framed).image, tissue)
    expected_box = np.array([*widths[:2], widths[0] + tissue.width, widths[1] + tissue.height])
    np.testing.assert_allclose(extract_content(compress_jpeg(framed)).box, expected_box, atol=3)


def test_extract_content_removes_nested_borders():
    tissue = make_tissue()
    framed = ImageOps.expand(ImageOps.expand(tissue, 4, "black"), 15, "white")
    np.testing.assert_array_equal(extract_content(framed).image, tissue)


@pytest.mark.parametrize("color", COLORS)
@pytest.mark.parametrize("make_scan", [make_ultrasound, make_mammogram])
def test_extract_content_recovers_scan_inside_frame(make_scan, color):
    scan = make_scan().convert("RGB")
    np.testing.assert_array_equal(extract_content(ImageOps.expand(scan, 12, color)).image, scan)


def make_fragment_on_glass(glass_color):
    image = Image.new("RGB", (320, 320), glass_color)
    rows, columns = np.indices((192, 192))
    image.paste(make_tissue(), (40, 70), Image.fromarray(np.hypot(rows - 96, columns - 96) < 90))
    return image


@pytest.mark.parametrize(
    "image",
    [
        make_tissue(),
        compress_jpeg(make_tissue(1, grade=1.0), 40),
        make_ultrasound(),
        ImageOps.colorize(make_ultrasound(), "black", "white", (150, 160, 180), midpoint=100),
        make_mammogram(),
        ImageOps.expand(make_mammogram(), (30, 0, 30, 0)),
        make_fragment_on_glass("white"),
        make_fragment_on_glass((236, 232, 238)),
        Image.new("RGB", (64, 64)),
        Image.new("RGB", (64, 64), "purple"),
        Image.new("L", (1, 300)),
    ],
)
def test_extract_content_keeps_glass_air_and_blank_images(image):
    assert extract_content(image).image is image


@pytest.mark.parametrize("quality", [None, 85])
@pytest.mark.parametrize("fill", FILLS)
def test_erase_fills_replaces_fill_and_keeps_tissue(fill, quality):
    tissue = make_tissue(size_px=256)
    painted = FILLS[fill](tissue)
    is_painted = np.abs(np.asarray(painted, int) - tissue).max(-1) > 40
    painted = compress_jpeg(painted, quality) if quality else painted
    is_replaced = np.any(np.asarray(erase_fills(painted)[0]) != painted, axis=-1)
    assert is_replaced[is_painted].mean() > 0.9
    assert is_replaced[~is_painted].mean() < 0.06


def test_extract_content_inpaints_white_scale_bar_on_scan():
    scan = make_ultrasound()
    content = extract_content(annotations.paint_scale_bar(scan, "white", caption=""))
    np.testing.assert_array_equal(content.image, scan)


def test_nuclei_tiles_avoid_inpainted_pixels():
    fill_mask = np.zeros((224, 224), bool)
    fill_mask[:, :112] = True
    pixels = np.hstack([np.asarray(make_tissue(0, 224, grade))[:, :112] for grade in (2, -1)])
    assert select_nuclei_tiles(pixels, 1, 56, 0.2, 1).boxes[0, 1] < 0.5
    assert select_nuclei_tiles(pixels, 1, 56, 0.2, 1, fill_mask).boxes[0, 1] >= 0.5


def test_tiler_shifts_same_tiles_by_border_width():
    tissue = make_tissue(size_px=256)
    tiler = Tiler(TileOptions(kind="tissue", mpp=0.84, side=56), remove_borders=True)
    framed = ImageOps.expand(tissue, (30, 9, 30, 0), "navy")
    with tiler.open(np.asarray(tissue)) as expected, tiler.open(np.asarray(framed)) as actual:
        assert actual.mpp == expected.mpp
        np.testing.assert_array_equal(actual.boxes - (30, 9, 30, 9), expected.boxes)


def test_segment_content_marks_same_nuclei_inside_frame():
    tissue = make_tissue()
    framed = np.asarray(ImageOps.expand(tissue, (7, 20, 3, 0), "black"))
    expected = np.pad(segment_nuclei_by_stain(np.asarray(tissue)), [(20, 0), (7, 3)])
    np.testing.assert_array_equal(segment_content(segment_nuclei_by_stain, framed, True), expected)


def test_pad_to_source_inverts_crop_to_content():
    mask = np.zeros((100, 200), np.float32)
    mask[40:60, 120:150] = 1
    relative_box = np.array([0.2, 0.25, 1.0, 0.9])
    padded = pad_to_source(crop_to_content(mask, relative_box), relative_box)
    np.testing.assert_array_equal(padded[2::4, 2::4] > 0.5, mask > 0.5)


@pytest.mark.parametrize("pattern", ["breakhis/*/*.jpg", "bach/*/*.jpg", "cdd-cesm/images/*.jpg"])
def test_extract_content_keeps_real_images(real_data, pattern):
    paths = sorted(real_data.glob(pattern))[::40]
    assert paths
    for path in paths:
        with Image.open(path) as image:
            assert extract_content(image).image is image, path.name
