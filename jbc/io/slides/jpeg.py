"""Read a slide stored as one JPEG file, using libjpeg's decoding scales as pyramid levels."""

import io
import math
import struct
import threading
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image
from PIL.JpegImagePlugin import JpegImageFile

from jbc.io.frames import (
    MAX_PIXELS,
    File,
    Provenance,
    UnreadableImageError,
    apply_exif_orientation,
    open_file,
)
from jbc.io.integrity import CORRUPT_DATA_REASON
from jbc.io.integrity.jpeg import is_jpeg_corrupt
from jbc.io.slides.pyramid import Pyramid
from jbc.runtime.cache import allocate_scratch_array

MAX_DECODED_PIXELS = 300_000_000
"""The maximum pixel count of a decoded level.

The limit also applies to the full size of a progressive file, because libjpeg stores all DCT
coefficients of such a file in memory at any scale.
"""
_START_OF_FRAME_MARKERS = (b"\xc0", b"\xc1", b"\xc2")
# The maximum size of the segments between the frame header and the first scan.
_MAX_TABLE_BYTES = 2**20
# One file at a time is decoded, so that peak memory does not grow with the thread count.
_DECODING_LOCK = threading.Lock()


def is_jpeg_slide(stream: BinaryIO) -> bool:
    """Return whether `stream` is a JPEG file of more than `MAX_PIXELS` pixels."""
    return math.prod(_read_size(stream)) > MAX_PIXELS


def read_jpeg_metadata(stream: BinaryIO) -> Image.Image:
    """Return a Pillow image with the header metadata of the JPEG `stream`, and a size of 1×1.

    The size is overwritten, because Pillow rejects an image as large as a slide.
    """
    _read_size(stream)
    size_end = stream.tell()
    stream.seek(0)
    headers = bytearray(stream.read(size_end + _MAX_TABLE_BYTES))
    headers[size_end - 4 : size_end] = struct.pack(">HH", 1, 1)
    return JpegImageFile(io.BytesIO(headers))


def _read_size(stream: BinaryIO) -> tuple[int, int]:
    """Return the width and height of the JPEG `stream`, or zeros for another format.

    The stream is left positioned after the size fields of the frame header.
    """
    stream.seek(0)
    if stream.read(2) != b"\xff\xd8":
        return 0, 0
    while stream.read(1) == b"\xff":
        marker = stream.read(1)
        if marker in _START_OF_FRAME_MARKERS:
            height, width = struct.unpack(">3xHH", stream.read(7))
            return width, height
        # A marker may follow any number of 0xFF fill bytes.
        offset = -1 if marker == b"\xff" else max(int.from_bytes(stream.read(2)) - 2, 0)
        stream.seek(offset, io.SEEK_CUR)
    return 0, 0


class JpegSlide(Pyramid):
    """A JPEG slide. Each level is decoded on first use, and large levels are memory-mapped."""

    downsamples = (1, 2, 4, 8)

    def __init__(self, file: File) -> None:
        with open_file(file) as stream:
            (width, height), metadata = _read_size(stream), read_jpeg_metadata(stream)
        self._file, self._stored_size = file, (width, height)
        self._orientation = metadata.getexif().get(ExifTags.Base.Orientation, 1)
        self._levels: dict[int, np.ndarray] = {}
        pixel_count = width * height
        if metadata.info.get("progressive") and pixel_count > MAX_DECODED_PIXELS:
            raise UnreadableImageError(
                f"the progressive JPEG of {width}×{height} pixels exceeds the limit of "
                f"{MAX_DECODED_PIXELS:,} pixels; convert the file to a baseline JPEG or a tiled "
                "TIFF",
                code="jpeg_slide_too_large",
            )
        self.min_downsample = next(
            factor for factor in self.downsamples if pixel_count <= MAX_DECODED_PIXELS * factor**2
        )
        if self._orientation in (5, 6, 7, 8):
            width, height = height, width
        self.bounds, self.provenance = (0, 0, width, height), Provenance("JPEG slide", "JPEG")

    def read(self, level: int, left: int, top: int, width: int, height: int) -> Image.Image:
        if level not in self._levels:
            with _DECODING_LOCK:
                if level not in self._levels:
                    self._levels[level] = self._decode_level(level)
        image = Image.new("RGB", (width, height), "white")
        image.paste(Image.fromarray(self._levels[level][top : top + height, left : left + width]))
        return image

    def is_damaged_at(self, left: int, top: int) -> bool:
        """Return False, because the whole file is checked when its first level is decoded."""
        return False

    def close(self) -> None:
        self._levels.clear()

    def _decode_level(self, level: int) -> np.ndarray:
        """Decode `level` to uint8 [H, W, 3] in display orientation."""
        from simplejpeg import decode_jpeg

        downsample = self.downsamples[level]
        if downsample < self.min_downsample:
            raise UnreadableImageError(
                f"the level at 1/{downsample:g} scale exceeds the decoding limit of "
                f"{MAX_DECODED_PIXELS:,} pixels for a JPEG slide; convert the file to a tiled "
                "TIFF, or train with a larger tiles.mpp or a smaller tiles.long_side",
                code="jpeg_slide_too_large",
            )
        with open_file(self._file) as stream:
            content = stream.read()
        if not self._levels and is_jpeg_corrupt(content, is_slide=True):
            raise UnreadableImageError(CORRUPT_DATA_REASON, code="corrupt_image")
        width, height = (math.ceil(size / downsample) for size in self._stored_size)
        # The pixels of an upload must not be written to disk.
        allocate = np.empty if isinstance(self._file, bytes) else allocate_scratch_array
        buffer = allocate((height, width, 3), np.dtype(np.uint8))
        try:
            pixels = decode_jpeg(
                content, min_height=height, min_width=width, buffer=buffer, strict=False
            )
        except ValueError:
            raise UnreadableImageError(
                f"the JPEG encoding is not supported: libjpeg cannot decode the level of "
                f"{width}×{height} pixels to 8-bit RGB; convert the file to a tiled TIFF",
                code="unsupported_pixel_format",
            ) from None
        return apply_exif_orientation(pixels, self._orientation)
