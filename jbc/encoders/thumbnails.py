"""The encoder of the greyscale thumbnails from which eigen-images are computed."""

from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax import Array

from jbc.encoders.base import Encoder
from jbc.encoders.batch import ImageBatch
from jbc.imaging.colour import to_grey
from jbc.imaging.preprocess import PreprocessOptions, preprocess
from jbc.nn.pooling import downsample_maps

_THUMBNAIL_SIZE_PX = 64


@dataclass(frozen=True)
class Thumbnails(Encoder):
    """Outputs `grey`: each preprocessed image at 64×64 pixels, flattened to [n, 4096]."""

    prepare: PreprocessOptions

    def __call__(self, images: ImageBatch) -> dict[str, np.ndarray]:
        return {"grey": images.map(partial(_compute_thumbnails, self.prepare))}


@partial(jax.jit, static_argnums=0)
def _compute_thumbnails(prepare: PreprocessOptions, pixels: Array) -> Array:
    thumbnails = downsample_maps(preprocess(pixels, prepare), _THUMBNAIL_SIZE_PX)
    return to_grey(thumbnails).reshape(len(pixels), -1)
