"""The protocol that every encoder implements."""

from typing import ClassVar, Protocol

import numpy as np

from jbc.encoders.batch import ImageBatch, Size
from jbc.encoders.feature_keys import VECTOR

__all__ = ["VECTOR", "Encoder"]


class Encoder(Protocol):
    """A stateless function from a batch of images to named arrays.

    Implement it as a frozen dataclass that subclasses `Encoder`. The outputs for an image must
    not depend on the other images in its batch. The cache key is derived automatically from the
    dataclass fields, the source code and the platform.

    Example:
        >>> class MeanColour(Encoder):
        ...     def __call__(self, images):
        ...         return {VECTOR: images.pixels.mean((1, 2))}
        >>> MeanColour()(ImageBatch([np.zeros((8, 8, 3), np.uint8)], (8, 8)))[VECTOR].shape
        (1, 3)
    """

    reads_originals: ClassVar[bool] = False
    """Whether the encoder reads images at native resolution, which prediction must preserve."""
    reads_framed: ClassVar[bool] = True
    """Whether the encoder reads `images.pixels`. If not, all input sizes share one cache."""
    is_memory_mapped: ClassVar[bool] = False
    """Whether the outputs are memory-mapped, and so recomputed by each process of a cluster."""

    def __call__(self, images: ImageBatch) -> dict[str, np.ndarray]:
        """Encode `images`. Return arrays by output name, each with one row per image."""

    @property
    def is_cacheable(self) -> bool:
        """Whether the outputs are cheaper to read from the cache than to recompute."""
        return True

    def get_group_size(self, size: Size) -> int:
        """Return the batch size for images of `size`. Multiples of the result need no padding."""
        return 1
