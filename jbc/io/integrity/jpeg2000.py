"""Detect zeroed JPEG 2000 data, which decodes without error since the format has no checksum."""

import math
import struct

_START_OF_CODESTREAM, _END_OF_CODESTREAM = b"\xff\x4f\xff\x51", b"\xff\xd9"
_CODING_STYLE, _START_OF_TILE = b"\xff\x52", b"\xff\x90"
# The arithmetic coder writes no long run of zeros, even for a flat image.
_MAX_CODED_ZEROS = 256
# The bypass and high-throughput block styles store raw bits: up to 4,096 samples of 16 bits.
_RAW_BLOCK_STYLES, _MAX_RAW_ZEROS = 0x41, 8192


def is_jpeg2000_corrupt(content: bytes) -> bool:
    """Return whether the tile data has a longer run of zeros than an encoder can write."""
    start = content.find(_START_OF_CODESTREAM)
    if start < 0 or bytes(_MAX_CODED_ZEROS) not in content:
        return False
    offset, max_zero_count = start + 2, _MAX_CODED_ZEROS
    while offset < len(content) and not content.startswith(_START_OF_TILE, offset):
        end = offset + 2 + int.from_bytes(content[offset + 2 : offset + 4])
        if content.startswith(_CODING_STYLE, offset):
            coding_style = content[offset + 4 : end]
            # An empty packet may be one zero byte.
            max_zero_count += _count_packets(content[start + 6 : start + 42], coding_style)
            if coding_style[8] & _RAW_BLOCK_STYLES:
                max_zero_count += _MAX_RAW_ZEROS
        offset = end
    end = content.rfind(_END_OF_CODESTREAM, offset)
    tile_data = content[offset:] if end < 0 else content[offset:end]
    return max_zero_count < len(tile_data) and bytes(max_zero_count) in tile_data


def _count_packets(image_size: bytes, coding_style: bytes) -> int:
    """Return the packet count of the image, from the payloads of its SIZ and COD segments."""
    width, height, component_count = struct.unpack_from(">2x2I24xH", image_size)
    layer_count, level_count = struct.unpack_from(">2xHxB", coding_style)
    # One byte for each resolution, the coarsest first: log2 of the precinct height and width.
    precinct_sizes = coding_style[10:] or b"\xff" * (level_count + 1)
    precinct_count = 0
    for level, exponents in enumerate(reversed(precinct_sizes)):
        column_count = math.ceil(width / 2 ** (level + exponents % 16))
        row_count = math.ceil(height / 2 ** (level + exponents // 16))
        precinct_count += column_count * row_count
    return precinct_count * layer_count * component_count
