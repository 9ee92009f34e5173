"""Spatial pooling of NHWC feature maps."""

from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

Pooling = Literal["mean", "spread", "centre"]
# This offset stops the logarithm from amplifying rounding errors in a constant channel.
_STD_OFFSET = 0.01
# The standard deviation of the "centre" window, as a fraction of the feature map's size.
_CENTRE_WINDOW_SIGMA = 0.2


def pool_stages(stages: Sequence[Array], pooling: Pooling = "mean") -> Array:
    """Pool each feature map [B, H, W, C] in `stages` over space, and concatenate the channels.

    "mean" is the average, and "centre" the Gaussian-weighted average. "spread" is the log standard
    deviation of each channel minus the mean of that value over the stage's channels, so "spread" is
    invariant to contrast.
    """
    return jnp.concatenate([_pool_maps(stage, pooling) for stage in stages], axis=-1)


def _pool_maps(maps: Array, pooling: Pooling) -> Array:
    """Reduce `maps` [B, H, W, C] to [B, C] by `pooling`."""
    if pooling == "centre":
        window = jnp.asarray(build_centre_window(*maps.shape[1:3]), maps.dtype)
        return (maps * (window / window.sum())[..., None]).sum((1, 2))
    mean = maps.mean((1, 2))
    if pooling == "mean":
        return mean
    variance = ((maps - mean[:, None, None]) ** 2).mean((1, 2))
    log_std = jnp.log(jnp.sqrt(variance + 1e-12) + _STD_OFFSET)
    return log_std - log_std.mean(-1, keepdims=True)


def build_centre_window(height: int, width: int) -> np.ndarray:
    """Return the unnormalised Gaussian weights [height, width] of "centre" pooling."""
    rows, columns = ((np.arange(length) + 0.5) / length - 0.5 for length in (height, width))
    return np.exp(-(rows[:, None] ** 2 + columns**2) / (2 * _CENTRE_WINDOW_SIGMA**2))


def attribute_spread_pooling(
    grid: np.ndarray, coefficients: np.ndarray, baseline: np.ndarray
) -> np.ndarray:
    """Return each position's contribution to a linear function of the "spread" pooling of `grid`.

    `grid` has shape [H, W, C], and the result [H, W] is defined up to a constant. `coefficients`
    [C] are the function's weights. The logarithm is linearised by the secant from the pooled
    `baseline` [C], because the tangent would understate a small lesion that causes most of a
    channel's variance.
    """
    squared_deviations = np.square(grid - grid.mean((0, 1)))
    std = np.sqrt(squared_deviations.mean((0, 1))) + _STD_OFFSET
    baseline_std = np.exp(baseline + np.log(std).mean()).clip(_STD_OFFSET)
    secant = 1 / (np.sqrt(std * baseline_std) * (std + baseline_std - 2 * _STD_OFFSET) + 1e-9)
    channel_weights = secant * (coefficients - coefficients.mean())
    return squared_deviations @ channel_weights.astype(squared_deviations.dtype)


def downsample_maps(maps: Array, size: int) -> Array:
    """Resize `maps` [B, H, W, C] to [B, size, size, C], bilinearly with antialiasing."""
    return jax.image.resize(maps, (len(maps), size, size, maps.shape[-1]), "linear")


def apply_max_pool_2x2(x: Array) -> Array:
    """Max-pool NHWC `x` in 2×2 windows. The CPU gradient is faster than that of `nn.max_pool`."""
    height, width = x.shape[1] // 2, x.shape[2] // 2
    windows = x[:, : 2 * height, : 2 * width].reshape(len(x), height, 2, width, 2, -1)
    rows = jnp.maximum(windows[:, :, 0], windows[:, :, 1])
    return jnp.maximum(rows[:, :, :, 0], rows[:, :, :, 1])
