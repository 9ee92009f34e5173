"""Apply the trained mask networks of a run to images."""

import logging
from dataclasses import dataclass

import numpy as np

from jbc.encoders.batch import ImageBatch
from jbc.encoders.tokens import TokenGrids
from jbc.io.images import ImageRef, open_image
from jbc.io.images.scale import read_declared_mpp
from jbc.segmentation import pixel_network, token_head
from jbc.segmentation.network import Params
from jbc.segmentation.scale import TrainingScale, choose_zoom, resample_image

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segmenter:
    """An ensemble of mask networks, with one member for each cross-validation fold."""

    folds: tuple[Params, ...]
    """The parameters of each cross-validation fold's mask network."""
    tokens: TokenGrids | None
    """The encoder of a token head's input, or None for a pixel network."""
    scales: tuple[TrainingScale, ...] = ()
    """The training scale of each fold, or () for token heads and for run formats 1 to 3."""
    default_mpp: float = 0
    """The microns per pixel of images that do not declare a scale, or 0 if unknown."""

    @property
    def threshold(self) -> float:
        """The probability above which a pixel is foreground."""
        return token_head.MASK_THRESHOLD if self.tokens else pixel_network.MASK_THRESHOLD

    def predict_probabilities(
        self, image: ImageRef, fold: int | None = None, grids: np.ndarray | None = None
    ) -> np.ndarray:
        """Return a foreground probability map of `image`, at the network's output resolution.

        `fold` is counted from 1, and None averages all folds. `grids` are the tokens of `image`,
        which are computed if omitted.
        """
        members = self.folds if fold is None else self.folds[fold - 1 : fold]
        if self.tokens is None:
            pixels = self._read_at_training_scale(image, fold or 1)
            maps = [pixel_network.predict_probabilities(params, pixels) for params in members]
            return np.mean(maps, axis=0)
        if grids is None:
            (grids,) = self.tokens(ImageBatch([image], self.tokens.size))["grids"]
        return token_head.predict_mask_probabilities(members, grids)

    def _read_at_training_scale(self, image: ImageRef, fold: int) -> np.ndarray:
        """Return `image` as uint8 [H, W, 3], resampled to any recorded training scale of `fold`."""
        pixels = np.asarray(open_image(image))
        if not self.scales:
            return pixels
        mpp = read_declared_mpp(image) or self.default_mpp
        zoom = choose_zoom(pixels, mpp, self.scales[fold - 1])
        if zoom != 1:
            log.info("Resizing an image by %.3g, to the network's training scale.", zoom)
        return resample_image(pixels, zoom)
