"""Read scanner vendors' slide formats and DICOM slides with OpenSlide."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, BinaryIO

from PIL import Image

from jbc.io.frames import File, Provenance, UnreadableImageError
from jbc.io.slides.pyramid import (
    DamagedRegionError,
    Pyramid,
    composite_over_white,
    require_slide_within_limits,
)

# Other vendors combine an objective with various camera adapters, so their magnification does not
# determine the resolution.
_FIXED_OPTICS_VENDORS = ("aperio", "hamamatsu")
_SCANNER_PROPERTIES = (
    "aperio.ScanScope ID",
    "hamamatsu.NDP.S/N",
    "dicom.DeviceSerialNumber",
    "tiff.Model",
)


class VendorSlide(Pyramid):
    """A slide in any format that OpenSlide supports."""

    def __init__(self, file: File) -> None:
        try:
            import openslide
        except ImportError:
            raise UnreadableImageError(
                "the file is a whole slide, which requires OpenSlide; install the slides extra "
                "with pip install 'jbc[slides]'",
                code="missing_openslide",
            ) from None
        self._openslide = openslide
        self._memory_file: BinaryIO | None = None
        if isinstance(file, bytes):
            self._memory_file = _create_memory_file(file)
            self._path = f"/proc/self/fd/{self._memory_file.fileno()}"
        else:
            self._path = os.fspath(file)
        try:
            self._handle = self._open_handle()
        except openslide.OpenSlideError:
            raise UnreadableImageError(
                "OpenSlide cannot open the slide, which is damaged, truncated or missing data "
                "files; copy the slide again, including any directory of the same name",
                code="damaged_slide",
            ) from None
        self._read_metadata()

    def read(self, level: int, left: int, top: int, width: int, height: int) -> Image.Image:
        corner = round(left * self.downsamples[level]), round(top * self.downsamples[level])
        with suppress(self._openslide.OpenSlideError):
            return composite_over_white(self._handle.read_region(corner, level, (width, height)))
        # A decoding error permanently invalidates a handle. Another thread may have caused it, so
        # the shared handle is replaced, and the read is retried with a private one.
        try:
            self._handle = self._open_handle()
            with self._open_handle() as handle:
                return composite_over_white(handle.read_region(corner, level, (width, height)))
        except self._openslide.OpenSlideError:
            raise DamagedRegionError from None

    def close(self) -> None:
        self._handle.close()
        if self._memory_file:
            self._memory_file.close()

    def _open_handle(self) -> Any:
        return self._openslide.OpenSlide(self._path)

    def _read_metadata(self) -> None:
        """Set the attributes of `Pyramid` from the OpenSlide properties."""
        full_width, full_height = self._handle.dimensions
        require_slide_within_limits(full_width, full_height)
        properties = dict(self._handle.properties)
        left = int(_get_number(properties, "bounds-x"))
        top = int(_get_number(properties, "bounds-y"))
        width = int(_get_number(properties, "bounds-width")) or full_width - left
        height = int(_get_number(properties, "bounds-height")) or full_height - top
        self.bounds = left, top, left + width, top + height
        self.downsamples = self._handle.level_downsamples
        self.mpp = _get_number(properties, "mpp-x")
        vendor = properties["openslide.vendor"]
        if vendor in _FIXED_OPTICS_VENDORS:
            self.magnification = _get_number(properties, "objective-power")
        scanner = " ".join(properties[key] for key in _SCANNER_PROPERTIES if properties.get(key))
        self.provenance = Provenance(vendor, scanner=scanner)


def _create_memory_file(content: bytes) -> BinaryIO:
    """Return an anonymous in-memory file that contains a copy of `content`.

    OpenSlide requires a path, and an upload must not be written to disk.
    """
    if not hasattr(os, "memfd_create"):
        raise UnreadableImageError(
            f"cannot read a whole slide from {len(content):,} bytes in memory, because this "
            "platform lacks os.memfd_create; pass the slide's path",
            code="slide_path_required",
        )
    file = os.fdopen(os.memfd_create("slide"), "wb")
    file.write(content)
    file.flush()
    return file


def _get_number(properties: Mapping[str, str], name: str) -> float:
    """Return the numeric property `openslide.{name}`, or 0 if the property is missing."""
    return float(properties.get(f"openslide.{name}", 0))
