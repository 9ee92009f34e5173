"""The baseline CNN of the PSOWNN paper, which converts its input to greyscale."""

from dataclasses import dataclass

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from jbc.nn.blocks import NORM_EPSILON, NORM_MOMENTUM
from jbc.nn.pooling import apply_max_pool_2x2
from jbc.nn.trunks.base import Trunk


class MeanImage(nn.Module):
    """A layer that subtracts the running per-pixel mean of all the training images."""

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Array:
        mean = self.variable("batch_stats", "mean", jnp.zeros, images.shape[1:], images.dtype)
        count = self.variable("batch_stats", "count", jnp.zeros, (), images.dtype)
        if train and not self.is_initializing():
            count.value += len(images)
            mean.value += (images - mean.value).sum(0) / count.value
        return images - mean.value


class PsownnCNN(nn.Module):
    """Three convolutions with batch norm (Nomani et al. 2022), flattened to a 1×1 grid."""

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> tuple[Array]:
        x = MeanImage(name="centre")(images.mean(-1, keepdims=True), train)
        kernel_init = nn.initializers.he_normal()
        for layer, width in enumerate((8, 16, 32), 1):
            x = nn.Conv(width, (3, 3), kernel_init=kernel_init, name=f"conv{layer}")(x)
            x = nn.BatchNorm(
                use_running_average=not train,
                momentum=NORM_MOMENTUM,
                epsilon=NORM_EPSILON,
                name=f"norm{layer}",
            )(x)
            x = nn.relu(apply_max_pool_2x2(x) if layer < 3 else x)
        x = x.reshape(len(x), 1, 1, -1)
        # Scale by 1/√(feature count). The head has one weight per feature, so one Adam step on
        # unscaled features would change a logit by several tens.
        return (x * x.shape[-1] ** -0.5,)


@dataclass(frozen=True, kw_only=True)
class PsownnTrunk(Trunk):
    """The trunk (backbone) whose network is `PsownnCNN`, the PSOWNN paper's baseline CNN."""

    family = "psownn-cnn"
    always_trained = True

    def network(self) -> PsownnCNN:
        return PsownnCNN()
