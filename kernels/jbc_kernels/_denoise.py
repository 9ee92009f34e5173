"""Median and Wiener filters, with symmetric padding (SciPy's "reflect" mode)."""

import math
from collections.abc import Iterator
from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jbc_kernels._arrays import (
    Axes,
    broadcast_option,
    check_odd,
    get_inexact_dtype,
    resolve_image_axes,
    to_compute_dtype,
    to_images,
)
from jbc_kernels._batching import map_batch, materialise
from jbc_kernels._boundary import pad_symmetric, slice_windows
from jbc_kernels._strips import apply_in_strips

# A sorting network is unrolled, so its compile time is excessive for larger windows.
_MAX_SORTING_NETWORK_SIZE = 7


def _iter_comparators(count: int) -> Iterator[tuple[int, int]]:
    """Yield the index pairs of Batcher's merge-exchange sorting network for `count` values."""
    top = 1 << max(0, (count - 1).bit_length() - 1)
    p = top
    while p:
        q, r, d = top, 0, p
        while d:
            yield from ((i, i + d) for i in range(count - d) if i & p == r)
            q, r, d = q // 2, p, q - p
        p //= 2


def _sort(values: list[Array]) -> list[Array]:
    """Sort the arrays in `values` elementwise with a sorting network."""
    values = list(values)
    for i, j in _iter_comparators(len(values)):
        values[i], values[j] = lax.min(values[i], values[j]), lax.max(values[i], values[j])
    return values


def _compute_median_by_network(padded: Array, size: int) -> Array:
    """Return the median of each `size` × `size` window of `padded`, using sorting networks."""
    # Adjacent windows reuse the sorted columns. Once the rows are also sorted, an entry's indices
    # bound its rank, so only the entries near the antidiagonal can be the median.
    ranks = [materialise(rank) for rank in _sort(slice_windows(padded, -2, size))]
    grid = [_sort(slice_windows(rank, -1, size)) for rank in ranks]
    median_rank = size * size // 2 + 1
    candidates = [
        grid[i][j]
        for i in range(size)
        for j in range(size)
        if (i + 1) * (j + 1) <= median_rank and (size - i) * (size - j) <= median_rank
    ]
    return _sort(candidates)[len(candidates) // 2]


def _compute_median_by_rank(padded: Array, size: int) -> Array:
    """Return the median of each `size` × `size` window of `padded`, by counting comparisons.

    The median is the smallest value whose rank exceeds half the number of pixels in the window.
    """

    def get_views() -> list[Array]:
        # The slices are created inside the loop body, because each loop operand would be a copy of
        # the image.
        return [
            view for row in slice_windows(padded, -2, size) for view in slice_windows(row, -1, size)
        ]

    def update_median(index: Array, median: Array) -> Array:
        row, column = divmod(index, size)
        value = lax.dynamic_slice(padded, (0 * row, row, column), median.shape)
        rank = reduce(lax.add, ((view <= value).astype(jnp.int32) for view in get_views()))
        return jnp.where((rank > size**2 // 2) & (value < median), value, median)

    return lax.fori_loop(0, size**2, update_median, reduce(lax.max, get_views()))


def _apply_median_filter(images: Array, size: int) -> Array:
    """Apply the median filter to `images` [batch, rows, columns]."""
    x = images.astype(jnp.uint8) if images.dtype == bool else images
    median = (
        _compute_median_by_network if size <= _MAX_SORTING_NETWORK_SIZE else _compute_median_by_rank
    )
    radius = size // 2
    filtered = apply_in_strips(
        lambda strip: median(pad_symmetric(strip, radius, radius), size), x, radius
    )
    return filtered.astype(images.dtype)


def _average(views: list[Array]) -> Array:
    return reduce(lax.add, views) / len(views)


def _compute_mean_and_variance(views: list[Array]) -> tuple[Array, Array]:
    """Return the elementwise mean and variance of `views`.

    The middle view is subtracted first, to avoid cancellation in bright, smooth regions.
    """
    middle = views[len(views) // 2]
    shift = _average([view - middle for view in views])
    return middle + shift, _average([(view - middle) ** 2 for view in views]) - shift**2


def _compute_local_moments(x: Array, size: int) -> tuple[Array, Array]:
    """Return the mean and variance of each `size` × `size` window of `x`."""
    columns = slice_windows(pad_symmetric(x, size // 2, size // 2), -2, size)
    column_means, column_variances = map(materialise, _compute_mean_and_variance(columns))
    # By the law of total variance, this is the between-column plus the within-column variance.
    mean, between = _compute_mean_and_variance(slice_windows(column_means, -1, size))
    return mean, materialise(between + _average(slice_windows(column_variances, -1, size)))


def _apply_wiener_filter(arrays: tuple[Array, Array | None], size: int) -> Array:
    """Apply the Wiener filter with a `size` × `size` window to a batch of images.

    `arrays` is the pair (images, noise variance). A noise variance of None is estimated per image.
    """
    images, noise = arrays
    if noise is None:
        # Unless the image is split into strips, XLA computes the moments once for both uses.
        row_variances = apply_in_strips(
            lambda x: _compute_local_moments(to_compute_dtype(x), size)[1].mean(2),
            images,
            size // 2,
        )
        noise = row_variances.mean(1)[:, None, None]

    def filter_strip(strip: Array) -> Array:
        x = to_compute_dtype(strip)
        mean, variance = _compute_local_moments(x, size)
        noise_variance = noise.astype(x.dtype)
        gain = jnp.maximum(variance - noise_variance, 0) / jnp.where(
            variance > noise_variance, variance, 1
        )
        return (mean + (x - mean) * gain).astype(get_inexact_dtype(images))

    return apply_in_strips(filter_strip, images, size // 2)


def median_filter(images: ArrayLike, size: int = 3, *, axes: Axes = None) -> Array:
    """Replace each pixel with the median of its window, as `scipy.ndimage.median_filter`.

    Args:
        images: Real images [..., rows, columns].
        size: The odd side length of the square window. Sizes above 7 are much slower.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        An array with the shape and dtype of `images`.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> impulse = np.pad([[9]], 1)
        >>> int(kernels.median_filter(impulse).max())
        0
    """
    axes = resolve_image_axes(images, axes)
    x = to_images(images, axes=axes)
    return map_batch(_apply_median_filter, x, (check_odd("size", size),), axes=axes)


def wiener_filter(
    images: ArrayLike, size: int = 3, noise: ArrayLike | None = None, *, axes: Axes = None
) -> Array:
    """Apply the locally adaptive Wiener filter.

    A pixel x becomes m + (x − m) · max(v − n, 0) / max(v, n), where m and v are the mean and
    variance of its window, and n is the noise variance.

    Args:
        images: Real images [..., rows, columns].
        size: The odd side length of the square window.
        noise: The noise variance n, as a scalar or one value per image. The default is each image's
            mean of v.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        A floating-point array with the shape of `images`.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> impulse = np.pad([[9.0]], 1)
        >>> round(float(kernels.wiener_filter(impulse, noise=4.0)[1, 1]), 3)
        5.0
    """
    axes = resolve_image_axes(images, axes)
    x = to_images(images, axes=axes)
    if isinstance(noise, int | float) and not 0 <= noise < math.inf:
        raise ValueError(f"noise is a variance and must be finite and at least 0, but is {noise}.")
    noise_variance = None
    if noise is not None:
        batch_shape = tuple(np.delete(x.shape, axes).tolist())
        noise_variance = jnp.expand_dims(broadcast_option("noise", noise, batch_shape), axes)
    return map_batch(
        _apply_wiener_filter, (x, noise_variance), (check_odd("size", size),), axes=axes
    )


def wienmed(
    images: ArrayLike, size: int = 3, noise: ArrayLike | None = None, *, axes: Axes = None
) -> Array:
    """Apply `wiener_filter`, then `median_filter`.

    Args:
        images: Real images [..., rows, columns].
        size: The odd side length of the square window of both filters.
        noise: The noise variance, as in `wiener_filter`.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        A floating-point array with the shape of `images`.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.wienmed(np.ones((2, 8, 8))).shape
        (2, 8, 8)
    """
    axes = resolve_image_axes(images, axes)
    return median_filter(wiener_filter(images, size, noise, axes=axes), size, axes=axes)
