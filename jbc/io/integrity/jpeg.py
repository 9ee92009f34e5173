"""Detect corrupt JPEG data by libjpeg's warnings, which Pillow and imagecodecs discard.

libjpeg reports only the first warning, so metadata, which can cause harmless warnings, is removed
before decoding.
"""

import re
from enum import Enum, auto

import numpy as np

from jbc.io.frames import MAX_PIXELS, require_within_limits
from jbc.io.integrity.jpeg_stream import RESTART_MARKER, JpegStream, parse_jpeg

_ZERO_RUN = bytes(32)
# Some cameras leave a few arbitrary bytes before a marker.
_MAX_UNUSED_BYTES = 16
# The coded data itself may end in a few bytes that equal the padding.
_RETAINED_PADDING_BYTES = 4
# Arbitrary data to append to a scan. It omits 0xFF, which would start a marker.
_PROBE_BYTES = bytes(range(0x55, 0xF0, 3))
_UNUSED_BYTES_WARNING = re.compile(r"(\d+) extraneous bytes before marker 0x(\w\w)")
_CORRUPTION_WARNING = re.compile("Corrupt JPEG data|Premature end|Inconsistent progression")


class _Status(Enum):
    """The result of checking the entropy-coded data of a JPEG stream."""

    INTACT = auto()
    CORRUPT = auto()
    UNUSED_DATA = auto()
    """Data remains after the last pixel, so the scan is padded or partly overwritten."""


def is_jpeg_corrupt(
    content: bytes, decoded: np.ndarray | None = None, *, is_slide: bool = False
) -> bool:
    """Return whether the pixel data in `content` is truncated or partly overwritten.

    Args:
        decoded: The decoded pixels, if available, to avoid decoding a lossless or 12-bit stream
            again.
        is_slide: Whether the caller has checked the image size, which may exceed `MAX_PIXELS`.
    """
    stream = parse_jpeg(content)
    if stream is None:
        return True
    if not is_slide:
        require_within_limits(stream.width, stream.height)
    for scan in stream.scans:
        # libjpeg can resynchronise after zeroed bytes without a warning.
        is_suspect = not scan.allows_zero_runs and _ZERO_RUN in scan.data
        if is_suspect and _ZERO_RUN in _strip_padding(scan.data):
            return True
    status = _get_decoder_status(stream) or _infer_status(stream, decoded)
    if status is _Status.UNUSED_DATA:
        stream = stream.replace_last_scan(_strip_padding(stream.scans[-1].data))
        status = _get_decoder_status(stream) or _infer_status(stream, None)
    return status is not _Status.INTACT


def _strip_padding(data: bytes) -> bytes:
    """Return `data` with the trailing run of equal bytes shortened in each restart interval."""
    intervals = []
    for interval in RESTART_MARKER.split(data):
        length = len(interval.rstrip(interval[-1:]))
        is_padded = len(interval) - length > _MAX_UNUSED_BYTES
        intervals.append(interval[: length + _RETAINED_PADDING_BYTES] if is_padded else interval)
    return b"".join(intervals)


def _get_decoder_status(stream: JpegStream) -> _Status | None:
    """Decode `stream` at 1/8 scale, and return the `_Status` that matches libjpeg's warning.

    The result is None if the decoder cannot report on the whole stream.
    """
    from simplejpeg import decode_jpeg

    try:
        decode_jpeg(stream.serialize(), "GRAY", min_height=1, min_width=1, strict=True)
    except ValueError as error:
        unused = _UNUSED_BYTES_WARNING.search(str(error))
        if not unused:
            return _Status.CORRUPT if _CORRUPTION_WARNING.search(str(error)) else None
        if int(unused[1]) > _MAX_UNUSED_BYTES:
            return _Status.UNUSED_DATA
        if unused[2] != "d9":
            return None
    return _Status.INTACT


def _infer_status(stream: JpegStream, decoded: np.ndarray | None) -> _Status:
    """Return the `_Status` of `stream`, inferred by decoding copies with a modified last scan.

    The scan is corrupt if appending bytes changes the pixels. The scan has unused data if
    overwriting the last bytes does not change the pixels.
    """
    from imagecodecs import jpeg8_decode

    data = stream.scans[-1].data
    # libjpeg outputs this pixel value where data is missing.
    fill_value = 2 ** (stream.precision - 1)
    may_be_truncated = decoded is None or (decoded[-1, -1] == fill_value).all()
    if not (may_be_truncated or _ZERO_RUN in data) or stream.width * stream.height > MAX_PIXELS:
        return _Status.INTACT
    colorspace = "RGB" if stream.component_count == 3 else None

    def decode_variant(scan_data: bytes) -> np.ndarray:
        content = stream.replace_last_scan(scan_data).serialize()
        return jpeg8_decode(content, colorspace=colorspace, outcolorspace=colorspace)

    pixels = decode_variant(data)
    if not np.array_equal(pixels, decode_variant(data + _PROBE_BYTES)):
        return _Status.CORRUPT
    if _ZERO_RUN not in data or (pixels[-1, -1] == fill_value).all():
        return _Status.INTACT
    head = data[:-_MAX_UNUSED_BYTES].rstrip(b"\xff")
    is_unchanged = np.array_equal(pixels, decode_variant(head + _PROBE_BYTES))
    return _Status.UNUSED_DATA if is_unchanged else _Status.INTACT
