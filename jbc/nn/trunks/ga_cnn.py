"""The nine-layer CNN of the GA-CNN method, which converts its input to greyscale."""

from dataclasses import dataclass

import flax.linen as nn
from jax import Array

from jbc.errors import InputError
from jbc.nn.pooling import apply_max_pool_2x2
from jbc.nn.trunks.base import Size, Trunk

_MIN_SIZE_PX = 50


class NineLayerCNN(nn.Module):
    """GA-CNN's network without its output layer, which maps 50×50 pixels to a 1×1×32 grid."""

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> tuple[Array]:
        if min(images.shape[1:3]) < _MIN_SIZE_PX:
            raise InputError(
                f"The ga-cnn trunk requires images of at least {_MIN_SIZE_PX}×{_MIN_SIZE_PX} "
                f"pixels, got {images.shape[1]}×{images.shape[2]}. "
                f"Use --set network.side={_MIN_SIZE_PX}.",
                code="trunk_input_too_small",
            )
        x = images.mean(-1, keepdims=True)
        kernel_init = nn.initializers.he_normal()
        for layer, (width, size) in enumerate([(20, 3), (32, 5), (32, 3), (32, 4)], 1):
            x = nn.Conv(
                width, (size, size), padding="VALID", kernel_init=kernel_init, name=f"conv{layer}"
            )(x)
            x = nn.relu(apply_max_pool_2x2(x) if layer < 4 else x)
        return (x,)


@dataclass(frozen=True, kw_only=True)
class NineLayerTrunk(Trunk):
    """The trunk (backbone) whose network is `NineLayerCNN`, the CNN of the GA-CNN method."""

    family = "ga-cnn"
    always_trained = True

    def network(self) -> NineLayerCNN:
        return NineLayerCNN()

    def input_size(self, requested_size: Size) -> Size:
        height, width = requested_size
        return max(height, _MIN_SIZE_PX), max(width, _MIN_SIZE_PX)
