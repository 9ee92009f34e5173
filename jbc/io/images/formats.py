"""Decode PNG, JPEG, JPEG 2000, TIFF, BMP, PGM and WebP files, which are identified by content.

Pillow decodes images of up to 8 bits per channel. Pillow truncates 16-bit colour to the high byte
and does not support many high-bit-depth TIFF variants, so other decoders read those files.
"""

import re
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, JpegImagePlugin

from jbc.io.frames import Provenance, Raster, apply_exif_orientation, require_within_limits
from jbc.io.images import tiff
from jbc.io.integrity import require_intact

PILLOW_FORMATS = ("PNG", "JPEG", "JPEG2000", "TIFF", "BMP", "PPM", "WEBP")
CHECKED_FORMATS = ("PNG", "JPEG", "MPO", "JPEG2000", "WEBP")
"""The formats that need an integrity check, because Pillow may silently decode corrupt data."""
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", *_TIFF_SIGNATURES)
_PNG_BIT_DEPTH_OFFSET = 24
_PNG_SIGNIFICANT_BITS_CHUNK = re.compile(rb"\0\0\0[\x01-\x04]sBIT([\x01-\x0f])")
_MAX_UINT16 = 2**16 - 1


def is_image_file(stream: BinaryIO) -> bool:
    """Return whether `stream` is in one of `PILLOW_FORMATS`.

    A damaged PNG, JPEG or TIFF file also counts, if its signature is intact.
    """
    if _read_prefix(stream).startswith(_SIGNATURES):
        return True
    try:
        Image.open(stream, formats=PILLOW_FORMATS)
    except Image.DecompressionBombError:
        pass
    except (OSError, ValueError):
        return False
    return True


def list_page_numbers(stream: BinaryIO) -> list[int]:
    """Return the 1-based page number of each image in `stream`, reading only the headers."""
    if _read_prefix(stream).startswith(_TIFF_SIGNATURES):
        return tiff.list_image_pages(stream)
    _open_with_pillow(stream)
    return [1]


def read_page(stream: BinaryIO, number: int) -> Image.Image | Raster:
    """Return the decoded page `number` (1-based) of `stream`, with the EXIF orientation applied.

    The result is a Pillow image, or a `Raster` if a decoder other than Pillow is used.
    """
    prefix = _read_prefix(stream)
    if prefix.startswith(_TIFF_SIGNATURES):
        raster = tiff.read_raster(stream, number)
        if raster is not None:
            return raster
    image = _open_with_pillow(stream, number - 1)
    if image.format in CHECKED_FORMATS:
        require_intact_stream(stream)
    if image.format == "PNG" and prefix[_PNG_BIT_DEPTH_OFFSET] == 16:
        return _read_16_bit_png(stream, image)
    if image.format == "PPM":
        raster = _read_unscaled_pnm(stream, image)
        if raster is not None:
            return raster
    ImageOps.exif_transpose(image, in_place=True)
    return image


def require_intact_stream(stream: BinaryIO) -> None:
    """Raise `UnreadableImageError` if the pixel data in `stream` is corrupt.

    The stream position is preserved.
    """
    position = stream.tell()
    stream.seek(0)
    content = stream.read()
    stream.seek(position)
    require_intact(content)


def read_provenance(stream: BinaryIO) -> Provenance:
    """Read the format, pixel mode and compression settings from the header of `stream`."""
    prefix = _read_prefix(stream)
    if prefix.startswith(_TIFF_SIGNATURES):
        return tiff.read_provenance(stream)
    image = _open_with_pillow(stream)
    if tables := getattr(image, "quantization", None):
        codec = f"JPEG {JpegImagePlugin.get_sampling(image)}"
        return Provenance(f"JPEG {image.mode}", codec, float(np.mean(tables[min(tables)])))
    bit_depth = prefix[_PNG_BIT_DEPTH_OFFSET] if image.format == "PNG" else ""
    return Provenance(f"{image.format} {image.mode} {bit_depth}")


def _read_prefix(stream: BinaryIO) -> bytes:
    """Return the first 32 bytes of `stream`, and rewind the stream."""
    stream.seek(0)
    prefix = stream.read(32)
    stream.seek(0)
    return prefix


def _open_with_pillow(stream: BinaryIO, page_index: int = 0) -> ImageFile.ImageFile:
    """Return the undecoded page `page_index` (0-based), after checking the size limits."""
    image = Image.open(stream, formats=PILLOW_FORMATS)
    if page_index:
        image.seek(page_index)
    require_within_limits(*image.size)
    return image


def _read_16_bit_png(stream: BinaryIO, image: ImageFile.ImageFile) -> Raster:
    """Return the PNG in `stream` as a 16-bit raster. `image` supplies the parsed header."""
    from imagecodecs import png_decode

    stream.seek(0)
    content = stream.read()
    values, white_level = png_decode(content), None
    pixel_data_offset = image.tile[0][2]
    if match := _PNG_SIGNIFICANT_BITS_CHUNK.search(content[:pixel_data_offset]):
        # The standard requires such values to be scaled to 16 bits, but some writers omit that.
        bits = match[1][0]
        low_bits = (values % 2 ** (16 - bits)).astype(np.int16)
        is_bit_replicated = np.abs(low_bits - (values >> bits).astype(np.int16)).max() <= 1
        is_scaled = values.max() >= 2**bits or is_bit_replicated or not low_bits.any()
        white_level = _MAX_UINT16 if is_scaled else 2**bits - 1
    # The PNG plugin's override of `getexif` would decode the pixels again.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    return Raster(apply_exif_orientation(values, orientation), white_level)


def _read_unscaled_pnm(stream: BinaryIO, image: ImageFile.ImageFile) -> Raster | None:
    """Return the raster of a PGM or PPM file, or None if Pillow would not rescale the file.

    Pillow rescales each pixel in Python, which takes seconds for a mammogram.
    """
    decoder, _, offset, arguments = image.tile[0]
    if decoder not in ("ppm", "ppm_plain") or not isinstance(arguments, tuple):
        return None
    max_value = arguments[-1]
    if decoder == "ppm_plain":
        return Raster(np.asarray(image), _MAX_UINT16) if 255 < max_value < _MAX_UINT16 else None
    shape = (image.height, image.width, len(image.getbands()))
    dtype = np.dtype(">u2" if max_value > 255 else "u1")
    stream.seek(offset)
    values = np.frombuffer(stream.read(dtype.itemsize * int(np.prod(shape))), dtype)
    return Raster(values.reshape(shape), max_value if max_value < _MAX_UINT16 else None)
