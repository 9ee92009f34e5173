"""Detect and open whole-slide images, and list the files of a multi-file slide."""

from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO

from jbc.io import dicom
from jbc.io.dicom.header import read_cached_header
from jbc.io.dicom.roles import get_slide_width
from jbc.io.frames import LARGE_IMAGE_PIXELS, File, open_file
from jbc.io.slides.jpeg import JpegSlide, is_jpeg_slide
from jbc.io.slides.pyramid import Pyramid
from jbc.io.slides.scenes import find_scenes, open_tiff
from jbc.io.slides.tiled_tiff import open_tiff_slide
from jbc.io.slides.vendors import VendorSlide

SLIDE_SUFFIXES = (".svs", ".ndpi", ".mrxs", ".scn", ".bif")
_TIFF_VENDOR_FLAGS = ("is_svs", "is_ndpi", "is_scn", "is_bif", "is_philips")
_TIFF_BYTE_ORDER_MARKS = (b"II", b"MM")


class _SlideFormat(Enum):
    VENDOR = auto()
    DICOM = auto()
    TIFF = auto()
    JPEG = auto()


def is_whole_slide(file: object) -> bool:
    """Return whether the suffix or header of `file` denotes a slide, without using OpenSlide."""
    return isinstance(file, Path | bytes) and _detect_format(file) is not None


def is_tiff_slide(file: File) -> bool:
    """Return whether the generic TIFF decoder would read the complete tissue image of `file`."""
    with suppress(Exception), open_file(file) as stream:
        if stream.read(2) in _TIFF_BYTE_ORDER_MARKS:
            page = open_tiff(stream).pages.first
            is_vendor_layout = page.is_scn or page.is_bif or page.is_ndpi
            return not is_vendor_layout and len(find_scenes(stream)) <= 1
    return False


def open_slide(file: File) -> Pyramid:
    """Return a `Pyramid` that reads the whole-slide image `file`. The caller must close it."""
    slide_format = _detect_format(file)
    if slide_format is _SlideFormat.JPEG:
        return JpegSlide(file)
    if slide_format is _SlideFormat.TIFF:
        stream = open_file(file)
        try:
            return open_tiff_slide(stream)
        except BaseException:
            stream.close()
            raise
    open_file(file).close()  # Unlike OpenSlide, this raises a specific error for a missing file.
    return VendorSlide(file)


def list_slide_files(path: Path) -> list[Path]:
    """Return the paths of all pixel data files of the slide that includes the file `path`."""
    if directory := find_mirax_directory(path):
        return [path, *sorted(file for file in directory.iterdir() if file.is_file())]
    if _detect_format(path) is not _SlideFormat.DICOM:
        return [path]
    series_uid = _read_dicom_role(path).slide_series_uid
    level_files = []
    for file in sorted(path.parent.iterdir()):
        role = _read_dicom_role(file)
        if role.slide_series_uid == series_uid and not role.is_slide_photograph:
            level_files.append(file)
    return level_files


def get_dicom_slide_key(path: Path) -> tuple[Path, str] | None:
    """Return the directory and series UID of a DICOM slide file, or None for any other `path`."""
    series_uid = _read_dicom_role(path).slide_series_uid
    return (path.parent, series_uid) if series_uid else None


def find_mirax_directory(path: Path) -> Path | None:
    """Return the data directory of the MIRAX slide at `path`, or None if there is none.

    The .mrxs file contains only a thumbnail. The pixel data is in a directory with the same stem.
    """
    if path.suffix.lower() != ".mrxs":
        return None
    directory = path.with_suffix("")
    return directory if directory.is_dir() else None


def _detect_format(file: File) -> _SlideFormat | None:
    """Return the slide format of `file`, or None if `file` is not a whole-slide image."""
    if isinstance(file, Path) and file.suffix.lower() in SLIDE_SUFFIXES:
        return _SlideFormat.VENDOR
    # A damaged file is treated as an ordinary image, whose decoder reports the error.
    with suppress(Exception), open_file(file) as stream:
        if dicom.is_dicom(stream):
            # The header is cached, because this function is called for every frame of a stack.
            return _SlideFormat.DICOM if get_slide_width(read_cached_header(stream).tags) else None
        return _SlideFormat.JPEG if is_jpeg_slide(stream) else _detect_tiff_format(stream)
    return None


def _detect_tiff_format(stream: BinaryIO) -> _SlideFormat | None:
    """Return the slide format of `stream`, or None if `stream` is not a TIFF-based slide."""
    stream.seek(0)
    if stream.read(2) not in _TIFF_BYTE_ORDER_MARKS:
        return None
    pages = open_tiff(stream).pages
    page = pages.first
    is_large = page.imagewidth * page.imagelength > LARGE_IMAGE_PIXELS
    has_vendor_metadata = any(getattr(page, flag) for flag in _TIFF_VENDOR_FLAGS)
    # Patches that were extracted from a slide often keep its vendor metadata.
    if has_vendor_metadata and (is_large or pages.is_multipage):
        return _SlideFormat.VENDOR if page.is_tiled or not page.is_svs else None
    return _SlideFormat.TIFF if find_scenes(stream) else None


def _read_dicom_role(path: Path) -> dicom.Role:
    """Return the `Role` of the DICOM file at `path`, or the default role for any other file."""
    with suppress(Exception), open_file(path) as stream:
        if dicom.is_dicom(stream):
            return dicom.read_role(stream)
    return dicom.Role()
