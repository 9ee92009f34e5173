import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, PngImagePlugin

from jbc.data.discovery import find_images
from jbc.errors import InputError
from jbc.io.frames import Frame
from jbc.io.images import open_image, read_pixels
from tests.assertions import raises_input_error
from tests.inputs import load_images

RNG = np.random.default_rng(0)
GRAY = RNG.integers(0, 256, (20, 30), dtype=np.uint8)
COLOUR = RNG.integers(0, 256, (20, 30, 3), dtype=np.uint8)
EXPECTED = np.dstack([GRAY] * 3)


def scale_to_bit_depth(pixels, bits=16):
    return np.rint(pixels * ((2**bits - 1) / 255)).astype(np.uint16)


def encode_with_pillow(pixels, image_format, mode=None, **options):
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), image_format, **options)
    return file.getvalue()


def encode_tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def encode_pgm(values, max_value):
    magic = 5 if values.ndim == 2 else 6
    return (
        b"P%d\n# made by a test\n30 20\n%d\n" % (magic, max_value) + values.astype(">u2").tobytes()
    )


def encode_png_with_sbit(values, bits):
    chunks = PngImagePlugin.PngInfo()
    chunks.add(b"sBIT", bytes([bits]))
    return encode_with_pillow(values, "PNG", pnginfo=chunks)


def encode_12_bit_tiff(values):
    """Encode `values` as a packed 12-bit TIFF, which none of the dependencies can write."""
    bits = np.unpackbits(values.astype(">u2")[..., None].view(np.uint8), axis=-1)[..., 4:]
    strip = np.packbits(bits).tobytes()
    tags = {256: 30, 257: 20, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 20, 279: len(strip)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + b"\x09\0" + entries + bytes(4)


def decode_rgb(source):
    return np.asarray(open_image(source))


LOSSLESS_ENCODERS = {
    "PGM": lambda pixels: encode_with_pillow(pixels, "PPM"),
    "JPEG 2000": lambda pixels: encode_with_pillow(pixels, "JPEG2000"),
    "BMP": lambda pixels: encode_with_pillow(pixels, "BMP"),
    "LZW TIFF": lambda pixels: encode_with_pillow(pixels, "TIFF", compression="tiff_lzw"),
    "WebP": lambda pixels: encode_with_pillow(pixels, "WEBP", lossless=True),
    "palette": lambda pixels: encode_with_pillow(pixels, "PNG", "P"),
    "palette TIFF": lambda pixels: encode_with_pillow(pixels, "TIFF", "P"),
    "LA": lambda pixels: encode_with_pillow(pixels, "PNG", "LA"),
    "LA TIFF": lambda pixels: encode_with_pillow(pixels, "TIFF", "LA"),
    "RGBA": lambda pixels: encode_with_pillow(pixels, "PNG", "RGBA"),
    "CMYK": lambda pixels: encode_with_pillow(pixels, "TIFF", "CMYK"),
    "times 257": lambda pixels: encode_with_pillow(scale_to_bit_depth(pixels), "PNG"),
    "times 256": lambda pixels: encode_with_pillow(pixels.astype(np.uint16) << 8, "PNG"),
    "8 bits in 16": lambda pixels: encode_with_pillow(pixels.astype(np.uint16), "PNG"),
    "16-bit LA": lambda pixels: imagecodecs.png_encode(
        scale_to_bit_depth(np.dstack([pixels, pixels | 255]))
    ),
    "16-bit PGM": lambda pixels: encode_pgm(scale_to_bit_depth(pixels), 65535),
    "10-bit PGM": lambda pixels: encode_pgm(scale_to_bit_depth(pixels, 10), 1023),
    "plain PGM": lambda pixels: (
        b"P2 30 20 4095 "
        + b" ".join(b"%d" % value for value in scale_to_bit_depth(pixels, 12).flat)
    ),
    "sBIT, shifted": lambda pixels: encode_png_with_sbit(scale_to_bit_depth(pixels, 12) << 4, 12),
    "sBIT, not widened": lambda pixels: encode_png_with_sbit(scale_to_bit_depth(pixels, 10), 10),
    "12-bit TIFF": lambda pixels: encode_12_bit_tiff(scale_to_bit_depth(pixels, 12)),
    "big-endian TIFF": lambda pixels: encode_tiff(scale_to_bit_depth(pixels), byteorder=">"),
    "white is zero": lambda pixels: encode_tiff(
        scale_to_bit_depth(255 - pixels), photometric="miniswhite"
    ),
    "signed": lambda pixels: encode_tiff(pixels.astype(np.int16)),
    "float": lambda pixels: encode_tiff(pixels / np.float32(255)),
    "double": lambda pixels: encode_tiff(pixels / 255),
    "whole floats": lambda pixels: encode_tiff(pixels.astype(np.float32)),
}


@pytest.mark.parametrize("encoding", LOSSLESS_ENCODERS)
def test_open_image_decodes_lossless_encoding_at_any_brightness(encoding):
    for pixels in (GRAY, GRAY // 20):
        np.testing.assert_array_equal(
            decode_rgb(LOSSLESS_ENCODERS[encoding](pixels))[..., 1], pixels
        )


@pytest.mark.parametrize(
    "content",
    [
        encode_with_pillow(COLOUR, "TIFF", "CMYK"),
        encode_with_pillow(COLOUR, "TIFF", "RGBA"),
        imagecodecs.png_encode(scale_to_bit_depth(COLOUR)),
        imagecodecs.png_encode(scale_to_bit_depth(COLOUR, 12)),
        encode_pgm(scale_to_bit_depth(COLOUR), 65535),
        encode_tiff(scale_to_bit_depth(COLOUR, 12), photometric="rgb", tile=(16, 16)),
        encode_tiff(np.moveaxis(COLOUR, -1, 0), photometric="rgb", planarconfig="separate"),
    ],
    ids=lambda content: str(len(content)),
)
def test_open_image_decodes_high_bit_depth_and_non_rgb_colour(content):
    np.testing.assert_array_equal(decode_rgb(content), COLOUR)


@pytest.mark.parametrize(
    "array", [GRAY, GRAY[..., None], EXPECTED, EXPECTED / 255, scale_to_bit_depth(GRAY)]
)
def test_read_pixels_accepts_array_of_any_supported_dtype_and_shape(array):
    np.testing.assert_array_equal(read_pixels(array, GRAY.shape), EXPECTED)


def test_read_pixels_resizes_grayscale_like_rgb():
    np.testing.assert_array_equal(read_pixels(GRAY, (13, 41)), read_pixels(EXPECTED, (13, 41)))


def test_open_image_maps_1_bit_values_to_black_and_white():
    for image_format in ("PNG", "TIFF", "BMP", "PPM"):
        np.testing.assert_array_equal(
            decode_rgb(encode_with_pillow(GRAY > 99, image_format)), 255 * (EXPECTED > 99)
        )


def test_open_image_preserves_order_of_negative_values():
    signed = (scale_to_bit_depth(GRAY).astype(int) - 2**15).astype(np.int16)
    np.testing.assert_array_equal(decode_rgb(encode_tiff(signed)), EXPECTED)


def test_open_image_brightness_is_continuous_across_bit_depths():
    peaks = np.unique(np.geomspace(200, 65535, 600).astype(int))
    gradient = np.linspace(0, 1, 64).reshape(8, 8)
    means = [decode_rgb((gradient * peak).astype(np.uint16)).mean() for peak in peaks]
    assert np.abs(np.diff(np.log(means))).max() < 0.05


def test_open_image_scaling_ignores_hot_pixel():
    pixels_with_outlier = scale_to_bit_depth(GRAY, 12)
    pixels_with_outlier[0, 0] = 65535
    np.testing.assert_array_equal(decode_rgb(pixels_with_outlier)[1:], EXPECTED[1:])


def test_open_image_scales_by_frame_bit_depth():
    dark = scale_to_bit_depth(GRAY, 12)
    np.testing.assert_array_equal(decode_rgb(Frame(dark, bits=16))[..., 0], np.rint(dark / 257))
    np.testing.assert_array_equal(decode_rgb(Frame(dark // 16, bits=12)).max(), 16)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_open_image_applies_exif_orientation_at_every_bit_depth(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    expected_pixels = {
        **{1: GRAY, 2: GRAY[:, ::-1], 3: GRAY[::-1, ::-1], 4: GRAY[::-1], 5: GRAY.T},
        **{6: np.rot90(GRAY, -1), 7: GRAY[::-1, ::-1].T, 8: np.rot90(GRAY)},
    }[orientation]
    for image_format in ("PNG", "TIFF"):
        for values, mode in ((GRAY, None), (GRAY, "P"), (scale_to_bit_depth(GRAY), None)):
            content = encode_with_pillow(values, image_format, mode, exif=exif)
            opened, loaded = (Image.open(io.BytesIO(content)) for _ in range(2))
            loaded.load()
            for source in load_images([content, opened, loaded]).image_refs:
                np.testing.assert_array_equal(decode_rgb(source)[..., 0], expected_pixels)
    jpeg_content = encode_with_pillow(COLOUR, "JPEG", exif=exif)
    (source,) = load_images(Image.open(io.BytesIO(jpeg_content))).image_refs
    np.testing.assert_array_equal(decode_rgb(source), decode_rgb(jpeg_content))


@pytest.mark.parametrize("encoding", sorted(set(LOSSLESS_ENCODERS) - {"double"}))
def test_pillow_image_decodes_like_its_file(encoding):
    image = Image.open(io.BytesIO(LOSSLESS_ENCODERS[encoding](GRAY // 3)))
    np.testing.assert_array_equal(decode_rgb(load_images(image).image_refs[0]), EXPECTED // 3)


def test_pillow_image_keeps_edits_and_is_rejected_if_truncated():
    image = Image.open(io.BytesIO(encode_with_pillow(GRAY, "PNG")))
    image.paste(7, (0, 0, 30, 20))
    assert (decode_rgb(load_images(image).image_refs[0]) == 7).all()
    with raises_input_error("corrupt_image"):
        load_images(Image.open(io.BytesIO(encode_with_pillow(np.tile(GRAY, 9), "JPEG")[:900])))


@pytest.mark.parametrize(("pixels", "background"), [(COLOUR, 255), (EXPECTED, 0)])
def test_open_image_composites_transparency_over_background(pixels, background):
    alpha = np.where(GRAY > 99, 255, 0).astype(np.uint8)
    expected = np.where(alpha[..., None], pixels, background)
    for layers in (np.dstack([pixels, alpha]), scale_to_bit_depth(np.dstack([pixels, alpha]))):
        np.testing.assert_array_equal(decode_rgb(imagecodecs.png_encode(layers)), expected)
    np.testing.assert_array_equal(decode_rgb(np.dstack([pixels, 0 * alpha])), pixels)


def test_tiff_pages_are_cases_except_thumbnails(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "stack.tif") as file:
        for page in (GRAY, GRAY[::4, ::4], 255 - GRAY):
            file.write(page)
    dataset = load_images([path, path.read_bytes()])
    names, sources = dataset.cases, dataset.image_refs
    assert list(names["id"]) == [f"{path}#1", f"{path}#3", "2#1", "2#3"]
    for source, expected in zip(sources, [EXPECTED, 255 - EXPECTED] * 2, strict=True):
        np.testing.assert_array_equal(decode_rgb(source), expected)
    with raises_input_error("multiple_frames", 2):
        open_image(path)


@pytest.mark.parametrize(
    ("image_format", "axes"),
    [
        ("ome", "CZYX"),
        ("ome", "ZCYX"),
        ("imagej", "ZCYX"),
        *(("shaped", axes) for axes in ("CTYX", "ZYXC")),
    ],
)
def test_tiff_stack_is_decoded_by_declared_axes(tmp_path, image_format, axes):
    stack = np.stack([COLOUR, COLOUR // 2])
    for channels in (3, 2):
        order = ["ZYXC".index(axis) for axis in axes.replace("T", "Z")]
        options = {image_format: True, "photometric": "minisblack", "metadata": {"axes": axes}}
        content = encode_tiff(scale_to_bit_depth(stack[..., :channels]).transpose(order), **options)
        (path := tmp_path / f"{channels}.tif").write_bytes(content)
        expected = stack * (np.arange(3) < channels)
        for file in (path, content):
            dataset = load_images(file)
            _, sources = dataset.cases, dataset.image_refs
            np.testing.assert_array_equal([decode_rgb(source) for source in sources], expected)


def test_open_image_rejects_five_channels_and_skips_slide_label():
    with raises_input_error("too_many_channels", 5):
        open_image(encode_tiff(np.stack([GRAY] * 5), ome=True, metadata={"axes": "CYX"}))
    with tifffile.TiffWriter(file := io.BytesIO(), ome=True) as writer:
        writer.write(255 - COLOUR, metadata={"Name": "Label"})
        writer.write(COLOUR, metadata={"Name": "Slide"})
    np.testing.assert_array_equal(decode_rgb(file.getvalue()), COLOUR)


@pytest.mark.parametrize(
    "content",
    [
        *(
            encode_with_pillow(COLOUR, image_format)
            for image_format in ("PNG", "JPEG", "TIFF", "BMP", "PPM", "WEBP")
        ),
        *(
            LOSSLESS_ENCODERS[encoding](GRAY)
            for encoding in ("times 257", "10-bit PGM", "float", "LZW TIFF")
        ),
        encode_tiff(np.stack([GRAY] * 5), photometric="minisblack"),
    ],
    ids=lambda content: str(len(content)),
)
def test_truncated_file_error_includes_file_name(tmp_path, content):
    for length in (0, 9, len(content) // 3, len(content) * 3 // 4):
        (path := tmp_path / "cut.png").write_bytes(content[:length])
        with pytest.raises(InputError, match=r"cut\.png"):
            for source in load_images(path).image_refs:
                open_image(source)


def test_read_pixels_rejects_floats_outside_unit_range():
    for source in (
        GRAY.astype(float),
        encode_tiff(GRAY / 7),
        encode_tiff(np.where(GRAY > 9, 0.5, np.nan)),
    ):
        with raises_input_error("float_pixels_out_of_range", "[0, 1]"):
            read_pixels(source, GRAY.shape)


def test_image_format_is_detected_by_content(tmp_path):
    png = encode_with_pillow(GRAY, "PNG")
    image_files = {
        "a": png,
        "b.jpg": png,
        "c.dat": encode_with_pillow(GRAY, "BMP"),
        "cut": png[:20],
        "e.png": b"",
    }
    other_files = dict.fromkeys([".a.png", "__MACOSX/a.png", "a_mask.png", "Thumbs.db"], png)
    other_files |= {"notes.txt": b"BMI and P1 values", "z.gz": zlib.compress(png)}
    (tmp_path / "__MACOSX").mkdir()
    for name, content in (image_files | other_files).items():
        (tmp_path / name).write_bytes(content)
    assert [path.name for path in find_images(tmp_path)] == list(image_files)
    np.testing.assert_array_equal(decode_rgb(tmp_path / "b.jpg"), EXPECTED)
