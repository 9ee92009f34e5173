"""Read the resolution, in microns per pixel (MPP), from the metadata of a microscope image."""

import re
from contextlib import suppress
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from jbc.io import dicom
from jbc.io.dicom.header import read_cached_header
from jbc.io.frames import MICRONS_PER_UNIT, MPP_RANGE, open_file
from jbc.io.images.tiff import read_first_page
from jbc.io.lesions import ImageRef, get_frame
from jbc.io.slides.jpeg import is_jpeg_slide, read_jpeg_metadata

# Coarser resolution tags describe a screen, a printer or a flatbed scanner: 4,800 dpi is 5.3 MPP.
_MAX_RESOLUTION_TAG_MPP = 5.0
_TIFF_UNITS = {2: "inch", 3: "cm", 4: "mm", 5: "um"}


def read_declared_mpp(source: ImageRef) -> float:
    """Return the microns per pixel of `source`: `Frame.mpp`, else the file's value, else 0."""
    frame = get_frame(source)
    if frame.mpp or isinstance(frame.file, np.ndarray):
        return frame.mpp
    # Tags are often missing or malformed. A damaged file is reported when it is decoded.
    with suppress(Exception), open_file(frame.file) as stream:
        mpp = _read_mpp(stream)
        if MPP_RANGE[0] <= mpp <= MPP_RANGE[1]:
            return float(mpp)
    return 0.0


def _read_mpp(stream: BinaryIO) -> float:
    """Return the MPP of a DICOM, TIFF, PNG or JPEG `stream`. Missing tags raise an exception."""
    if dicom.is_dicom(stream):
        tags = read_cached_header(stream).tags
        if "PixelSpacing" not in tags:
            tags = tags.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
        return MICRONS_PER_UNIT["mm"] * float(tags.PixelSpacing[1])
    page = read_first_page(stream)
    if page is not None:
        return _get_tiff_mpp(page)
    if is_jpeg_slide(stream):
        header = read_jpeg_metadata(stream)
    else:
        header = Image.open(stream, formats=("PNG", "JPEG"))
    mpp = MICRONS_PER_UNIT["inch"] / header.info["dpi"][0]
    return mpp if mpp < _MAX_RESOLUTION_TAG_MPP else 0


def _get_tiff_mpp(page: Any) -> float:
    """Return the MPP of a tifffile `page`, from the OME or Aperio description or the TIFF tags."""
    description = page.description
    if ome_size := re.search(r"""\bPhysicalSizeX=["']([^"']+)""", description):
        ome_unit = re.search(r"""\bPhysicalSizeXUnit=["']([^"']+)""", description)
        return float(ome_size[1]) * MICRONS_PER_UNIT[ome_unit[1] if ome_unit else "um"]
    if aperio_mpp := re.search(r"\|\s*MPP = ([\d.]+)", description):
        return float(aperio_mpp[1])
    pixel_count, unit_count = page.tags.valueof(ExifTags.Base.XResolution)
    imagej_unit = re.search(r"^unit=(.+)$", description, re.MULTILINE)
    unit = imagej_unit[1] if imagej_unit else _TIFF_UNITS[page.resolutionunit]
    mpp = MICRONS_PER_UNIT[unit.lower()] * unit_count / pixel_count
    return mpp if mpp < _MAX_RESOLUTION_TAG_MPP else 0
