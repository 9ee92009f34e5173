import numpy as np
import pytest
from PIL import Image
from skimage.draw import disk

from jbc.segmentation.scale import choose_zoom, measure_training_scale, resample_image
from tests.assertions import raises_input_error


def generate_tile(seed, is_dark=True):
    rng, mask = np.random.default_rng(seed), np.zeros((192, 192), bool)
    for center in rng.uniform(0, 192, (24, 2)):
        mask[disk(center, rng.uniform(6, 9), shape=mask.shape)] = True
    pixels = rng.normal(np.where(mask == is_dark, 70, 200)[..., None], 6, (192, 192, 3))
    return pixels.clip(0, 255).astype(np.uint8), mask


@pytest.mark.parametrize("is_dark", [True, False])
def test_choose_zoom_inverts_resizing(is_dark):
    scale = measure_training_scale([generate_tile(seed, is_dark) for seed in range(3)], [0])
    image = Image.fromarray(generate_tile(9, is_dark)[0])
    for factor in (0.25, 0.5, 1, 2):
        resized = image.resize((int(192 * factor),) * 2, Image.Resampling.LANCZOS)
        assert choose_zoom(np.asarray(resized), 0, scale) == 1 / factor
    assert choose_zoom(np.full((64, 64, 3), 240, np.uint8), 0, scale) == 1


def test_choose_zoom_prefers_declared_microns_per_pixel():
    pixels, mask = generate_tile(0)
    scale = measure_training_scale([(pixels, mask)], [0.25])
    assert choose_zoom(pixels, 0.75, scale) == pytest.approx(3)
    assert choose_zoom(pixels, 0.26, scale) == 1


def test_resample_image_rejects_result_beyond_the_pixel_limit():
    with raises_input_error("resampled_image_too_large", "2000×2000"):
        resample_image(np.zeros((2000, 2000, 3), np.uint8), 8)
