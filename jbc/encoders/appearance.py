"""The encoder of coarse image statistics, which serve only for out-of-distribution detection."""

from dataclasses import dataclass

import numpy as np

from jbc.encoders.base import Encoder
from jbc.encoders.batch import ImageBatch
from jbc.imaging.appearance import compute_appearance_statistics


@dataclass(frozen=True)
class AppearanceEncoder(Encoder):
    """Outputs `statistics`: the result of `compute_appearance_statistics` for each image."""

    def __call__(self, images: ImageBatch) -> dict[str, np.ndarray]:
        return {"statistics": compute_appearance_statistics(images.pixels)}
