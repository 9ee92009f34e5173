"""Classify an image file by pixel values, to distinguish masks from acquired images."""

from collections.abc import Callable
from enum import Enum, auto
from pathlib import Path

import numpy as np

from jbc.errors import InputError
from jbc.io.frames import Frame, clear_thread_cache, open_file
from jbc.io.images import decode_image, list_frame_numbers, nifti
from jbc.io.images.pixels import translate_decoder_errors

_SAMPLE_SIZE_PX = 512
_MAX_COLOUR_COUNT = 8
_MAX_VOLUME_LABEL_COUNT = 32
# The amplitude of JPEG ringing, in 8-bit levels.
_RINGING_AMPLITUDE = 32
_MIN_CONSTANT_FRACTION = 0.7


class ImageContent(Enum):
    """The type of an image, inferred from the pixel values."""

    CONTINUOUS_TONE = auto()
    """An acquired image, such as a scan or a micrograph."""
    PIECEWISE_CONSTANT = auto()
    """An image that consists of regions of constant value, such as a mask."""
    BLANK = auto()
    UNREADABLE = auto()


ContentReader = Callable[[Path], ImageContent]
"""The type of a memoised `classify_content`, which maps a file's path to its `ImageContent`."""


def classify_content(path: Path) -> ImageContent:
    """Return the `ImageContent` of `path`, from the middle frame or from all NIfTI slices."""
    try:
        if nifti.has_nifti_suffix(path):
            return _classify_volume(path)
        frame_numbers = list_frame_numbers(path)
        image = decode_image(Frame(path, frame_numbers[len(frame_numbers) // 2])).image
    except InputError:
        return ImageContent.UNREADABLE
    pixels = np.atleast_3d(np.asarray(image))
    if (pixels == pixels[0, 0]).all():
        return ImageContent.BLANK
    step = 1 + max(image.size) // _SAMPLE_SIZE_PX
    if _is_piecewise_constant(pixels[::step, ::step]):
        return ImageContent.PIECEWISE_CONSTANT
    return ImageContent.CONTINUOUS_TONE


def _classify_volume(path: Path) -> ImageContent:
    """Return the `ImageContent` of a NIfTI file, from the distinct values at the first time point.

    All slices are used, because most slices of a lesion mask are blank.
    """
    levels: set[float] = set()
    with translate_decoder_errors(""), open_file(path) as stream:
        voxels, _, _ = nifti.read_voxels(stream, path)
        for values in voxels[0]:
            levels.update(np.unique(np.nan_to_num(values))[: _MAX_VOLUME_LABEL_COUNT + 1].tolist())
            if len(levels) > _MAX_VOLUME_LABEL_COUNT:
                break
    clear_thread_cache()
    if len(levels) == 1:
        return ImageContent.BLANK
    if len(levels) > _MAX_VOLUME_LABEL_COUNT:
        return ImageContent.CONTINUOUS_TONE
    return ImageContent.PIECEWISE_CONSTANT


def _is_piecewise_constant(pixels: np.ndarray) -> bool:
    """Return whether `pixels`, uint8 [H, W, C], consists of regions of one colour each."""
    codes = pixels.astype(np.int32) @ 256 ** np.arange(pixels.shape[-1])
    distinct_codes, counts = np.unique(codes, return_counts=True)
    if len(distinct_codes) <= _MAX_COLOUR_COUNT:
        # The sensor noise of an empty slide tile also has few values, but none is black.
        return bool(distinct_codes[0] == 0 or np.ptp(pixels) > _RINGING_AMPLITUDE)

    # In an instance map with many labels, most foreground pixels equal their neighbours.
    corner = codes[:-1, :-1]
    is_constant = (corner == codes[1:, :-1]) & (corner == codes[:-1, 1:])
    is_labelled = corner != distinct_codes[counts.argmax()]
    if (is_constant & is_labelled).sum() > _MIN_CONSTANT_FRACTION * is_labelled.sum():
        return True

    # A JPEG or antialiased mask has two saturated classes, and few intermediate pixels.
    is_saturated = (np.minimum(pixels, 255 - pixels) < _RINGING_AMPLITUDE).all(-1)
    background_bits = np.median(pixels, axis=(0, 1)) > 127
    is_foreground = ((pixels > 127) != background_bits).any(-1)
    foreground_count = (is_saturated & is_foreground).sum()
    background_count = (is_saturated & ~is_foreground).sum()
    return bool((~is_saturated).sum() < min(foreground_count, background_count) / 2)
