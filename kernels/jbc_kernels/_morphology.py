"""Greyscale morphology with flat footprints and symmetric padding (SciPy's "reflect" mode).

A footprint is the radius of a disc, or a 2-D boolean array with odd side lengths. Results have the
dtype of the input.
"""

import warnings
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jbc_kernels._arrays import (
    Axes,
    check_count,
    check_odd,
    check_overflow,
    get_concrete_range,
    is_outside_unit_range,
    resolve_image_axes,
    to_array,
    to_images,
)
from jbc_kernels._batching import map_batch, materialise
from jbc_kernels._boundary import pad_symmetric
from jbc_kernels._strips import apply_in_strips

Footprint = int | np.ndarray


class _Runs(NamedTuple):
    """A footprint encoded as vertical runs, each a tuple (column, first row, length)."""

    shape: tuple[int, int]
    runs: tuple[tuple[int, int, int], ...]

    def rotate_180(self) -> "_Runs":
        """Return the footprint rotated by 180°."""
        rows, columns = self.shape
        runs = tuple(
            (columns - 1 - column, rows - top - length, length) for column, top, length in self.runs
        )
        return _Runs(self.shape, runs)


def disc(radius: int) -> np.ndarray:
    """Create a disc-shaped footprint, as `skimage.morphology.disk`.

    Args:
        radius: The radius in pixels, a non-negative integer.

    Returns:
        A boolean array [2 · radius + 1, 2 · radius + 1], true within `radius` of the centre.

    Example:
        >>> import jbc_kernels as kernels
        >>> kernels.disc(1).astype(int).tolist()
        [[0, 1, 0], [1, 1, 1], [0, 1, 0]]
    """
    offsets = np.arange(-check_count("radius", radius, 0), radius + 1)
    return offsets[:, None] ** 2 + offsets**2 <= radius**2


def _encode_footprint(footprint: Footprint) -> _Runs:
    """Validate `footprint`, and return the footprint encoded as vertical runs."""
    mask = (
        disc(footprint) if isinstance(footprint, int | np.integer) else np.asarray(footprint, bool)
    )
    if mask.ndim != 2 or not mask.any():
        raise ValueError(
            "footprint must be an integer radius or a 2-D array with at least one true "
            f"pixel, but has shape {mask.shape} and {mask.sum()} true pixels."
        )
    rows, columns = (
        check_odd(f"Axis {axis} of the footprint", length) for axis, length in enumerate(mask.shape)
    )
    edges = np.argwhere(np.diff(mask.T, prepend=False, append=False)).reshape(-1, 4).tolist()
    return _Runs((rows, columns), tuple((column, top, end - top) for column, top, _, end in edges))


def _reduce_over_runs(
    x: Array, footprint: _Runs, reducer: Callable[[Array, Array], Array]
) -> Array:
    """Reduce `x` over `footprint` with `reducer`, which is `lax.min` or `lax.max`.

    This is a sparse-table query: every run is the union of two runs whose length is a power of two,
    and the reductions over those lengths are precomputed.
    """
    rows, columns = x.shape[1:]

    @cache
    def build_table(span: int) -> Array:
        if span == 1:
            return pad_symmetric(x, footprint.shape[0] // 2, footprint.shape[1] // 2)
        # Skip the table of half this span if no run uses it, because combining four slices of a
        # smaller table costs less than storing that table.
        step = max(1, span // 4) if span // 2 not in spans else span // 2
        source = build_table(step)
        count = source.shape[1] - span + step
        return materialise(
            reduce(reducer, (source[:, j : j + count] for j in range(0, span, step)))
        )

    def round_down_to_power_of_two(length: int) -> int:
        return 1 << (length.bit_length() - 1)

    spans = {round_down_to_power_of_two(length) for _, _, length in footprint.runs}
    views = [
        build_table(round_down_to_power_of_two(length))[
            :, start : start + rows, column : column + columns
        ]
        for column, top, length in footprint.runs
        for start in {top, top + length - round_down_to_power_of_two(length)}
    ]
    return reduce(reducer, views)


@partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _compute_extremum(
    x: Array, footprint: _Runs, reducer: Callable[[Array, Array], Array]
) -> Array:
    """Compute the minimum or maximum of `x` over `footprint`, propagating NaN.

    Float32 values are compared as order-preserving int32 keys, because NaN-aware comparisons take
    twice as long.
    """
    if x.dtype != jnp.float32:
        return _reduce_over_runs(x, footprint, reducer)
    limits = np.iinfo(np.int32)

    def flip_negatives(bits: Array) -> Array:
        return bits ^ ((bits >> 31) & limits.max)

    # NaN maps to the extreme key, so that it propagates. Both extreme keys decode to NaN.
    nan_key = np.int32(limits.min if reducer is lax.min else limits.max)
    keys = jnp.where(jnp.isnan(x), nan_key, flip_negatives(lax.bitcast_convert_type(x, jnp.int32)))
    extreme_keys = _reduce_over_runs(keys, footprint, reducer)
    return lax.bitcast_convert_type(flip_negatives(extreme_keys), jnp.float32)


@_compute_extremum.defjvp
def _compute_extremum_jvp(footprint: _Runs, reducer: Any, primals: Any, tangents: Any) -> Any:
    """Return the value and the tangent of `_compute_extremum`, using the float reduction."""
    return jax.jvp(lambda x: _reduce_over_runs(x, footprint, reducer), primals, tangents)


def _erode(x: Array, footprint: _Runs) -> Array:
    return materialise(_compute_extremum(x, footprint, lax.min))


def _dilate(x: Array, footprint: _Runs) -> Array:
    return materialise(_compute_extremum(x, footprint.rotate_180(), lax.max))


def _open(x: Array, footprint: _Runs) -> Array:
    return _dilate(_erode(x, footprint), footprint)


def _close(x: Array, footprint: _Runs) -> Array:
    return _erode(_dilate(x, footprint), footprint)


def _compute_white_tophat(x: Array, footprint: _Runs) -> Array:
    return x - _open(x, footprint)


def _compute_black_tophat(x: Array, footprint: _Runs) -> Array:
    return _close(x, footprint) - x


def _apply_hat_contrast(x: Array, footprint: _Runs) -> Array:
    return jnp.clip(
        x + _compute_white_tophat(x, footprint) - _compute_black_tophat(x, footprint), 0, 1
    )


def _apply_to_batch(
    images: Array, operation: Callable[[Array, _Runs], Array], footprint: _Runs
) -> Array:
    """Return `operation` applied to `images` [batch, rows, columns], in row strips if large."""
    x = images.astype(jnp.uint8) if images.dtype == bool else images
    # Every operation chains at most two passes of the footprint.
    halo = footprint.shape[0] - 1
    return apply_in_strips(lambda strip: operation(strip, footprint), x, halo).astype(images.dtype)


def _apply(
    operation: Callable[..., Array], images: ArrayLike, footprint: Footprint, axes: tuple[int, ...]
) -> Array:
    """Validate `images` and `footprint`, and map `operation` over the batch axes."""
    x = to_images(images, axes=axes)
    return map_batch(_apply_to_batch, x, (operation, _encode_footprint(footprint)), axes=axes)


def _apply_tophat(
    is_white: bool, images: ArrayLike, footprint: Footprint, axes: tuple[int, ...]
) -> Array:
    """Compute the white or black top-hat transform, and detect overflow of signed integers."""
    x = to_images(images, axes=axes)
    if not jnp.issubdtype(x.dtype, jnp.signedinteger):
        return _apply(
            _compute_white_tophat if is_white else _compute_black_tophat, x, footprint, axes
        )
    background = _apply(_open if is_white else _close, x, footprint, axes)
    upper, lower = (x, background) if is_white else (background, x)
    difference = upper - lower
    message = f"The top-hat transform overflows {x.dtype}. Use a wider or floating-point dtype."
    return check_overflow(difference, jnp.any((upper > lower) & (difference < 0)), message)


def erosion(images: ArrayLike, footprint: Footprint, *, axes: Axes = None) -> Array:
    """Compute the minimum over the footprint, as `scipy.ndimage.grey_erosion`.

    Args:
        images: Real images [..., rows, columns].
        footprint: The radius of a `disc`, or a 2-D boolean array with odd side lengths.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        An array with the shape and dtype of `images`.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.erosion(np.array([[5, 5, 1, 5, 5]]), 1).tolist()
        [[5, 1, 1, 1, 5]]
    """
    return _apply(_erode, images, footprint, resolve_image_axes(images, axes))


def dilation(images: ArrayLike, footprint: Footprint, *, axes: Axes = None) -> Array:
    """Compute the maximum over the footprint rotated by 180°, as `scipy.ndimage.grey_dilation`.

    Args:
        images: Real images [..., rows, columns].
        footprint: The radius of a `disc`, or a 2-D boolean array with odd side lengths.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        An array with the shape and dtype of `images`.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.dilation(np.array([[1, 1, 5, 1, 1]]), 1).tolist()
        [[1, 5, 5, 5, 1]]
    """
    return _apply(_dilate, images, footprint, resolve_image_axes(images, axes))


def opening(images: ArrayLike, footprint: Footprint, *, axes: Axes = None) -> Array:
    """Apply `erosion`, then `dilation`, which removes bright details smaller than the footprint.

    Args:
        images: Real images [..., rows, columns].
        footprint: The radius of a `disc`, or a 2-D boolean array with odd side lengths.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        An array with the shape and dtype of `images`.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.opening(np.array([[1, 1, 5, 1, 1]]), 1).tolist()
        [[1, 1, 1, 1, 1]]
    """
    return _apply(_open, images, footprint, resolve_image_axes(images, axes))


def closing(images: ArrayLike, footprint: Footprint, *, axes: Axes = None) -> Array:
    """Apply `dilation`, then `erosion`, which removes dark details smaller than the footprint.

    Args:
        images: Real images [..., rows, columns].
        footprint: The radius of a `disc`, or a 2-D boolean array with odd side lengths.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        An array with the shape and dtype of `images`.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.closing(np.array([[5, 5, 1, 5, 5]]), 1).tolist()
        [[5, 5, 5, 5, 5]]
    """
    return _apply(_close, images, footprint, resolve_image_axes(images, axes))


def white_tophat(images: ArrayLike, footprint: Footprint, *, axes: Axes = None) -> Array:
    """Compute `images` − `opening(images)`, which extracts small bright details.

    Args:
        images: Real images [..., rows, columns].
        footprint: The radius of a `disc`, or a 2-D boolean array with odd side lengths.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        An array with the shape and dtype of `images`.

    Raises:
        ValueError: If the result overflows a signed integer dtype.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.white_tophat(np.array([[1, 1, 5, 1, 1]]), 1).tolist()
        [[0, 0, 4, 0, 0]]
    """
    return _apply_tophat(True, images, footprint, resolve_image_axes(images, axes))


def black_tophat(images: ArrayLike, footprint: Footprint, *, axes: Axes = None) -> Array:
    """Compute `closing(images)` − `images`, which extracts small dark details.

    Args:
        images: Real images [..., rows, columns].
        footprint: The radius of a `disc`, or a 2-D boolean array with odd side lengths.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        An array with the shape and dtype of `images`.

    Raises:
        ValueError: If the result overflows a signed integer dtype.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.black_tophat(np.array([[5, 5, 1, 5, 5]]), 1).tolist()
        [[0, 0, 4, 0, 0]]
    """
    return _apply_tophat(False, images, footprint, resolve_image_axes(images, axes))


def hat_contrast(images: ArrayLike, footprint: Footprint = 7, *, axes: Axes = None) -> Array:
    """Enhance local contrast: clip(images + `white_tophat` − `black_tophat`, 0, 1).

    Args:
        images: Floating-point images [..., rows, columns] with values in [0, 1].
        footprint: The radius of a `disc`, or a 2-D boolean array with odd side lengths.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        An array with the shape and dtype of `images`.

    Warns:
        UserWarning: If the values are far outside [0, 1], except under `jit` or `vmap`.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.hat_contrast(np.array([[0.25, 0.25, 0.5, 0.25, 0.25]]), 1).tolist()
        [[0.25, 0.25, 0.75, 0.25, 0.25]]
    """
    x = to_array(images)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError(f"images must be floats in [0, 1], but got dtype {x.dtype}.")
    value_range = get_concrete_range(x)
    if value_range and is_outside_unit_range(*value_range):
        warnings.warn(
            f"Values range from {value_range[0]:g} to {value_range[1]:g}, but the result "
            "is clipped to [0, 1]. Scale the images to that range first.",
            stacklevel=2,
        )
    return _apply(_apply_hat_contrast, x, footprint, resolve_image_axes(x, axes))
