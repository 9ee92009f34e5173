"""The encoder of content geometry, which aligns a heatmap with its source image."""

from dataclasses import dataclass

import numpy as np

from jbc.encoders.base import Encoder
from jbc.encoders.batch import ImageBatch
from jbc.encoders.feature_keys import FeatureKey
from jbc.imaging.planes import resize

CONTENT_BOX = FeatureKey("content", "box").name
"""The feature name of each image's `Content.relative_box`, [n, 4]."""
CONTENT_FRAME = FeatureKey("content", "frame").name
"""The feature name of each image's box from `Framing.compute_content_frame`, [n, 4]."""
FILL_FRACTIONS = FeatureKey("content", "fill_fractions").name
"""The feature name of the inpainted fraction of each content grid cell, [n, rows, columns]."""
_GRID_SHAPE = 64, 64


@dataclass(frozen=True)
class ContentGeometry(Encoder):
    """Outputs the position of each image's content, and the regions that were inpainted."""

    def __call__(self, images: ImageBatch) -> dict[str, np.ndarray]:
        boxes, frames = np.zeros((2, len(images.refs), 4))
        fill_fractions = np.zeros((len(images.refs), *_GRID_SHAPE), np.float32)
        for row, content in enumerate(images.read_contents()):
            boxes[row] = content.relative_box
            frames[row] = images.framing.compute_content_frame(content)
            if content.fill_mask is not None:
                fill_fractions[row] = resize(content.fill_mask, _GRID_SHAPE)
        return {"box": boxes, "frame": frames, "fill_fractions": fill_fractions}
