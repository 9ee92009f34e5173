"""Decode an image in any supported format to 8-bit grayscale or RGB."""

from jbc.io.images.depth import infer_bit_depth
from jbc.io.images.pixels import (
    DecodedImage,
    decode_image,
    ensure_mode,
    from_pillow,
    list_frame_numbers,
    open_image,
    read_frame_provenance,
    read_pixels,
    resize_to_rgb_array,
)
from jbc.io.lesions import ImageRef

__all__ = [
    "DecodedImage",
    "ImageRef",
    "decode_image",
    "ensure_mode",
    "from_pillow",
    "infer_bit_depth",
    "list_frame_numbers",
    "open_image",
    "read_frame_provenance",
    "read_pixels",
    "resize_to_rgb_array",
]
