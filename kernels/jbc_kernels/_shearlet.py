"""The fast finite shearlet transform (FFST) of Häuser and Steidl, real-valued for every shape.

Each window is the product of a radial and an angular factor. Both factors are computed from small
tables for one band at a time, because the 253 windows of a 4096 × 3328 mammogram would require 7
GB.
"""

import math
import sys
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jbc_kernels._arrays import (
    Axes,
    check_axes,
    check_image_shape,
    resolve_image_axes,
    to_compute_dtype,
    to_images,
    to_images_axes_last,
)
from jbc_kernels._batching import map_batch, materialise
from jbc_kernels._moments import compute_magnitude_statistics
from jbc_kernels._spectral import (
    compute_centred_spectrum,
    compute_meyer_ramp,
    compute_meyer_taper,
    compute_signed_frequencies,
)

MIN_IMAGE_SIZE = 4


def _count_directions(shape: Sequence[int]) -> list[int]:
    """Return the number of directions at each scale, coarsest first, for images of `shape`."""
    scales = int(math.log2(max(check_image_shape(shape, MIN_IMAGE_SIZE))) // 2)
    return [2 ** (scale + 2) for scale in range(scales)]


def _count_bands(shape: Sequence[int]) -> int:
    """Return the number of bands, including the low-pass band, for images of `shape`."""
    return 1 + sum(_count_directions(shape))


def _compute_pseudo_angle(row_frequency: Array, column_frequency: Array) -> Array:
    """Return the orientation of each frequency as a pseudo-angle, where 0 to 4 spans 180°.

    Within each frequency cone, the pseudo-angle is linear in the slope.
    """
    is_horizontal = jnp.abs(column_frequency) >= jnp.abs(row_frequency)
    dominant = jnp.where(is_horizontal, column_frequency, row_frequency)
    slope = jnp.where(is_horizontal, row_frequency, -column_frequency) / jnp.where(
        dominant == 0, 1, dominant
    )
    return materialise(slope + jnp.where(is_horizontal, 1, 3).astype(slope.dtype))


def _build_window_function(shape: tuple[int, int], dtype: np.dtype) -> Callable[[Array], Array]:
    """Return a function from a band index to the band's window [1, rows, columns].

    The window is sampled on the frequency grid of a real FFT of an image of `shape`.
    """
    directions = _count_directions(shape)
    max_frequency = 2.0 ** (2 * len(directions) - 1)
    row_frequency, column_frequency = (
        compute_signed_frequencies(n) * max_frequency / (n // 2) for n in shape
    )
    column_frequency = column_frequency[: shape[1] // 2 + 1]

    def build_radial_table(omega: np.ndarray) -> Array:
        low_passes = [
            compute_meyer_taper(2 * np.abs(omega) / 4**j - 1) ** 2
            for j in range(len(directions) + 1)
        ]
        return jnp.asarray(np.diff(low_passes, axis=0, prepend=0).clip(0), dtype)

    row_radial = build_radial_table(row_frequency)
    column_radial = build_radial_table(column_frequency)
    rows = jnp.asarray(row_frequency, dtype)[:, None]
    columns = jnp.asarray(column_frequency, dtype)[None]
    # Along an axis of even length, the Nyquist frequency aliases its negative and so has two
    # directions. Averaging both keeps every window symmetric, and therefore every band real.
    aliases = [
        jnp.where(omega == -max_frequency, max_frequency, omega) if n % 2 == 0 else omega
        for omega, n in zip((rows, columns), shape, strict=True)
    ]
    angles = _compute_pseudo_angle(rows, columns), _compute_pseudo_angle(*aliases)
    bands = [(ring, n, k) for ring, n in enumerate([1, *directions]) for k in range(n)]
    table = jnp.asarray(bands, jnp.int32)

    def compute_window(band: Array) -> Array:
        ring, (count, centre) = table[band, 0], table[band, 1:].astype(dtype)
        is_horizontal = jnp.abs(columns) >= jnp.abs(rows)
        radial = jnp.where(is_horizontal, column_radial[ring][None], row_radial[ring][:, None])
        distances = (jnp.abs(angle * (count / 4) - centre) for angle in angles)
        angular = (
            sum(
                compute_meyer_ramp(1 - jnp.minimum(distance, count - distance))
                for distance in distances
            )
            / 2
        )
        return jnp.sqrt(radial * jnp.where(ring == 0, 1, angular))[None]

    return compute_window


def _apply_window(spectrum: Array, window: Array) -> Array:
    """Multiply the complex `spectrum` by the real `window`."""
    weights = materialise(window)
    return lax.complex(spectrum.real * weights, spectrum.imag * weights)


def _build_band_function(images: Array) -> Callable[[Array], Array]:
    """Return a function from a band index to that shearlet band of `images`."""
    x = to_compute_dtype(images)
    shape = check_image_shape(images.shape)
    spectrum = compute_centred_spectrum(x)
    window = _build_window_function(shape, x.dtype)
    return lambda band: jnp.fft.irfft2(_apply_window(spectrum, window(band)), shape)


def _transform_batch(images: Array) -> Array:
    """Compute the shearlet coefficients of `images` [batch, rows, columns]."""
    compute_band = _build_band_function(images)
    count = _count_bands(images.shape)
    # Every band is overwritten. Initialising from `images` gives the buffer their sharding.
    coeffs = jnp.broadcast_to(
        to_compute_dtype(images)[:, None], (len(images), count, *images.shape[1:])
    )
    return lax.fori_loop(
        0,
        count,
        lambda band, buffer: lax.dynamic_update_index_in_dim(buffer, compute_band(band), band, 1),
        coeffs,
    )


def _compute_batch_statistics(images: Array) -> Array:
    """Compute the statistics [batch, bands, 4] of the shearlet bands of `images`."""
    compute_band = _build_band_function(images)
    bands = jnp.arange(_count_bands(images.shape))
    return lax.map(lambda band: compute_magnitude_statistics(compute_band(band)), bands).swapaxes(
        0, 1
    )


def _invert_batch(coeffs: Array) -> Array:
    """Return the images [batch, rows, columns] for `coeffs`, by applying the adjoint transform."""
    bands = to_compute_dtype(coeffs)
    shape = check_image_shape(coeffs.shape)
    window = _build_window_function(shape, bands.dtype)

    def compute_band_spectrum(band: Array) -> Array:
        values = lax.dynamic_index_in_dim(bands, band, 1, keepdims=False)
        return _apply_window(jnp.fft.rfft2(values), window(band))

    total = lax.fori_loop(
        1,
        bands.shape[1],
        lambda band, partial_sum: partial_sum + compute_band_spectrum(band),
        compute_band_spectrum(jnp.int32(0)),
    )
    return jnp.fft.irfft2(total, shape)


def shearlet(images: ArrayLike, *, axes: Axes = None) -> Array:
    """Compute the undecimated finite shearlet transform (Häuser and Steidl), a tight frame.

    There are ⌊½ log2 max(rows, columns)⌋ scales. Band 0 is the low-pass band, and scale j has
    2^(j+2) directions.

    Args:
        images: Real images [..., rows, columns]. Both lengths must be at least 4.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        Real coefficients [..., bands, rows, columns], in the order of `shearlet_band_names`.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.shearlet(np.eye(8)).shape
        (5, 8, 8)
    """
    # The loop over bands already limits the working set, and chunks would only copy the result.
    return map_batch(
        _transform_batch,
        to_images_axes_last(images, resolve_image_axes(images, axes), MIN_IMAGE_SIZE),
        chunk=sys.maxsize,
    )


def inverse_shearlet(coeffs: ArrayLike) -> Array:
    """Invert `shearlet` by applying its adjoint.

    Args:
        coeffs: Real coefficients [..., bands, rows, columns].

    Returns:
        Images [..., rows, columns]; for modified `coeffs`, the least-squares solution.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> restored = kernels.inverse_shearlet(kernels.shearlet(np.eye(8)))
        >>> np.allclose(restored, np.eye(8), atol=1e-5)
        True
    """
    bands = to_images(coeffs, MIN_IMAGE_SIZE)
    (actual_count,) = check_axes(bands.shape, [-3])
    expected_count = _count_bands(bands.shape)
    if actual_count != expected_count:
        raise ValueError(
            f"Axis -3 has {actual_count} bands, but images of shape {bands.shape[-2:]} have "
            f"{expected_count} bands. Pass coeffs with the shape that shearlet returns."
        )
    return map_batch(_invert_batch, bands, axes=(-3, -2, -1), chunk=sys.maxsize)


def shearlet_statistics(images: ArrayLike, *, axes: Axes = None) -> Array:
    """Compute `band_statistics` of each shearlet band, with one band in memory at a time.

    Args:
        images: Real images [..., rows, columns]. Both lengths must be at least 4.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        An array [..., bands, 4], with the bands in the order of `shearlet_band_names`.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.shearlet_statistics(np.eye(8)).shape
        (5, 4)
    """
    return map_batch(
        _compute_batch_statistics,
        to_images_axes_last(images, resolve_image_axes(images, axes), MIN_IMAGE_SIZE),
    )


def shearlet_band_names(shape: Sequence[int]) -> list[str]:
    """Return the names of the bands of `shearlet` and `shearlet_statistics`.

    Args:
        shape: The shape [..., rows, columns] of the images.

    Returns:
        "low", then "s{scale}_d{direction}" for each directional band.

    Example:
        >>> import jbc_kernels as kernels
        >>> kernels.shearlet_band_names((8, 8))
        ['low', 's0_d00', 's0_d01', 's0_d02', 's0_d03']
    """
    scales = enumerate(_count_directions(shape))
    return ["low", *(f"s{scale}_d{k:02}" for scale, count in scales for k in range(count))]
