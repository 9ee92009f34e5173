"""Residual blocks, y = ReLU(F(x) + shortcut(x)), on NHWC feature maps (He et al. 2016).

The last batch-norm scale of each F is initialised to zero, so F(x) = 0 before training.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jbc.nn.convolution import convolve

NORM_EPSILON = 1e-5
NORM_MOMENTUM = 0.9  # The weight of the running value, which equals momentum=0.1 in PyTorch.
LAST_LAYER = "last"


class _BatchNorm(nn.Module):
    """A `flax.linen.BatchNorm` layer that is computed as one multiply-add.

    The gradient of this form needs fewer passes over memory.
    """

    initial_scale: float

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        shape, reduction_axes = x.shape[-1:], tuple(range(x.ndim - 1))
        scale_init = nn.initializers.constant(self.initial_scale)
        scale = self.param("scale", scale_init, shape, jnp.float32)
        bias = self.param("bias", nn.initializers.zeros, shape, jnp.float32)
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        running_variance = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        mean, variance = running_mean.value, running_variance.value
        if train:
            mean = x.mean(reduction_axes)
            variance = jnp.maximum((x * x).mean(reduction_axes) - mean * mean, 0)
        if train and not self.is_initializing():
            for running, batch_value in ((running_mean, mean), (running_variance, variance)):
                running.value = NORM_MOMENTUM * running.value + (1 - NORM_MOMENTUM) * batch_value
        gain = scale * jax.lax.rsqrt(variance + NORM_EPSILON)
        return x * gain + (bias - mean * gain)


class ConvNorm(nn.Module):
    """A `size`×`size` convolution to `width` channels without bias, followed by batch norm."""

    width: int
    size: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        def apply_kernel(x: jax.Array, kernel: jax.Array, *_: object, **__: object) -> jax.Array:
            return convolve(x, kernel, self.stride, train)

        x = nn.Conv(
            self.width,
            (self.size, self.size),
            use_bias=False,
            conv_general_dilated=apply_kernel,
            kernel_init=nn.initializers.variance_scaling(2.0, "fan_in", "normal"),
            name="conv",
        )(x)
        return _BatchNorm(0.0 if self.name == LAST_LAYER else 1.0, name="norm")(x, train)


def _add_shortcut(x: jax.Array, residual: jax.Array, stride: int, train: bool) -> jax.Array:
    """Return ReLU(`residual` + `x`), projecting `x` by a 1×1 convolution if the shapes differ."""
    width = residual.shape[-1]
    if stride != 1 or x.shape[-1] != width:
        x = ConvNorm(width, 1, stride, name="shortcut")(x, train)
    return nn.relu(residual + x)


class BasicBlock(nn.Module):
    """The residual block of ResNet-18 and ResNet-34: two 3×3 convolutions.

    Args:
        width: The number of output channels.
        stride: The stride of the first convolution and of the shortcut.

    Returns:
        When called with `x` [B, H, W, C] and `train`, maps [B, ⌈H/stride⌉, ⌈W/stride⌉, width].

    Example:
        >>> block, x = BasicBlock(width=8, stride=2), jnp.ones((1, 4, 4, 3))
        >>> y, variables = jax.jit(block.init_with_output)(jax.random.key(0), x)
        >>> y.shape
        (1, 2, 2, 8)
    """

    width: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        y = nn.relu(ConvNorm(self.width, 3, self.stride, name="first")(x, train))
        y = ConvNorm(self.width, 3, name=LAST_LAYER)(y, train)
        return _add_shortcut(x, y, self.stride, train)


class BottleneckBlock(nn.Module):
    """The residual block of ResNet-50 and ResNet-152: 1×1, 3×3 and 1×1 convolutions.

    Args:
        width: The number of bottleneck channels. The output has four times as many.
        stride: The stride of the 3×3 convolution, as in torchvision, and of the shortcut.

    Returns:
        When called with `x` [B, H, W, C] and `train`, maps [B, ⌈H/stride⌉, ⌈W/stride⌉, 4 * width].

    Example:
        >>> block, x = BottleneckBlock(width=2), jnp.ones((1, 4, 4, 8))
        >>> y, variables = jax.jit(block.init_with_output)(jax.random.key(0), x)
        >>> y.shape
        (1, 4, 4, 8)
    """

    width: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        y = nn.relu(ConvNorm(self.width, 1, name="first")(x, train))
        y = nn.relu(ConvNorm(self.width, 3, self.stride, name="middle")(y, train))
        y = ConvNorm(4 * self.width, 1, name=LAST_LAYER)(y, train)
        return _add_shortcut(x, y, self.stride, train)


class CascadedBlock(nn.Module):
    """A residual block of three densely connected 3×3 convolutions.

    Each convolution reads the concatenation of the block's input and all the earlier outputs.

    Args:
        width: The number of output channels of each convolution.
        stride: The downsampling factor. Concatenation needs maps of one size, so average pooling
            downsamples after the last convolution.

    Returns:
        When called with `x` [B, H, W, C] and `train`, maps [B, ⌈H/stride⌉, ⌈W/stride⌉, width].

    Example:
        >>> block, x = CascadedBlock(width=4), jnp.ones((1, 4, 4, 4))
        >>> y, variables = jax.jit(block.init_with_output)(jax.random.key(0), x)
        >>> y.shape
        (1, 4, 4, 4)
    """

    width: int
    stride: int = 1

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        features = x
        for name in ("first", "middle"):
            y = nn.relu(ConvNorm(self.width, 3, name=name)(features, train))
            features = jnp.concatenate([features, y], axis=-1)
        y = ConvNorm(self.width, 3, name=LAST_LAYER)(features, train)
        if self.stride != 1:
            window = (self.stride, self.stride)
            y = nn.avg_pool(y, window, window, "SAME", count_include_pad=False)
        return _add_shortcut(x, y, self.stride, train)
