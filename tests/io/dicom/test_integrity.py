"""A corrupt JPEG frame is rejected even if its end-of-image marker is intact."""

import imagecodecs
import numpy as np
import pytest
from pydicom import uid

from jbc.io.images import open_image
from tests.assertions import raises_input_error
from tests.dicom_files import encode_dicom


@pytest.mark.parametrize(
    ("syntax", "bit_count"),
    [
        (uid.JPEGBaseline8Bit, 8),
        (uid.JPEGExtended12Bit, 12),
        (uid.JPEGLosslessSV1, 16),
        (uid.JPEG2000Lossless, 16),
    ],
)
def test_open_image_rejects_corrupt_frame(syntax, bit_count):
    dtype = np.uint8 if bit_count == 8 else np.uint16
    values = np.random.default_rng(0).integers(2 ** min(bit_count, 12), size=(96, 128), dtype=dtype)
    values[:, :48] = 0
    if syntax == uid.JPEG2000Lossless:
        frame = imagecodecs.jpeg2k_encode(values, codecformat="j2k")
    else:
        is_lossless = syntax == uid.JPEGLosslessSV1
        frame = imagecodecs.jpeg8_encode(values, lossless=is_lossless, bitspersample=bit_count)

    def open_frame(content):
        return open_image(encode_dicom(values, bits=bit_count, syntax=syntax, encoded=[content]))

    assert open_frame(frame).size == (128, 96)
    head = frame[: len(frame) // 2]
    for content in (head, head.ljust(len(frame) - 2, b"\0")):
        with raises_input_error("corrupt_image"):
            open_frame(content + b"\xff\xd9")
