"""A small residual trunk of cascaded blocks, without pretrained weights."""

from dataclasses import dataclass

import flax.linen as nn
import jax

from jbc.nn.blocks import CascadedBlock, ConvNorm
from jbc.nn.trunks.residual import STAGES, ResidualTrunk, Stages, apply_optional_head, apply_stem


class CascadedNet(nn.Module):
    """A four-stage network with one `CascadedBlock` per stage, of 32, 64, 128 and 256 channels.

    Args:
        num_classes: The number of logits, or None to return feature maps.
        stage_indices: The zero-based stages to run. Unless stage 0 is included, the input is the
            feature map of the preceding stage.

    Returns:
        When called with normalised `images` [B, H, W, 3] and `train`, logits [B, num_classes] or a
        tuple of the stages' feature maps, at strides of 4, 8, 16 and 32.

    Example:
        >>> import numpy as np
        >>> from jbc.nn import load_trunk
        >>> variables = load_trunk("cascaded", "random", jax.random.key(0), num_classes=2)
        >>> images = np.zeros((1, 32, 32, 3), np.float32)
        >>> jax.jit(CascadedNet(num_classes=2).apply)(variables, images).shape
        (1, 2)
    """

    num_classes: int | None = None
    stage_indices: range = STAGES

    @nn.compact
    def __call__(self, images: jax.Array, train: bool = False) -> jax.Array | Stages:
        x = apply_stem(images, 32, train) if 0 in self.stage_indices else images
        stages = []
        for stage in self.stage_indices:
            width = 32 * 2**stage
            if stage > 0:
                x = nn.relu(ConvNorm(width, 3, 2, name=f"reduce{stage + 1}")(x, train))
            x = CascadedBlock(width, name=f"stage{stage + 1}_0")(x, train)
            stages.append(x)
        return apply_optional_head(stages, self.num_classes)


@dataclass(frozen=True, kw_only=True)
class CascadedTrunk(ResidualTrunk):
    """The trunk (backbone) whose network is `CascadedNet`, a small four-stage residual CNN."""

    family = "cascaded"

    def network(self) -> CascadedNet:
        return CascadedNet(self.num_classes)
