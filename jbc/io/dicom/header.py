"""Detect DICOM files, and parse DICOM headers without reading the pixel data."""

import io
import os
import re
import threading
import zlib
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, NamedTuple, cast

from jbc.io.frames import (
    UnreadableImageError,
    get_file_version,
    require_within_limits,
    thread_cache,
)

if TYPE_CHECKING:
    from pydicom import Dataset
    from pydicom.uid import UID

_PREAMBLE_BYTES = 128
_MAGIC = b"DICM"
# A file without a preamble starts with a low tag of group 2 or 8, which is followed by a value
# representation or a short length.
_FIRST_ELEMENT = re.compile(
    rb"([\x02\x08]\0[\0-\x18]\0|\0\x08\0[\0-\x18])([A-Z]{2}|.\0\0\0)", re.DOTALL
)
_FILE_META_GROUP, _PIXEL_GROUP = 0x0002, 0x7FE0
_FIRST_PIXEL_TAG = 0x7FE00008
_MAX_INFLATED_BYTES = 2**28


class Header(NamedTuple):
    """The attributes that precede the pixel data, with the transfer syntax and data offset."""

    tags: "Dataset"
    syntax: "UID"
    pixel_data_offset: int
    inflated: bytes | None
    """The decompressed content of a deflated file. If set, `pixel_data_offset` indexes it."""


def is_dicom(stream: BinaryIO) -> bool:
    """Return whether `stream` is a DICOM file, with or without a preamble and meta information."""
    stream.seek(0)
    prefix = stream.read(_PREAMBLE_BYTES + len(_MAGIC))
    return bool(_find_file_meta_offset(prefix) or _FIRST_ELEMENT.match(prefix))


def count_frames(stream: BinaryIO) -> int:
    """Validate the DICOM header of `stream`, and return the number of frames."""
    return validate_image_header(read_header(stream).tags)


def validate_image_header(tags: "Dataset") -> int:
    """Check that `tags` describe a supported image within the limits, and return the frame count.

    Raises:
        UnreadableImageError: `tags` describe no image, an unsupported pixel format, or an image
            that exceeds the size limits.
    """
    if is_non_image_object(tags):
        raise UnreadableImageError(
            "the DICOM object is not an image: SOPClassUID denotes a report, a segmentation or "
            "another non-image class",
            code="dicom_not_an_image",
        )
    if not (tags.get("Rows") and tags.get("Columns")):
        raise UnreadableImageError(
            "the DICOM header has no Rows or Columns value above 0, so the file is damaged or "
            "contains no image",
            code="corrupt_image",
        )
    frame_count = max(1, int(tags.get("NumberOfFrames") or 1))
    require_within_limits(tags.Columns, tags.Rows, frame_count)
    if tags.get("SamplesPerPixel", 1) not in (1, 3) or tags.BitsAllocated not in (1, 8, 16, 32, 64):
        # Only integers are quoted, because a malformed value may be arbitrary header text.
        samples, bits = (
            value if isinstance(value, int) else "invalid"
            for value in (tags.get("SamplesPerPixel", 1), tags.get("BitsAllocated"))
        )
        raise UnreadableImageError(
            "the DICOM SamplesPerPixel must be 1 or 3, and BitsAllocated 1, 8, 16, 32 or 64, but "
            f"got SamplesPerPixel={samples}, BitsAllocated={bits}",
            code="unsupported_pixel_format",
        )
    return frame_count


def is_non_image_object(tags: "Dataset") -> bool:
    """Return whether `tags` describe a DICOMDIR, report, segmentation or other non-image object."""
    from pydicom.uid import UID

    sop_class = UID(str(tags.SOPClassUID))
    if sop_class.type == "SOP Class":
        return not re.search("Image|Volume Storage|Parametric Map", sop_class.name)
    # SeriesInstanceUID is stored after SOPClassUID, so its presence shows that the unknown class
    # is a private one, and not a truncated UID.
    return sop_class.is_private and "SeriesInstanceUID" in tags and "SamplesPerPixel" not in tags


def read_header(stream: BinaryIO) -> Header:
    """Return the header of the DICOM `stream`: all attributes that precede the pixel data."""
    from pydicom import uid
    from pydicom.filereader import read_dataset

    # `dcmread` is avoided, because it inflates a deflated file without a size limit.
    stream.seek(0)
    stream.seek(_find_file_meta_offset(stream.read(_PREAMBLE_BYTES + len(_MAGIC))))
    file_meta = read_dataset(
        stream,
        is_implicit_VR=False,
        is_little_endian=True,
        stop_when=lambda tag, *_: tag >> 16 != _FILE_META_GROUP,
    )
    syntax = uid.UID(file_meta.get("TransferSyntaxUID") or _infer_transfer_syntax(stream))
    inflated = None
    if syntax == uid.DeflatedExplicitVRLittleEndian:
        inflated = _decompress(stream)
        stream = io.BytesIO(inflated)
    tags = read_dataset(
        stream,
        is_implicit_VR=syntax == uid.ImplicitVRLittleEndian,
        is_little_endian=syntax != uid.ExplicitVRBigEndian,
        stop_when=lambda tag, *_: tag >> 16 == _PIXEL_GROUP and tag >= _FIRST_PIXEL_TAG,
    )
    if "SOPClassUID" not in tags:
        tags.SOPClassUID = file_meta.get("MediaStorageSOPClassUID", "")
    return Header(tags, syntax, stream.tell(), inflated)


def read_cached_header(stream: BinaryIO) -> Header:
    """Return the header of `stream` from a per-thread cache, parsing the header on a cache miss.

    A multi-frame header grows with the frame count, so parsing the header again for each frame
    would take quadratic time. Threads cannot share a header, because pydicom mutates each element
    on first access.
    """
    if version := get_file_version(stream):
        return _read_file_header(version[0], version, threading.get_ident())
    content = cast(io.BytesIO, stream).getvalue()
    if getattr(thread_cache, "content", None) is not content:
        thread_cache.content, thread_cache.header = content, read_header(stream)
    return thread_cache.header


@lru_cache(maxsize=8)
def _read_file_header(path: Path, version: object, thread_id: int) -> Header:
    """Return the header of the file at `path`. `version` and `thread_id` are only cache keys."""
    with path.open("rb") as stream:
        return read_header(stream)


def _find_file_meta_offset(prefix: bytes) -> int:
    """Return the offset after the magic string in a file's `prefix`, or 0 if there is none."""
    for offset in (_PREAMBLE_BYTES, 0):
        if prefix.startswith(_MAGIC, offset):
            return offset + len(_MAGIC)
    return 0


def _decompress(stream: BinaryIO) -> bytes:
    """Return the inflated remainder of `stream`, which may not exceed `_MAX_INFLATED_BYTES`."""
    decompressor, output = zlib.decompressobj(-zlib.MAX_WBITS), io.BytesIO()
    while not decompressor.eof:
        # Deflate expands data about a thousandfold at most, so small chunks bound the memory.
        chunk = stream.read(2**12)
        if not chunk:
            break
        output.write(decompressor.decompress(chunk))
        if output.tell() > _MAX_INFLATED_BYTES:
            raise UnreadableImageError(
                f"the deflated DICOM data inflates to more than {_MAX_INFLATED_BYTES:,} bytes",
                code="decompressed_size_limit",
            )
    return output.getvalue()


def _infer_transfer_syntax(stream: BinaryIO) -> str:
    """Return the transfer syntax that the encoding of the next element in `stream` implies.

    This function is used for a file without meta information.
    """
    from pydicom import uid

    element_header = stream.read(6)
    stream.seek(-len(element_header), os.SEEK_CUR)
    if not re.fullmatch(rb"[A-Z]{2}", element_header[4:]):
        return uid.ImplicitVRLittleEndian
    return uid.ExplicitVRLittleEndian if element_header[0] else uid.ExplicitVRBigEndian
