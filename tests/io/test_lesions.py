import numpy as np
from PIL import Image

from jbc.io.images import open_image
from jbc.io.lesions import Lesion
from tests.assertions import raises_input_error

SOURCE_IMAGE = np.zeros((128, 160), np.uint8)


def test_open_image_rejects_lesion_outside_source_image(tmp_path):
    path = tmp_path / "mdb002.png"
    Image.fromarray(SOURCE_IMAGE).save(path)
    with raises_input_error("lesion_outside_image", "mdb002.png", "160×128"):
        open_image(Lesion(path, 10, 128, 5))


def test_open_image_limits_lesion_crop_to_source_image():
    assert open_image(Lesion(SOURCE_IMAGE, 10, 10, 500)).size == (128, 128)
