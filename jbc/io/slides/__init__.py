"""Read whole-slide images (WSI), which are too large to decode at once, by region."""

from jbc.io.slides.files import (
    SLIDE_SUFFIXES,
    find_mirax_directory,
    is_tiff_slide,
    is_whole_slide,
    list_slide_files,
    open_slide,
)
from jbc.io.slides.pyramid import DamagedRegionError, FlatImage, Pyramid

__all__ = [
    "SLIDE_SUFFIXES",
    "DamagedRegionError",
    "FlatImage",
    "Pyramid",
    "find_mirax_directory",
    "is_tiff_slide",
    "is_whole_slide",
    "list_slide_files",
    "open_slide",
]
