"""A pydicom decoding plugin that uses imagecodecs.

The only bundled plugin that reads both JPEG Lossless and 12-bit JPEG is licensed under the GPL, and
no bundled plugin checks the size of a frame before decoding.
"""

import struct
from collections.abc import Iterator
from functools import cache

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

from jbc.io.frames import UnreadableImageError
from jbc.io.integrity.jpeg import is_jpeg_corrupt
from jbc.io.integrity.jpeg2000 import is_jpeg2000_corrupt

_JPEG = (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1)
_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
_JPEG_2000 = (
    uid.JPEG2000Lossless,
    uid.JPEG2000,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
    uid.HTJ2K,
)
_START_OF_FRAME = {0xC0, 0xC1, 0xC2, 0xC3, 0xF7}
_ADOBE_MARKER = 0xEE
_END_OF_IMAGE = b"\xff\xd9"


@cache
def get_decoder(syntax: uid.UID) -> Decoder:
    """Return a decoder for the transfer `syntax`.

    The decoder is a private instance, so that the plugin does not affect other users of pydicom.
    """
    if syntax not in uid.UncompressedTransferSyntaxes and not is_available(syntax):
        name = syntax.name if syntax.type == "Transfer Syntax" else "private"
        raise UnreadableImageError(
            f"the DICOM transfer syntax ({name}) is not supported; export the file uncompressed",
            code="unsupported_transfer_syntax",
        )
    decoder = Decoder(syntax)
    if is_available(syntax):
        decoder.add_plugin("imagecodecs", (__name__, "decode"))
    return decoder


def is_available(syntax: str) -> bool:
    """Return whether the plugin decodes `syntax`. pydicom requires a function of this name."""
    return syntax in (uid.RLELossless, *_JPEG, *_JPEG_LS, *_JPEG_2000)


def decode(content: bytes, runner: DecodeRunner) -> bytes:
    """Return the pixel bytes of the compressed frame `content`, and set the layout in `runner`."""
    syntax, shape = runner.transfer_syntax, (runner.rows, runner.columns, runner.samples_per_pixel)
    if syntax == uid.RLELossless:
        runner.set_option("planar_configuration", 1)
        return _decode_rle(content, shape, runner.bits_allocated // 8)
    # libjpeg would fill the missing part of a truncated frame with gray.
    if _END_OF_IMAGE not in content.rstrip(b"\0")[-64:]:
        raise ValueError(
            f"The {len(content):,}-byte frame is truncated: the end-of-image marker is missing."
        )
    encoded_shape = (
        _read_jpeg_2000_shape(content) if syntax in _JPEG_2000 else _read_jpeg_shape(content)
    )
    if encoded_shape != shape:
        raise ValueError(f"The frame has the shape {encoded_shape}, but the header has {shape}.")
    if syntax in _JPEG:
        # The stored colour space is kept, because pydicom converts it after checking for a JFIF
        # marker and for components named RGB.
        if runner.photometric_interpretation == "RGB" and _is_ycbcr(content):
            runner.set_option("photometric_interpretation", "YBR_FULL")
        colorspace = "RGB" if shape[-1] == 3 else None
        values = imagecodecs.jpeg8_decode(content, colorspace=colorspace, outcolorspace=colorspace)
        if is_jpeg_corrupt(content, values):
            raise ValueError(f"The frame's JPEG data ({len(content):,} bytes) is corrupt.")
    elif syntax in _JPEG_LS:
        values = imagecodecs.jpegls_decode(content)
    else:
        if is_jpeg2000_corrupt(content):
            raise ValueError(f"The frame's JPEG 2000 data ({len(content):,} bytes) is corrupt.")
        values = imagecodecs.jpeg2k_decode(content)
        if runner.photometric_interpretation in ("YBR_ICT", "YBR_RCT"):
            runner.set_option("photometric_interpretation", "RGB")
    runner.set_option("planar_configuration", int(values.ndim == 3 and values.shape != shape))
    return values.astype(runner.pixel_dtype, copy=False).tobytes()


def _decode_rle(content: bytes, shape: tuple[int, int, int], bytes_per_sample: int) -> bytes:
    """Decode an RLE frame of `shape` (rows, columns, channels) to planar little-endian bytes.

    The frame has one PackBits segment for each byte of each channel, most significant first.
    """
    segment_count, *offsets = struct.unpack_from("<16I", content)
    if segment_count != shape[-1] * bytes_per_sample:
        raise ValueError(
            f"Expected {shape[-1] * bytes_per_sample} RLE segments, but found {segment_count}."
        )
    pixel_count = shape[0] * shape[1]
    planes = np.empty((shape[-1], pixel_count, bytes_per_sample), np.uint8)
    for index, start in enumerate(offsets[:segment_count]):
        end = offsets[index + 1] if index + 1 < segment_count else len(content)
        # The buffer is oversized: the last run may overflow, and segments are padded to even
        # lengths.
        plane = imagecodecs.packbits_decode(content[start:end], out=pixel_count + 256)
        planes[index // bytes_per_sample, :, -1 - index % bytes_per_sample] = np.frombuffer(
            plane, np.uint8, pixel_count
        )
    return planes.tobytes()


def _iterate_jpeg_segments(content: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the marker and payload of each JPEG segment, up to and including the frame header."""
    offset, marker = 2, 0
    while marker not in _START_OF_FRAME:
        marker = content[offset + 1]
        end = offset + (
            1 if marker == 0xFF else 2 + int.from_bytes(content[offset + 2 : offset + 4])
        )
        yield marker, content[offset + 4 : end]
        offset = end


def _read_jpeg_shape(content: bytes) -> tuple[int, ...]:
    """Return the rows, columns and component count from the JPEG frame header."""
    *_, (_, frame) = _iterate_jpeg_segments(content)
    return struct.unpack_from(">HHB", frame, 1)


def _is_ycbcr(content: bytes) -> bool:
    """Return whether the JPEG stream `content` is encoded as YCbCr.

    Many writers convert to YCbCr but declare RGB in the DICOM header. Slide scanners do store RGB.
    """
    *segments, (_, frame) = _iterate_jpeg_segments(content)
    for marker, segment in segments:
        if marker == _ADOBE_MARKER and segment.startswith(b"Adobe") and len(segment) >= 12:
            return segment[11] == 1
    component_ids, samplings, tables = frame[6::3], frame[7::3], frame[8::3]
    # Only chroma is sampled or quantised more coarsely than the first component.
    return component_ids.upper() != b"RGB" and (len(set(samplings)) > 1 or tables == b"\0\1\1")


def _read_jpeg_2000_shape(content: bytes) -> tuple[int, ...]:
    """Return the rows, columns and component count from the JPEG 2000 SIZ segment."""
    offset = content.index(b"\xff\x4f\xff\x51")
    right, bottom, left, top, channel_count = struct.unpack_from(">4I16xH", content, offset + 8)
    return bottom - top, right - left, channel_count
