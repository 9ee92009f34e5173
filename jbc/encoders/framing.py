"""Resize an image of any aspect ratio to a model's input size."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from jbc.imaging.content import Content
from jbc.io.images import ImageRef, decode_image, ensure_mode, resize_to_rgb_array


@dataclass(frozen=True)
class Framing:
    """Maps images to a frame of `size` (height, width).

    An image is stretched to the frame, unless `keep_aspect` is true: then it is centred and padded
    by reflection. Reflection preserves texture statistics, which constant padding would bias.
    """

    size: tuple[int, int]
    keep_aspect: bool = False

    def read(self, source: ImageRef) -> np.ndarray:
        """Decode `source`, and return the framed image as uint8 [height, width, 3]."""
        return self.frame_image(decode_image(source).image)

    def read_unpadded(self, source: ImageRef) -> np.ndarray:
        """Return the decoded `source`, resized to fit the frame but not padded."""
        image = decode_image(source).image
        _, inner_size = self._compute_placement(image)
        return resize_to_rgb_array(image, tuple(inner_size.tolist()))

    def frame_image(self, image: Image.Image) -> np.ndarray:
        """Return `image` resized and padded to uint8 [height, width, 3]."""
        padding_before, inner_size = self._compute_placement(image)
        padding_after = self.size - padding_before - inner_size
        pixels = resize_to_rgb_array(image, tuple(inner_size.tolist()))
        if not padding_after.any():
            return pixels
        padding = [*zip(padding_before, padding_after, strict=True), (0, 0)]
        return np.pad(pixels, padding, "symmetric")

    def compute_frame_box(self, image: Image.Image) -> np.ndarray:
        """Return the frame's top, left, bottom and right, as fractions of the size of `image`."""
        padding_before, inner_size = self._compute_placement(image)
        return np.append(-padding_before / inner_size, (self.size - padding_before) / inner_size)

    def frame_content(self, content: Content) -> np.ndarray:
        """Return `content` resized and padded to the frame.

        If the source image already has the frame's size, `content` is padded without resampling.
        """
        if not self._matches_source_size(content):
            return self.frame_image(content.image)
        left, top, right, bottom = content.box
        padding = [(top, self.size[0] - bottom), (left, self.size[1] - right), (0, 0)]
        return np.pad(np.asarray(ensure_mode(content.image, "RGB")), padding, "symmetric")

    def compute_content_frame(self, content: Content) -> np.ndarray:
        """Return the box that `frame_content` covers, as fractions of the size of `content`."""
        if not self._matches_source_size(content):
            return self.compute_frame_box(content.image)
        start, stop = np.split(content.relative_box, 2)
        return np.append(-start, 1 - start) / np.tile(stop - start, 2)

    def _matches_source_size(self, content: Content) -> bool:
        """Return whether the source image of `content` has the frame's height and width.

        Any border that was removed from such an image is treated as an overlay on the frame.
        """
        return content.source_size[::-1] == tuple(self.size)

    def _compute_placement(self, image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
        """Return the top and left padding, and the height and width of `image` in the frame."""
        inner_size, native_size = np.array(self.size), np.array(image.size[::-1])
        if self.keep_aspect:
            scale = (inner_size / native_size).min()
            inner_size = np.rint(native_size * scale).astype(int).clip(1)
        return (self.size - inner_size) // 2, inner_size
