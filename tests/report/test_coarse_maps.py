"""The figures of a withheld image cannot reproduce the text that it may contain."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

from jbc.config.tiles import TileOptions
from jbc.data.dataset import DataOptions
from jbc.data.demo import draw_slide, read_demo
from jbc.encoders.tiler import Tiler
from jbc.report.coarse_maps import coarsen_heatmap, draw_coarse_prediction, draw_coarse_tissue
from jbc.report.withholding import can_contain_identifying_text

SIZE = 256


def render_text_mask():
    mask = Image.new("1", (SIZE, SIZE))
    ImageDraw.Draw(mask).text((4, 80), "A. Okafor", 1, ImageFont.load_default(56), stroke_width=1)
    return np.asarray(mask)


def rotate_each_cell(values):
    """Rotate each cell of an 8×8 grid by 180°, which destroys letters and preserves its sum."""
    cells = values.reshape(8, SIZE // 8, 8, SIZE // 8)
    return cells[:, ::-1, :, ::-1].reshape(SIZE, SIZE)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "bmp", "webp"])
def test_stained_image_without_a_header_is_withheld(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    draw_slide(np.random.default_rng(0), True)[0].save(path)
    assert can_contain_identifying_text(path)


def test_demo_image_is_shown_but_its_copy_is_withheld(tmp_path):
    image = read_demo(DataOptions()).files[0]
    (tmp_path / "copy.png").write_bytes(image.read_bytes())
    assert not can_contain_identifying_text(image)
    assert can_contain_identifying_text(tmp_path / "copy.png")


def test_coarse_maps_do_not_depend_on_letter_shapes():
    text = render_text_mask()
    scrambled = rotate_each_cell(text)
    assert np.mean(text != scrambled) > text.mean() / 2
    heatmaps = [coarsen_heatmap(3.0 * mask - 1, (640, 640)) for mask in (text, scrambled)]
    assert np.ptp(heatmaps[0]) > 0.5
    np.testing.assert_allclose(*heatmaps, atol=1e-5)
    predictions = [draw_coarse_prediction(mask, np.zeros_like(mask)) for mask in (text, scrambled)]
    assert np.ptp(predictions[0][..., 1]) > 30
    np.testing.assert_allclose(*np.array(predictions, int), atol=1)


def test_coarse_tissue_map_locates_tissue_and_ignores_letter_shapes():
    pixels = np.full((SIZE, SIZE, 3), 250, np.uint8)
    pixels[:, : SIZE // 2] = 200, 110, 180
    with Tiler(TileOptions(kind="tissue", mpp=1, side=56), default_mpp=1).open(pixels) as tiling:
        images = []
        for pen_mask in (render_text_mask(), rotate_each_cell(render_text_mask())):
            foreground = SimpleNamespace(mask=tiling.foreground.mask & ~pen_mask, pen_mask=pen_mask)
            images.append(np.asarray(draw_coarse_tissue(tiling._replace(foreground=foreground))))
    assert np.mean(np.abs(images[0].astype(int) - images[1]) > 16) < 1e-3
    assert images[0][8, 8, 1] < 140 and images[0][8, -8, 1] > 240
