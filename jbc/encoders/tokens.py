"""The encoder of a frozen trunk's token grids, which are the input of a segmentation network."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import jax
import numpy as np
from jax import Array

from jbc.config.encoding import EncoderOptions
from jbc.config.trunk_defaults import choose_dtype, get_patch_size
from jbc.encoders.base import Encoder
from jbc.encoders.batch import ImageBatch, Size
from jbc.encoders.feature_keys import FeatureKey
from jbc.encoders.trunk_encoder import cast_to_float16
from jbc.io.images import resize_to_rgb_array
from jbc.nn.trunks import LoadedTrunk, Outputs, VitTrunk

GRIDS = FeatureKey("tokens", "grids").name
"""The feature name of each image's tokens, float16 [n, 2, rows, columns, channels].

Axis 1 indexes the original image and the horizontal flip.
"""
GRID_BOX = FeatureKey("tokens", "box").name
"""The feature name of the image region [n, 4] under the token grid, as in `Content.relative_box`.
"""
# The size of a grid cell for a convolutional trunk, which has no patch size.
_DEFAULT_PATCH_SIZE_PX = 14


@dataclass(frozen=True)
class TokenGrids(Encoder):
    """Outputs the feature maps of `trunk`, resampled to one grid and concatenated by channel."""

    reads_originals = True
    is_memory_mapped = True

    trunk: LoadedTrunk
    size: Size
    grey: bool
    """Whether images are converted to greyscale, which removes Doppler overlays and tints."""
    dtype: str

    def __call__(self, images: ImageBatch) -> dict[str, np.ndarray]:
        resized_images, boxes = [], []
        for content in images.read_contents():
            image = content.image.convert("L") if self.grey else content.image
            resized_images.append(resize_to_rgb_array(image, self.size))
            boxes.append(content.relative_box)
        pixels = np.stack(resized_images)
        grids = [
            np.concatenate(self._run_trunk(flip).grids, axis=-1)
            for flip in (pixels, pixels[:, :, ::-1])
        ]
        return {"grids": np.stack(grids, axis=1), "box": np.stack(boxes)}

    def get_group_size(self, size: Size) -> int:
        return self.trunk.trunk.get_group_size(self.size)

    @cached_property
    def _run_trunk(self) -> Callable[[np.ndarray], Outputs]:
        trunk = self.trunk.trunk
        patch_px = get_patch_size(trunk) or _DEFAULT_PATCH_SIZE_PX
        row_count, column_count = (max(1, size_px // patch_px) for size_px in self.size)
        return trunk.build_inference_function(
            self.trunk.variables, dtype=self.dtype, summarise=_GridResizer(row_count, column_count)
        )


def build_token_encoder(options: EncoderOptions, loaded: LoadedTrunk) -> TokenGrids:
    """Build the encoder of a transformer's middle and last blocks, or of all stages of a CNN."""
    trunk = loaded.trunk
    if isinstance(trunk, VitTrunk):
        middle_block = max(1, trunk.depth // 2)
        trunk = replace(trunk, blocks=tuple(sorted({middle_block, trunk.depth})))
    height, width = options.masks.size
    return TokenGrids(
        replace(loaded, trunk=trunk),
        size=trunk.input_size((height, width)),
        grey=options.masks.colour == "drop",
        dtype=choose_dtype(options.robust.dtype, trunk),
    )


@dataclass(frozen=True)
class _GridResizer:
    """Resizes a feature map [n, h, w, C] to `row_count` × `column_count`, in float16."""

    row_count: int
    column_count: int

    def __call__(self, grid: Array, level: int) -> Array:
        shape = (len(grid), self.row_count, self.column_count, grid.shape[-1])
        return cast_to_float16(jax.image.resize(grid, shape, "linear"))
