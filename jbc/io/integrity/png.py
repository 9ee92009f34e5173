"""Verify the checksums of a PNG file's pixel data, which Pillow ignores during decoding."""

import struct
import zlib

_SIGNATURE_BYTES = 8


def is_png_corrupt(content: bytes) -> bool:
    """Return whether a complete IDAT chunk fails its CRC. The decoder reports truncation."""
    offset = _SIGNATURE_BYTES
    while offset + 8 <= len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, offset)
        crc_offset = offset + 8 + length
        if not chunk_type.isalpha() or chunk_type == b"IEND" or crc_offset + 4 > len(content):
            break
        if chunk_type == b"IDAT":
            (expected_crc,) = struct.unpack_from(">I", content, crc_offset)
            if zlib.crc32(memoryview(content)[offset + 4 : crc_offset]) != expected_crc:
                return True
        offset = crc_offset + 4
    return False
