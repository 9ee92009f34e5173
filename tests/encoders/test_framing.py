"""`Framing` resizes and pads an image to a model's input size."""

import numpy as np
import pytest
from PIL import Image

from jbc.encoders.framing import Framing


@pytest.mark.parametrize("shape", [(40, 120), (120, 40), (64, 96)])
def test_keep_aspect_preserves_disc_and_frame_box_locates_it(shape):
    rows, columns = np.indices(shape) + 0.5
    disc = np.hypot(rows - shape[0] / 2, columns - shape[1] / 2) < 15
    image, framing = Image.fromarray(255 * disc.astype(np.uint8)), Framing((64, 96), True)
    framed = framing.frame_image(image)
    assert framed.shape == (64, 96, 3)
    top, left, bottom, right = box = framing.compute_frame_box(image)
    row, column = np.rint(-box[:2] / (box[2:] - box[:2]) * (64, 96)).astype(int)
    framed_disc = framed[row : 64 - row, column : 96 - column, 0] > 127
    assert framed_disc.any(0).sum() == pytest.approx(framed_disc.any(1).sum(), abs=1)
    assert framed_disc.mean() == pytest.approx(disc.mean(), rel=0.1)
    assert (
        framed_disc.shape[0] * (bottom - top),
        framed_disc.shape[1] * (right - left),
    ) == pytest.approx((64, 96), rel=0.05)


def test_frame_image_stretches_without_keep_aspect():
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(20, 50, 3), dtype=np.uint8)
    )
    stretched = image.resize((32, 32), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(Framing((32, 32)).frame_image(image), stretched)


def test_read_unpadded_equals_frame_without_padding():
    pixels = np.random.default_rng(0).integers(256, size=(20, 60, 3), dtype=np.uint8)
    framing = Framing((30, 30), keep_aspect=True)
    assert np.array_equal(framing.read_unpadded(pixels), framing.read(pixels)[10:20])
