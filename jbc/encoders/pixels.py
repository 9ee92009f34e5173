"""The encoder of the preprocessed images on which a trunk is trained."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jbc.encoders.base import Encoder
from jbc.encoders.batch import ImageBatch
from jbc.imaging.preprocess import PreprocessOptions, preprocess
from jbc.nn.pooling import downsample_maps


@dataclass(frozen=True)
class PreparedPixels(Encoder):
    """Outputs `rgb`: the preprocessed images, uint8 [n, H, W, 3]."""

    is_memory_mapped = True

    prepare: PreprocessOptions
    size_px: int
    """The side of the square to which images are downsampled, or 0 to keep their size."""

    def __call__(self, images: ImageBatch) -> dict[str, np.ndarray]:
        return {"rgb": images.map(partial(_prepare_pixels, self))}

    @property
    def is_cacheable(self) -> bool:
        """Whether the output is cached, which is true only if the images are downsampled.

        Full-size images would fill the cache, and would load no faster than the source files.
        """
        return bool(self.size_px)


@partial(jax.jit, static_argnums=0)
def _prepare_pixels(encoder: PreparedPixels, pixels: Array) -> Array:
    images = preprocess(pixels, encoder.prepare)
    if encoder.size_px:
        images = downsample_maps(images, encoder.size_px)
    return jnp.rint(255 * images).astype(jnp.uint8)
