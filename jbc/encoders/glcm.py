"""The encoder of grey-level co-occurrence matrix (GLCM) features at native resolution."""

from dataclasses import dataclass

import numpy as np

from jbc.encoders.base import VECTOR, Encoder
from jbc.encoders.batch import ImageBatch
from jbc.features import FeatureOptions, masked_glcm_features
from jbc.imaging.preprocess import PreprocessOptions
from jbc.runtime.padding import pad_to, round_up

_SMALL_BUCKET_PX = 128
_LARGE_BUCKET_PX = 512


@dataclass(frozen=True)
class UnresizedGlcm(Encoder):
    """Outputs the GLCM features of each image or lesion crop, computed before any resizing."""

    reads_originals = True

    prepare: PreprocessOptions
    options: FeatureOptions

    def __call__(self, images: ImageBatch) -> dict[str, np.ndarray]:
        rows = [self._compute_features(pixels) for pixels in images.iter_original_pixels()]
        return {VECTOR: np.concatenate(rows)}

    def _compute_features(self, pixels: np.ndarray) -> np.ndarray:
        """Return the features [1, D] of uint8 `pixels` [H, W, 3].

        The image is padded to a size bucket and masked, which limits the number of compilations.
        """
        is_small = max(pixels.shape) <= _SMALL_BUCKET_PX
        bucket_px = _SMALL_BUCKET_PX if is_small else _LARGE_BUCKET_PX
        padded_size = [round_up(size_px, bucket_px) for size_px in pixels.shape[:2]]
        mask = pad_to(np.ones(pixels.shape[:2], bool), *padded_size)
        # Symmetric padding matches the boundary mode of the preprocessing filters.
        pixels = pad_to(pixels, *padded_size, mode="symmetric")
        return masked_glcm_features(pixels[None], mask[None], self.prepare, self.options)
