"""The mean, variance, skewness and kurtosis of coefficient magnitudes."""

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jbc_kernels._arrays import (
    Axes,
    check_axes,
    move_axes_last,
    resolve_image_axes,
    to_array,
    to_compute_dtype,
)
from jbc_kernels._batching import map_batch

BAND_STATISTIC_NAMES = ("mean", "variance", "skewness", "kurtosis")


def compute_moments(magnitudes: Array, counts: ArrayLike | None = None) -> Array:
    """Return the statistics [..., 4] of `BAND_STATISTIC_NAMES` over the last axis of `magnitudes`.

    If `counts` is given, only the first `counts` elements are used, and the rest are padding.
    """
    length = magnitudes.shape[-1]
    sizes = jnp.asarray(length if counts is None else counts, magnitudes.dtype)
    sizes = jnp.broadcast_to(sizes, magnitudes.shape[:-1])[..., None]
    # Deviations are divided by the mean, so that their fourth powers neither overflow nor
    # underflow. Their mean r1 is the rounding error of the first pass, and is subtracted below.
    initial_mean = lax.stop_gradient(magnitudes.sum(-1, keepdims=True) / sizes)
    scale = jnp.where(initial_mean > 1e-30, initial_mean, 1)
    z = (magnitudes - initial_mean) * (1 / scale)
    if counts is not None:
        z = jnp.where(
            lax.broadcasted_iota(jnp.int32, z.shape, z.ndim - 1) < sizes.astype(jnp.int32), z, 0
        )
    raw = jnp.stack([z, z**2, z**3, z**4], axis=-2).sum(-1) / sizes
    r1, r2, r3, r4 = jnp.split(raw, 4, axis=-1)
    m2 = r2 - r1**2
    m3 = r3 - r1 * (3 * r2 - 2 * r1**2)
    m4 = r4 - r1 * (4 * r3 - r1 * (6 * r2 - 3 * r1**2))
    # A band whose variance is within rounding error is constant, and its higher moments are set to
    # 0.
    is_constant = m2 <= (8 * jnp.finfo(z.dtype).eps) ** 2
    safe_m2 = jnp.where(is_constant, 1, m2)
    higher_moments = [
        jnp.where(is_constant, 0, value)
        for value in (m2 * scale**2, m3 / safe_m2**1.5, m4 / safe_m2**2)
    ]
    return jnp.concatenate([initial_mean + r1 * scale, *higher_moments], axis=-1)


def compute_magnitude_statistics(bands: Array) -> Array:
    """Compute `band_statistics` of `bands` without validation, for use inside another kernel."""
    return compute_moments(lax.collapse(jnp.abs(to_compute_dtype(bands)), bands.ndim - 2))


def band_statistics(band: ArrayLike, *, axes: Axes = None) -> Array:
    """Compute the mean, variance, skewness and kurtosis of the magnitudes in a band.

    These are population moments. With central moments m2, m3 and m4, the skewness is m3 / m2^1.5,
    and the kurtosis is m4 / m2², which is 3 for a Gaussian. A band of constant magnitude has
    variance, skewness and kurtosis 0.

    Args:
        band: Real or complex coefficients [..., rows, columns].
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        An array [..., 4], in the order of `BAND_STATISTIC_NAMES`.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.band_statistics(np.array([[1.0, -3.0]])).tolist()
        [2.0, 1.0, 0.0, 1.0]
    """
    values = to_array(band)
    axes = resolve_image_axes(band, axes)
    check_axes(values.shape, axes)
    return map_batch(compute_magnitude_statistics, move_axes_last(values, axes))
