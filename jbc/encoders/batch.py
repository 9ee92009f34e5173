"""A batch of images that is decoded once and shared by all encoders."""

import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image

from jbc.encoders.framing import Framing
from jbc.imaging.content import Content, extract_content
from jbc.io.images import ImageRef, decode_image, ensure_mode
from jbc.runtime.devices import get_current_device
from jbc.runtime.padding import choose_batch_size, split_into_padded_batches

Size = tuple[int, int]
"""The height and width of an image in pixels."""
ImageTransform = Callable[[Content, ImageRef], Any]
_MAX_CACHED_PIXELS = 2**23


class ImageBatch:
    """Decodes the images in `refs` on first use, and caches the results. It is thread-safe.

    `size` is the model's input size, and `keep_aspect` is as in `Framing`. If `remove_borders` is
    true, each image is cropped to its content before any other processing.
    """

    def __init__(
        self,
        refs: Sequence[ImageRef],
        size: Size,
        keep_aspect: bool = False,
        remove_borders: bool = False,
    ) -> None:
        self.refs = refs
        self.size = size
        self.framing = framing = Framing(size, keep_aspect)
        self._remove_borders = remove_borders
        # A bound method as the key of `_results` would create a reference cycle.
        self._frame_content: ImageTransform = lambda content, _: framing.frame_content(content)
        self._lock = threading.Lock()
        self._results: dict[ImageTransform, Any] = {}
        self._contents: dict[int, Content] = {}

    @property
    def pixels(self) -> np.ndarray:
        """The images at the model's input size, uint8 [n, height, width, 3]."""
        return self.get_or_compute(self._frame_content, np.stack)

    def get_or_compute(
        self, transform: ImageTransform, combine: Callable[[Any], Any] = list
    ) -> Any:
        """Apply `transform` to each image, and return the list of results reduced by `combine`.

        The return value is cached, with `transform` as the key.
        """
        with self._lock:
            if transform not in self._results:
                pairs = zip(self.read_contents(), self.refs, strict=True)
                self._results[transform] = combine([transform(*pair) for pair in pairs])
            return self._results[transform]

    def map(self, compute: Callable[[jax.Array], Any]) -> np.ndarray:
        """Return `compute(pixels)`, evaluated in padded batches of one shape to compile once."""
        batches = split_into_padded_batches(self.pixels, choose_batch_size(self.size))
        device = get_current_device()
        outputs = [compute(jax.device_put(batch, device)) for batch in batches]
        return np.concatenate(outputs)[: len(self.refs)]

    def iter_original_pixels(self) -> Iterator[np.ndarray]:
        """Yield each image's content at native resolution, as uint8 [H, W, 3]."""
        return (np.asarray(ensure_mode(image, "RGB")) for image in self.iter_decoded_images())

    def iter_decoded_images(self) -> Iterator[Image.Image]:
        """Yield each image's content at native resolution, in greyscale or RGB mode."""
        return (content.image for content in self.read_contents())

    def read_contents(self) -> Iterator[Content]:
        """Yield each image's decoded `Content`.

        An image is cached if its pixel count is at most `_MAX_CACHED_PIXELS` over the batch size.
        """
        for row, ref in enumerate(self.refs):
            content = self._contents.get(row)
            if content is None:
                content = extract_content(decode_image(ref).image, self._remove_borders)
            if content.image.width * content.image.height * len(self.refs) <= _MAX_CACHED_PIXELS:
                self._contents[row] = content
            yield content
