"""Detect WebP data that is partly overwritten with zeros.

Zeroed data decodes without error to flat pixels, and the decoder then does not read the last bytes
of the stream.
"""

import struct

_HEADER_BYTES = 12
_ZERO_RUN = bytes(32)
# An encoder flushes only a few bytes that the decoder does not read.
_TRUNCATED_BYTES = 32


def is_webp_corrupt(content: bytes) -> bool:
    """Return whether `content` has a run of zeros and still decodes after the end is truncated."""
    offset = _HEADER_BYTES
    while offset + 8 <= len(content):
        chunk_type, length = struct.unpack_from("<4sI", content, offset)
        if chunk_type in (b"VP8 ", b"VP8L"):
            bitstream = content[offset + 8 : offset + 8 + length]
            return _ZERO_RUN in bitstream and _is_decodable(
                chunk_type, bitstream[: length - length % 2 - _TRUNCATED_BYTES]
            )
        offset += 8 + length + length % 2
    return False


def _is_decodable(chunk_type: bytes, bitstream: bytes) -> bool:
    from imagecodecs import WebpError, webp_decode

    body = b"WEBP" + chunk_type + struct.pack("<I", len(bitstream)) + bitstream
    try:
        webp_decode(b"RIFF" + struct.pack("<I", len(body)) + body)
    except WebpError:
        return False
    return True
