"""Corrupt compressed data is rejected, and intact data decodes to the same pixels as in Pillow."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from jbc.io.images import from_pillow, open_image
from jbc.io.integrity import require_intact
from tests.assertions import raises_input_error

JPEG_OPTIONS = {
    "baseline": {},
    "optimized": {"optimize": True},
    "progressive": {"progressive": True},
    "restart_markers": {"restart_marker_rows": 1},
}
CORRUPTIONS = ["zero_tail", "zero_tail_with_end_marker", "truncated", "zero_block"]


def create_texture(flat_row_count=0):
    noise = np.random.default_rng(0).integers(256, size=(64, 80, 3), dtype=np.uint8)
    pixels = np.array(Image.fromarray(noise).resize((320, 256), Image.Resampling.BICUBIC))
    pixels[len(pixels) - flat_row_count :] = 0
    return Image.fromarray(pixels)


def encode_image(image, image_format="JPEG", **options):
    image.save(stream := io.BytesIO(), image_format, **options)
    return stream.getvalue()


def corrupt_content(content, corruption):
    head, tail = content[: len(content) // 2], content[len(content) // 2 :]
    return {
        "zero_tail": head + bytes(len(tail)),
        "zero_tail_with_end_marker": head + bytes(len(tail) - 2) + tail[-2:],
        "truncated": head + tail[-2:],
        "zero_block": head + bytes(512) + tail[512:],
    }[corruption]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("flat_row_count", [0, 192])
@pytest.mark.parametrize("encoding", JPEG_OPTIONS)
def test_open_image_rejects_corrupt_jpeg(encoding, flat_row_count, corruption, tmp_path):
    content = encode_image(create_texture(flat_row_count), **JPEG_OPTIONS[encoding])
    path = tmp_path / "image.jpg"
    path.write_bytes(corrupt_content(content, corruption))
    for source in (path, path.read_bytes()):
        with raises_input_error("corrupt_image"):
            open_image(source)
    with Image.open(path) as image, raises_input_error("corrupt_image"):
        from_pillow(image)


def test_open_image_rejects_progressive_jpeg_truncated_between_scans():
    content = encode_image(create_texture(), progressive=True)
    with raises_input_error("corrupt_image"):
        open_image(content[: content.rindex(b"\xff\xda")] + b"\xff\xd9")


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
@pytest.mark.parametrize("is_progressive", [False, True])
def test_unused_bytes_do_not_mask_missing_restart_intervals(subsampling, is_progressive):
    image = create_texture().crop((0, 0, 301, 235))
    content = encode_image(
        image, restart_marker_blocks=7, subsampling=subsampling, progressive=is_progressive
    )
    require_intact(content)
    last_marker_offset = max(content.rfind(bytes([0xFF, code])) for code in range(0xD0, 0xD8))
    with raises_input_error("corrupt_image"):
        require_intact(content[:last_marker_offset] + bytes(12) + b"\xff\xd9")


def test_metadata_warning_does_not_mask_truncation():
    content = encode_image(create_texture()).replace(b"JFIF\0\1", b"JFIF\0\3")
    open_image(content)
    with raises_input_error("corrupt_image"):
        open_image(corrupt_content(content, "truncated"))


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("flat_row_count", [0, 192, 256])
@pytest.mark.parametrize("encoding", JPEG_OPTIONS)
def test_open_image_decodes_intact_jpeg_as_pillow_does(encoding, flat_row_count, mode):
    content = encode_image(create_texture(flat_row_count).convert(mode), **JPEG_OPTIONS[encoding])
    expected = Image.open(io.BytesIO(content)).convert("RGB")
    for trailer in (b"", bytes(1000), content[:1000]):
        np.testing.assert_array_equal(open_image(content + trailer), expected)


@pytest.mark.parametrize("padding", [bytes(3), bytes(4096), b"\xff" * 100, b"camera data"])
@pytest.mark.parametrize("encoding", JPEG_OPTIONS)
def test_open_image_accepts_padding_before_markers(encoding, padding):
    content = encode_image(create_texture(), **JPEG_OPTIONS[encoding])
    padded = content[:-2].replace(b"\xff\xdb", padding + b"\xff\xdb", 1) + padding + content[-2:]
    np.testing.assert_array_equal(open_image(padded), Image.open(io.BytesIO(content)))


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("image_format", ["JPEG2000", "WEBP", "PNG"])
def test_open_image_rejects_corruption_in_other_formats(image_format, corruption):
    content = encode_image(create_texture(), image_format)
    with raises_input_error("corrupt_image"):
        open_image(corrupt_content(content, corruption))


@pytest.mark.parametrize("flat_row_count", [0, 240, 256])
@pytest.mark.parametrize("image_format", ["JPEG2000", "WEBP", "PNG"])
def test_open_image_accepts_flat_areas_in_other_formats(image_format, flat_row_count):
    content = encode_image(create_texture(flat_row_count), image_format)
    np.testing.assert_array_equal(open_image(content), Image.open(io.BytesIO(content)))


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("writer", ["tifffile", "pillow_rgb", "pillow_ycbcr"])
def test_open_image_rejects_corrupt_jpeg_segment_in_tiff(writer, corruption):
    if writer == "tifffile":
        stream = io.BytesIO()
        tifffile.imwrite(stream, np.asarray(create_texture()), compression="jpeg", tile=(128, 128))
        content = stream.getvalue()
    else:
        mode = "RGB" if writer == "pillow_rgb" else "YCbCr"
        content = encode_image(create_texture().convert(mode), "TIFF", compression="jpeg")
    open_image(content)
    page = tifffile.TiffFile(io.BytesIO(content)).pages.first
    start, byte_count = page.dataoffsets[1], page.databytecounts[1]
    segment = corrupt_content(content[start : start + byte_count], corruption)
    with raises_input_error("corrupt_image"):
        open_image(content[:start] + segment.ljust(byte_count) + content[start + byte_count :])


@pytest.mark.parametrize("options", [{"lossless": True}, {"level": 90}])
def test_require_intact_checks_12_bit_jpeg(options):
    values = np.asarray(create_texture(64).convert("L"), np.uint16) * 16
    content = imagecodecs.jpeg8_encode(values, bitspersample=12, **options)
    require_intact(content)
    for corruption in CORRUPTIONS[:3]:
        with raises_input_error("corrupt_image"):
            require_intact(corrupt_content(content, corruption))


def test_require_intact_accepts_real_jpeg_files(real_data):
    paths = sorted(real_data.rglob("*.jpg"))[::20]
    assert paths
    for path in paths:
        require_intact(path.read_bytes())
