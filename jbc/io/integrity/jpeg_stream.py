"""Parse a JPEG stream into scans, discarding metadata that does not affect decoding."""

import math
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

_HUFFMAN_TABLES, _START_OF_SCAN, _END_OF_IMAGE = 0xC4, 0xDA, 0xD9
_SEQUENTIAL, _PROGRESSIVE, _LOSSLESS = (0xC0, 0xC1, 0xC9), (0xC2, 0xCA), (0xC3, 0xCB)
_ARITHMETIC, _RESTART_INTERVAL = 0xC9, 0xDD
# The markers of the segments that affect decoding: DHT, DAC, DQT, DRI and the frame headers.
_DECODING_MARKERS = (0xC4, 0xCC, 0xDB, 0xDD, *_SEQUENTIAL, *_PROGRESSIVE, *_LOSSLESS)
# Matches a JPEG marker. It skips stuffed bytes, fill bytes, and the markers that have no length
# field, such as RSTn and SOI.
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
RESTART_MARKER = re.compile(rb"(\xff[\xd0-\xd7])")
_ALL_COEFFICIENTS = b"\x00\x3f\x00"
_AC_TABLE_CLASS, _END_OF_BLOCK = 0x10, 0
_MIN_FRAME_BYTES = 9


class Scan(NamedTuple):
    """One scan of a JPEG stream."""

    header: bytes
    """The segments since the previous scan, and this scan's SOS segment."""
    data: bytes
    """The entropy-coded data, with its restart markers."""
    allows_zero_runs: bool
    """Whether valid scan data may contain long runs of zero bytes, which encode flat areas."""


class JpegStream(NamedTuple):
    """The frame parameters and the scans of a JPEG stream."""

    width: int
    height: int
    precision: int
    component_count: int
    scans: list[Scan]

    def serialize(self) -> bytes:
        """Return the stream as the content of a JPEG file."""
        parts = [part for scan in self.scans for part in (scan.header, scan.data)]
        return b"".join([b"\xff\xd8", *parts, b"\xff\xd9"])

    def replace_last_scan(self, data: bytes) -> "JpegStream":
        """Return a copy in which the last scan has the entropy-coded `data`."""
        return self._replace(scans=[*self.scans[:-1], self.scans[-1]._replace(data=data)])


def parse_jpeg(content: bytes) -> JpegStream | None:
    """Return the parsed JPEG file `content`, or None if the file is malformed or incomplete.

    A file is incomplete unless the scans encode every coefficient of every component in full.
    """
    scans, header, frame, frame_marker = [], bytearray(), b"", 0
    restart_interval = 0
    zero_code_symbols: dict[int, int] = {}
    pending: set[tuple[int, int]] = set()
    for marker, payload, data in _iterate_segments(content):
        if marker in (*_SEQUENTIAL, *_PROGRESSIVE, *_LOSSLESS):
            frame, frame_marker = payload, marker
            pending = {(component, index) for component in frame[6::3] for index in range(64)}
        elif marker == _HUFFMAN_TABLES:
            zero_code_symbols |= _get_zero_code_symbols(payload)
        elif marker == _RESTART_INTERVAL:
            restart_interval = int.from_bytes(payload)
        if marker in _DECODING_MARKERS:
            header += _serialize_segment(marker, payload)
        if marker != _START_OF_SCAN:
            continue
        if len(frame) < _MIN_FRAME_BYTES or len(payload) < 6:
            return None
        selectors, parameters = payload[1:-3], payload[-3:]
        if restart_interval:
            # libjpeg's warning about a missing marker can be hidden by an earlier, harmless one.
            mcu_count = _count_mcus(frame, selectors[::2], 1 if frame_marker in _LOSSLESS else 8)
            if (len(RESTART_MARKER.findall(data)) + 1) * restart_interval < mcu_count:
                return None
        allows_zero_runs = True
        if frame_marker in _SEQUENTIAL:
            # Some cameras write other values, which libjpeg ignores with a warning.
            payload = payload[:-3] + _ALL_COEFFICIENTS
            # Zero bits code flat blocks only if they mean "end of block" in every AC table.
            allows_zero_runs = frame_marker == _ARITHMETIC or all(
                zero_code_symbols.get(_AC_TABLE_CLASS + tables % 16) == _END_OF_BLOCK
                for tables in selectors[1::2]
            )
        header += _serialize_segment(marker, payload)
        scans.append(Scan(bytes(header), data, allows_zero_runs))
        header.clear()
        first, last, bit_positions = (
            parameters if frame_marker in _PROGRESSIVE else _ALL_COEFFICIENTS
        )
        if bit_positions % 16 == 0:
            indices = range(first, last + 1)
            pending -= {(component, index) for component in selectors[::2] for index in indices}
        if not pending:
            precision, height, width, component_count = struct.unpack_from(">BHHB", frame)
            return JpegStream(width, height, precision, component_count, scans)
    return None


def _count_mcus(frame: bytes, component_ids: bytes, block_size: int) -> int:
    """Count the minimum coded units in a scan of `component_ids`, given the SOF payload `frame`."""
    sizes = struct.unpack_from(">HH", frame, 1)
    sampling_factors = [(factors % 16, factors // 16) for factors in frame[7::3]]
    # The unit of a scan of one component is one block. An interleaved unit spans all components.
    scan_factors = (1, 1)
    if len(component_ids) == 1:
        scan_factors = sampling_factors[frame[6::3].find(component_ids)]
    mcu_count = 1
    for axis, size in enumerate(sizes):
        max_factor = max(1, *(factors[axis] for factors in sampling_factors))
        mcu_count *= math.ceil(size * scan_factors[axis] / (max_factor * block_size))
    return mcu_count


def _iterate_segments(content: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield (marker, payload, entropy-coded data) for each JPEG segment in `content`.

    Bytes that belong to no segment are skipped.
    """
    match = _MARKER.search(content)
    while match and match[0][1] != _END_OF_IMAGE:
        marker, start = match[0][1], match.end() + 2
        end = start + max(int.from_bytes(content[start - 2 : start]) - 2, 0)
        match = _MARKER.search(content, end)
        data = b""
        if marker == _START_OF_SCAN:
            data = content[end : match.start() if match else None].rstrip(b"\xff")
        yield marker, content[start:end], data


def _serialize_segment(marker: int, payload: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def _get_zero_code_symbols(payload: bytes) -> dict[int, int]:
    """Map each Huffman table in the DHT `payload` to the symbol whose code is all zero bits."""
    symbols, offset = {}, 0
    while offset + 17 < len(payload):
        symbols[payload[offset]] = payload[offset + 17]
        offset += 17 + sum(payload[offset + 1 : offset + 17])
    return symbols
