"""Read the size of an image from its header, without decoding the pixels."""

import math
from contextlib import suppress

import numpy as np
from PIL import Image

from jbc.io import dicom
from jbc.io.dicom.header import read_cached_header
from jbc.io.frames import open_file
from jbc.io.images.formats import PILLOW_FORMATS
from jbc.io.images.tiff import list_image_pages, read_first_page
from jbc.io.lesions import ImageRef, get_frame
from jbc.io.slides import is_whole_slide, open_slide


def read_pixel_count(source: ImageRef) -> int:
    """Return width × height of `source`, or 0 for a NIfTI file or an unreadable header."""
    frame = get_frame(source)
    if isinstance(frame.file, np.ndarray):
        return math.prod(frame.file.shape[:2])
    with suppress(Exception), open_file(frame.file) as stream:
        if is_whole_slide(frame.file):
            with open_slide(frame.file) as slide:
                return math.prod(slide.size)
        if dicom.is_dicom(stream):
            tags = read_cached_header(stream).tags
            return tags.Rows * tags.Columns
        first_page = read_first_page(stream)
        if first_page is not None:
            page_number = frame.number or list_image_pages(stream)[0]
            page = first_page.parent.pages[page_number - 1]
            return page.imagewidth * page.imagelength
        return math.prod(Image.open(stream, formats=PILLOW_FORMATS).size)
    return 0
