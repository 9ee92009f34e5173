"""Tissue detection, and the selection of tiles from slides and scans."""

import numpy as np
import pytest
from PIL import Image, ImageDraw

from jbc.encoders.tiler import TileOptions, Tiler
from jbc.imaging.foreground import find_tissue
from jbc.io.frames import Frame

PENS = {
    "green": (30, 110, 90),
    "blue": (30, 70, 170),
    "red": (205, 25, 30),
    "black": (35, 35, 40),
}
STAINS = {
    "pale": (238, 224, 234),
    "eosin": (230, 110, 150),
    "lymphocytes": (75, 40, 120),
    "DAB": (130, 80, 50),
    "counterstain": (165, 175, 210),
}


@pytest.mark.parametrize("background", [(255, 255, 255), (240, 239, 241), (236, 230, 214)])
def test_find_tissue_accepts_stains_and_rejects_pen_background_and_shadow(background):
    colours = {**STAINS, **PENS, "shadow": (190, 190, 190), "unscanned": None, "glass": 3 * [255]}
    stripes = [
        np.multiply(colour, background) / 255 if colour else 3 * [255]
        for colour in colours.values()
    ]
    pixels = np.repeat(stripes, 40, axis=0)[None].repeat(40, axis=0)
    foreground = find_tissue(Image.fromarray(np.uint8(pixels.round())))
    stripe_centers = np.s_[20, 20::40]
    assert list(np.compress(foreground.mask[stripe_centers], list(colours))) == list(STAINS)
    assert list(np.compress(foreground.pen_mask[stripe_centers], list(colours))) == list(PENS)


def test_find_tissue_detects_pale_tissue_on_white_background():
    image = Image.new("RGB", (80, 40), "white")
    image.paste(STAINS["pale"], (0, 0, 40, 40))
    assert find_tissue(image).mask[20, [20, 60]].tolist() == [True, False]


@pytest.mark.parametrize(
    ("name", "pen_point", "tissue_point"),
    [("green", (370, 250), (600, 300)), ("red", (90, 250), (380, 150))],
)
def test_find_tissue_separates_real_pen_from_adjacent_tissue(
    real_data, name, pen_point, tissue_point
):
    foreground = find_tissue(Image.open(real_data / f"slides/tcga-{name}-pen.jpg"))
    assert foreground.pen_mask[pen_point[::-1]] and foreground.mask[tissue_point[::-1]]
    assert 0.1 < foreground.pen_mask.mean() < 0.3


def test_tiler_ranks_tiles_by_nuclei_and_excludes_pen():
    image = Image.new("RGB", (4 * 56, 56), STAINS["eosin"])
    draw = ImageDraw.Draw(image)
    for tile, nucleus_count in enumerate((1, 5, 3, 5)):
        for number in range(nucleus_count):
            left = 56 * tile + 10 * number + 4
            draw.ellipse((left, 4, left + 7, 50), STAINS["lymphocytes"])
    draw.rectangle((190, 0, 205, 56), PENS["blue"])

    def select_tile_columns(**options):
        tiler = Tiler(TileOptions(kind="tissue", mpp=1, side=56, **options))
        with tiler.open(Frame(np.asarray(image), mpp=1)) as tiling:
            return (tiling.boxes[:, 0] // 56).tolist()

    assert select_tile_columns(most="ALL") == [1, 2, 0]
    assert select_tile_columns(most="2") == [1, 2]
    assert 3 in select_tile_columns(keep_pen=True)


def test_tiler_covers_breast_and_excludes_background_and_text():
    mammogram = np.zeros((1000, 900), np.uint8)
    mammogram[200:800, 600:], text_region = 40, np.s_[30:90, 30:130]
    annotated = mammogram.copy()
    annotated[text_region] = annotated[-10:] = 255
    with Tiler(TileOptions(kind="scan", long_side=500, side=56)).open(annotated) as tiling:
        covered = np.zeros(mammogram.shape, bool)
        for left, top, right, bottom in tiling.boxes:
            covered[top:bottom, left:right] = True
            assert right - left == 112 and mammogram[top:bottom, left:right].any()
    assert covered[mammogram > 0].mean() > 0.9 and covered[500, 895]
