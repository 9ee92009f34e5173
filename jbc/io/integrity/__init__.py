"""Detect corrupt compressed pixel data that a decoder would fill in without an error."""

from jbc.io.frames import UnreadableImageError
from jbc.io.integrity.jpeg import is_jpeg_corrupt
from jbc.io.integrity.jpeg2000 import is_jpeg2000_corrupt
from jbc.io.integrity.png import is_png_corrupt
from jbc.io.integrity.webp import is_webp_corrupt

CORRUPT_DATA_REASON = "the compressed pixel data is damaged or truncated; copy the file again"
_DETECTOR_BY_SIGNATURE = {
    b"\xff\xd8": is_jpeg_corrupt,
    b"\xff\x4f\xff\x51": is_jpeg2000_corrupt,
    b"\0\0\0\x0cjP  ": is_jpeg2000_corrupt,
    b"\x89PNG": is_png_corrupt,
    b"RIFF": is_webp_corrupt,
}


def require_intact(content: bytes) -> None:
    """Raise `UnreadableImageError` if `content` is corrupt JPEG, JPEG 2000, PNG or WebP data."""
    for signature, is_corrupt in _DETECTOR_BY_SIGNATURE.items():
        if content.startswith(signature) and is_corrupt(content):
            raise UnreadableImageError(CORRUPT_DATA_REASON, code="corrupt_image")
