"""Decode any image reference to 8-bit pixels, by dispatching on the file's content."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from jbc.errors import InputError
from jbc.io import dicom
from jbc.io.frames import (
    MAX_PIXELS,
    SLIDE_FORMATS_HINT,
    TILING_MODEL_HINT,
    File,
    Frame,
    ImageSource,
    Provenance,
    Raster,
    UnreadableImageError,
    make_image_source,
    open_file,
    require_within_limits,
    to_frame,
)
from jbc.io.images import nifti
from jbc.io.images.colour import compute_mean_chroma, is_coloured
from jbc.io.images.depth import scale_to_uint8
from jbc.io.images.formats import (
    CHECKED_FORMATS,
    list_page_numbers,
    read_page,
    read_provenance,
    require_intact_stream,
)
from jbc.io.lesions import ImageRef, Lesion
from jbc.io.slides import is_tiff_slide, is_whole_slide


class DecodedImage(NamedTuple):
    """An 8-bit image, with a record of how the stored values were converted."""

    image: Image.Image
    """The image in display orientation, in mode L or RGB."""
    white_level: float = 255
    """The stored intensity that was mapped to 255, before any contrast stretch."""
    used_bits: int = 0
    """The number of bits that the values use, or 0 if the file determines the white level."""
    steps: tuple[str, ...] = ()
    """The descriptions of the intensity transforms that were applied, for the report."""


def open_image(source: ImageRef) -> Image.Image:
    """Decode `source` to an RGB image in display orientation."""
    return ensure_mode(decode_image(source).image, "RGB")


def read_pixels(source: ImageRef, size: tuple[int, int]) -> np.ndarray:
    """Decode `source`, and return it as uint8 [height, width, 3] at `size` (height, width)."""
    return resize_to_rgb_array(decode_image(source).image, size)


def resize_to_rgb_array(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Return `image` as uint8 [height, width, 3] at `size` (height, width), with antialiasing."""
    height, width = size
    if image.size != (width, height):
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    return np.asarray(ensure_mode(image, "RGB"))


def decode_image(source: ImageRef) -> DecodedImage:
    """Return `source` decoded to 8 bits. Unlike in `open_image`, grayscale has one channel."""
    if isinstance(source, Lesion):
        decoded = decode_image(source.source_image)
        crop = decoded.image.crop(source.compute_crop_box(*decoded.image.size))
        return decoded._replace(image=crop)
    frame = to_frame(source)
    if isinstance(frame.file, np.ndarray):
        _validate_array(frame.file)
        return _convert_raster(Raster(frame.file), frame.bits)
    with _open_for_decoding(frame.file, frame.number) as stream:
        # The decoders below would return the slide's thumbnail, its label or a single tile.
        if is_whole_slide(frame.file) and not is_tiff_slide(frame.file):
            raise UnreadableImageError(
                f"the file is a whole slide, which must be read in tiles; {TILING_MODEL_HINT}",
                code="slide_requires_tiling",
            )
        if dicom.is_dicom(stream):
            raster = dicom.read_frame(stream, frame.number, frame.as_stored, frame.window)
            return _convert_raster(raster, frame.bits)
        if nifti.is_nifti(stream):
            raster = nifti.read_slice(stream, frame.file, frame.number, frame.window)
            return _convert_raster(raster, 0)
        return _decode_page(stream, frame)


def list_frame_numbers(file: File) -> list[int]:
    """Return the `Frame.number` of each image in `file`, which is [0] for a single image.

    Only the headers are read, and the declared sizes are checked against the limits.
    """
    if is_whole_slide(file):
        return [0]
    with _open_for_decoding(file) as stream:
        if dicom.is_dicom(stream):
            numbers = list(range(1, dicom.count_frames(stream) + 1))
        elif nifti.is_nifti(stream):
            numbers = list(range(1, nifti.count_slices(stream) + 1))
        else:
            numbers = list_page_numbers(stream)
    return numbers if len(numbers) > 1 else [0]


def read_frame_provenance(frame: Frame) -> Provenance:
    """Return the acquisition and encoding metadata of `frame`. An array has empty metadata."""
    if isinstance(frame.file, np.ndarray):
        return Provenance()
    with _open_for_decoding(frame.file, frame.number) as stream:
        if dicom.is_dicom(stream):
            return dicom.read_provenance(stream)
        if nifti.is_nifti(stream):
            return nifti.read_provenance(stream)
        return read_provenance(stream)


def from_pillow(image: Image.Image) -> ImageSource:
    """Convert a Pillow `image` to a source that decodes to the same pixels as the image's file."""
    with translate_decoder_errors(getattr(image, "filename", "")):
        require_within_limits(*image.size)
        # Pillow closes the stream when it loads the pixels. An image that is not loaded cannot have
        # been edited, so its file is used, which preserves the bit depth.
        stream = getattr(image, "fp", None)
        if stream and getattr(image, "tile", None) and image.format in ("PNG", "TIFF", "PPM"):
            stream.seek(0)
            is_multipage = image.format == "TIFF" and getattr(image, "is_animated", False)
            return make_image_source(stream.read(), image.tell() + 1 if is_multipage else 0, 0)
        # `tile` is not tested here, because a WebP image has none before it is loaded.
        if stream and not stream.closed and image.format in CHECKED_FORMATS:
            require_intact_stream(stream)
        image = ImageOps.exif_transpose(image)
        return np.asarray(image if _has_high_bit_depth(image) else _remove_alpha(image))


def ensure_mode(image: Image.Image, mode: str) -> Image.Image:
    """Return `image` in Pillow's `mode`, without the copy that `convert` always makes."""
    return image if image.mode == mode else image.convert(mode)


@contextmanager
def translate_decoder_errors(name: str) -> Iterator[None]:
    """Convert any exception inside the context to an `UnreadableImageError` for the file `name`.

    Decoders raise many exception types for a damaged file. The original exception is not chained,
    because the decoder's message may quote header values that identify a patient.
    """
    try:
        yield
        return
    except Exception as error:
        reason, code = _describe_decoder_error(error, name)
    raise UnreadableImageError(reason, name, code=code)


def _describe_decoder_error(error: Exception, name: str) -> tuple[str, str]:
    """Return the reason and the error code for an `error` in decoding the file `name`."""
    if isinstance(error, UnreadableImageError):
        return error.reason, error.code
    if isinstance(error, Image.DecompressionBombError):
        reason = f"the size exceeds the limit of {MAX_PIXELS:,} pixels; {SLIDE_FORMATS_HINT}"
        return reason, "too_many_pixels"
    if isinstance(error, Image.UnidentifiedImageError):
        if name.lower().endswith((".h5", ".hdf5")):
            reason = (
                "the file contains feature vectors, which require a model trained on such files"
            )
            return reason, "feature_file_as_image"
        reason = (
            "the file is damaged, or not a PNG, JPEG, TIFF, BMP, PGM, WebP, DICOM or NIfTI file"
        )
        return reason, "unknown_image_format"
    if isinstance(error, ImportError):
        return f"decoding requires the package {error.name}, which is missing", "missing_decoder"
    if isinstance(error, MemoryError):
        return "the file is damaged, or too large for the available memory", "out_of_memory"
    if system_message := getattr(error, "strerror", None):
        return system_message, "file_access_error"
    return "the file is damaged or truncated", "corrupt_image"


@contextmanager
def _open_for_decoding(file: File, frame_number: int = 0) -> Iterator[BinaryIO]:
    """Yield `file` as a stream, and add the path and `frame_number` to any decoding error."""
    name = "" if isinstance(file, bytes) else str(file)
    if frame_number:
        name += f"#{frame_number}"
    with translate_decoder_errors(name), open_file(file) as stream:
        yield stream


def _decode_page(stream: BinaryIO, frame: Frame) -> DecodedImage:
    """Return the 8-bit image of `frame`, from a `stream` that is neither DICOM nor NIfTI."""
    page_numbers = [frame.number] if frame.number else list_page_numbers(stream)
    if len(page_numbers) > 1:
        raise UnreadableImageError(
            f"the file has {len(page_numbers)} pages, but a single image is required",
            code="multiple_frames",
        )
    page = read_page(stream, page_numbers[0])
    if isinstance(page, Raster):
        return _convert_raster(page, frame.bits)
    if _has_high_bit_depth(page):
        return _convert_raster(Raster(np.asarray(page)), frame.bits)
    return DecodedImage(_remove_alpha(page))


def _validate_array(array: np.ndarray) -> None:
    """Raise `InputError` unless `array` has the shape, dtype and value range of an image."""
    if not array.size or array.shape[2:] not in ((), (1,), (3,), (4,)) or array.ndim < 2:
        raise InputError(
            "An image array must have the shape [height, width] or [height, width, 3], but has "
            f"{array.shape}.",
            code="invalid_image_shape",
        )
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"An image array must hold real numbers, but has the dtype {array.dtype}.",
            code="invalid_image_dtype",
        )
    # Arrays are often already normalised for a network, and that scaling cannot be inferred.
    if array.dtype.kind == "f" and not (array.min() >= 0 and array.max() <= 1):
        raise InputError(
            f"The pixel values range from {array.min()} to {array.max()}, but floating-point "
            "values must lie in [0, 1]. Rescale the array, or convert the array to uint8.",
            code="float_pixels_out_of_range",
        )


def _convert_raster(raster: Raster, bits: int) -> DecodedImage:
    """Return `raster` as an 8-bit image, with a record of the applied intensity transforms.

    `bits` is the bit depth to assume if `raster` has no white level.
    """
    pixels, white_level, used_bits, is_stretched = scale_to_uint8(raster, bits)
    steps = list(raster.steps)
    if is_stretched:
        steps.append("contrast stretched")
    elif used_bits:
        steps.append("scaled by data.bits")
    elif white_level != 255:
        steps.append(f"scaled from a white level of {white_level:.10g}")
    if raster.is_inverted:
        steps.append("inverted")
    image = _remove_alpha(Image.fromarray(pixels))
    return DecodedImage(image, white_level, used_bits, tuple(steps))


def _has_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _remove_alpha(image: Image.Image) -> Image.Image:
    """Convert `image` to mode L or RGB, compositing any transparency over a background.

    The background is white for a colour image, as in histology, and black for a grayscale scan.
    A constant alpha channel is ignored.
    """
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if not image.has_transparency_data:
        return ensure_mode(image, mode)
    image = ensure_mode(image, f"{mode}A")
    alpha, foreground = image.getchannel("A"), image.convert(mode)
    min_alpha, max_alpha = alpha.getextrema()
    if min_alpha == max_alpha:
        return foreground
    background_colour = "white" if is_coloured(compute_mean_chroma(image)) else "black"
    return Image.composite(foreground, Image.new(mode, image.size, background_colour), alpha)
