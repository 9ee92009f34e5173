"""Integral images, and the box filters of SURF (Bay, Ess, Tuytelaars and Van Gool, 2008)."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jbc_kernels._arrays import (
    Axes,
    check_count,
    check_overflow,
    get_inexact_dtype,
    has_out_of_range_integers,
    is_concrete,
    resolve_image_axes,
    to_compute_dtype,
    to_images,
    to_images_axes_last,
)
from jbc_kernels._batching import map_batch, materialise
from jbc_kernels._boundary import pad_symmetric

# One box of a box filter, as (weight, top, left, height, width), with top and left relative to the
# filter's centre.
_Box = tuple[int, int, int, int, int]


def _integrate_batch(images: Array) -> Array:
    """Return the integral images [batch, rows + 1, columns + 1] of `images`."""
    exact = not jnp.issubdtype(images.dtype, jnp.floating)
    x = images.astype(int) if exact else to_compute_dtype(images)
    return materialise(jnp.pad(x.cumsum(1).cumsum(2), ((0, 0), (1, 0), (1, 0))))


@jax.jit
def _has_overflowed(table: Array, images: Array) -> Array:
    """Return whether the integer `table` has overflowed, by comparison with a float32 sum.

    The rounding error of the float32 sum is always less than half of the integer range.
    """
    approximate = images.astype(jnp.float32).cumsum(-2).cumsum(-1)
    return jnp.any(jnp.abs(approximate - table[..., 1:, 1:]) > float(np.iinfo(table.dtype).max))


def integral_image(
    images: ArrayLike, *, axes: Axes = None, wrap: bool = False
) -> Array | np.ndarray:
    """Compute the summed-area table, whose entry (r, c) is the sum of `images[..., :r, :c]`.

    Integers are summed exactly. For a large float32 image, subtract the mean first to reduce
    rounding error.

    Args:
        images: Real images [..., rows, columns].
        axes: The row and column axes, by default the last two. All other axes are batch axes.
        wrap: Whether integer sums may wrap around on overflow. `box_sums` remains exact for every
            box whose sum fits the dtype.

    Returns:
        An array [..., rows + 1, columns + 1]. If a sum exceeds 32 bits, and neither `wrap` nor
        `jax_enable_x64` is set, the result is a NumPy int64 array; under `jit` or `vmap`, that
        overflow is an error.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.integral_image(np.array([[1, 2], [3, 4]])).tolist()
        [[0, 0, 0], [0, 1, 3], [0, 4, 10]]
    """
    x = to_images_axes_last(images, resolve_image_axes(images, axes))
    table = map_batch(_integrate_batch, x)
    if wrap or not jnp.issubdtype(x.dtype, jnp.integer):
        return table
    if (np.iinfo(x.dtype).max + 1) * x.shape[-2] * x.shape[-1] <= np.iinfo(table.dtype).max:
        return table
    overflowed = _has_overflowed(table, x)
    if is_concrete(overflowed) and table.dtype == np.int32 and overflowed:
        with jax.enable_x64():
            return np.asarray(map_batch(_integrate_batch, x))
    message = (
        f"The sums of these {x.dtype} images overflow {table.dtype}. "
        "Use jax_enable_x64 or floats, or pass wrap=True if only small box sums are needed."
    )
    return check_overflow(table, overflowed, message)


def _compile_with_int64_support(kernel: Callable[..., Array]) -> Callable[..., Any]:
    """Compile `kernel`, with exact support for the NumPy int64 tables of `integral_image`."""
    compiled = jax.jit(kernel)

    @wraps(kernel)
    def call_kernel(integral: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(integral, np.ndarray) and has_out_of_range_integers(integral):
            # A newly created array reveals an enclosing `jit` even if the arguments do not.
            operands = (*args, *kwargs.values(), jnp.zeros(()))
            if not any(isinstance(operand, jax.core.Tracer) for operand in operands):
                with jax.enable_x64():
                    return np.asarray(compiled(integral, *args, **kwargs))
            # In a 32-bit program the table wraps around; box sums that fit int32 remain exact.
            integral = integral.astype(np.int32)
        return compiled(integral, *args, **kwargs)

    return call_kernel


def _to_indices(*arrays: ArrayLike) -> list[Array]:
    """Return `arrays` broadcast and cast to the default int, so index arithmetic cannot wrap."""
    indices = jnp.broadcast_arrays(*arrays)
    if not all(jnp.issubdtype(index.dtype, jnp.integer) for index in indices):
        raise ValueError(
            "Box coordinates and sizes must be integers, but got the dtypes "
            f"{[index.dtype.name for index in indices]}. Round and cast the arrays first."
        )
    return [index.astype(int) for index in indices]


@_compile_with_int64_support
def box_sums(
    integral: ArrayLike, top: ArrayLike, left: ArrayLike, height: ArrayLike, width: ArrayLike
) -> Array:
    """Sum the pixels in rectangular boxes, in constant time per box.

    `top`, `left`, `height` and `width` are integer arrays that broadcast to one shape, `boxes`, and
    apply to every image. Use `vmap` for different boxes in each image.

    Args:
        integral: Tables [..., rows + 1, columns + 1] from `integral_image`.
        top: The first row of each box.
        left: The first column of each box.
        height: The number of rows of each box.
        width: The number of columns of each box.

    Returns:
        The sums [..., *boxes]. Pixels outside the image count as 0.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> integral = kernels.integral_image(np.array([[1, 2], [3, 4]]))
        >>> int(kernels.box_sums(integral, top=0, left=1, height=2, width=1))
        6
    """
    table = to_images(integral, 2)
    top, left, height, width = _to_indices(top, left, height, width)
    rows, columns = table.shape[-2] - 1, table.shape[-1] - 1

    def lookup(row: Array, column: Array) -> Array:
        flat_indices = row.clip(0, rows) * (columns + 1) + column.clip(0, columns)
        return lax.collapse(table, table.ndim - 2)[..., flat_indices]

    bottom, right = top + height, left + width
    return (lookup(bottom, right) - lookup(top, right)) - (lookup(bottom, left) - lookup(top, left))


@_compile_with_int64_support
def haar_responses(
    integral: ArrayLike, row: ArrayLike, column: ArrayLike, side: ArrayLike
) -> Array:
    """Compute the Haar wavelet responses of SURF (Bay et al. 2008) at the given pixels.

    `row`, `column` and `side` are integer arrays that broadcast to one shape, `points`. Each
    wavelet is centred on the top-left corner of its pixel.

    Args:
        integral: Tables [..., rows + 1, columns + 1] from `integral_image`.
        row: The row of each point.
        column: The column of each point.
        side: The even side length of each wavelet, in pixels.

    Returns:
        An array [..., *points, 2] of dx (right half minus left half) and dy (lower half minus upper
        half). Both are 0 if the wavelet extends outside the image.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> integral = kernels.integral_image(np.array([[1, 2], [3, 4]]))
        >>> kernels.haar_responses(integral, row=1, column=1, side=2).tolist()
        [2, 4]
    """
    table = to_images(integral, 2)
    row, column, half = _to_indices(row, column, jnp.asarray(side) // 2)
    top, left, full = row - half, column - half, 2 * half
    dx = box_sums(table, top, column, full, half) - box_sums(table, top, left, full, half)
    dy = box_sums(table, row, left, half, full) - box_sums(table, top, left, half, full)
    inside = (top >= 0) & (left >= 0)
    inside &= (top + full < table.shape[-2]) & (left + full < table.shape[-1])
    return jnp.stack([jnp.where(jnp.broadcast_to(inside, d.shape), d, 0) for d in (dx, dy)], -1)


def _build_hessian_boxes(size: int) -> list[list[_Box]]:
    """Return the weighted boxes of the Dxx, Dyy and Dxy filters of side length `size`."""
    lobe = size // 3
    # Lobes with weights (1, −2, 1) equal the whole filter minus three times the middle lobe.
    dyy = [
        (weight, -(height // 2), 1 - lobe, height, 2 * lobe - 1)
        for weight, height in ((1, size), (-3, lobe))
    ]
    dxx = [(weight, left, top, width, height) for weight, top, left, height, width in dyy]
    signed_offsets = ((-1, -lobe), (1, 1))
    dxy = [
        (row_sign * column_sign, top, left, lobe, lobe)
        for row_sign, top in signed_offsets
        for column_sign, left in signed_offsets
    ]
    return [dxx, dyy, dxy]


def _compute_batch_hessian(images: Array, sizes: tuple[int, ...], stride: int) -> Array:
    """Compute the box Hessians [batch, sizes, 3, rows, columns] of `images`."""
    x = to_compute_dtype(images)
    radius = max(sizes) // 2
    rows, columns = x.shape[1:]
    # A float32 integral of a large image cannot resolve a small box. The image is therefore split
    # into a fixed-point part, which is summed exactly, and a small remainder, which carries the
    # gradient.
    peak = lax.stop_gradient(jnp.abs(x).max((1, 2), keepdims=True))
    resolution = jnp.maximum(peak, 1e-20) * (max(sizes) ** 2 / 2**30)
    fixed_point = lax.stop_gradient(jnp.round(x / resolution))
    parts = (fixed_point.astype(jnp.int32), x - fixed_point * resolution)
    exact, remainder = (_integrate_batch(pad_symmetric(part, radius, radius)) for part in parts)

    def apply_filter(table: Array, boxes: list[_Box]) -> Array:
        def lookup(row_offset: int, column_offset: int) -> Array:
            row, column = radius + row_offset, radius + column_offset
            return table[:, row : row + rows : stride, column : column + columns : stride]

        totals = []
        for weight, top, left, height, width in boxes:
            bottom, right = top + height, left + width
            total = (
                lookup(bottom, right)
                - lookup(top, right)
                - lookup(bottom, left)
                + lookup(top, left)
            )
            totals.append(weight * total)
        return sum(totals[1:], totals[0]).astype(x.dtype)

    responses = [
        materialise(
            (apply_filter(exact, boxes) * resolution + apply_filter(remainder, boxes)) / size**2
        )
        for size in sizes
        for boxes in _build_hessian_boxes(size)
    ]
    stacked = jnp.stack(responses, axis=1).astype(get_inexact_dtype(images))
    return stacked.reshape(len(x), len(sizes), 3, *stacked.shape[2:])


def box_hessian(
    images: ArrayLike, sizes: Sequence[int] = (9, 15, 21, 27), stride: int = 1, *, axes: Axes = None
) -> Array:
    """Compute SURF's box-filter approximation of the Hessian (Bay et al. 2008).

    The x direction is along a row. Borders use symmetric padding.

    Args:
        images: Real images [..., rows, columns].
        sizes: The side lengths of the filters. Each must be an odd multiple of 3.
        stride: The sampling step in pixels, starting at the first row and column.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        Dxx, Dyy and Dxy, each divided by size², as an array [..., sizes, 3, ⌈rows / stride⌉,
        ⌈columns / stride⌉].

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.box_hessian(np.eye(16), sizes=[9], stride=2).shape
        (1, 3, 8, 8)
    """
    checked_sizes = tuple(check_count("Each size", size, 3) for size in sizes)
    if not checked_sizes or any(size % 6 != 3 for size in checked_sizes):
        raise ValueError(
            f"sizes must be odd multiples of 3, such as 9 or 15, but are {checked_sizes}."
        )
    x = to_images_axes_last(images, resolve_image_axes(images, axes))
    return map_batch(_compute_batch_hessian, x, (checked_sizes, check_count("stride", stride, 1)))


def hessian_response(
    images: ArrayLike, sizes: Sequence[int] = (9, 15, 21, 27), stride: int = 1, *, axes: Axes = None
) -> Array:
    """Compute SURF's blob response Dxx·Dyy − (0.9·Dxy)² from `box_hessian` (Bay et al. 2008).

    Args:
        images: Real images [..., rows, columns].
        sizes: The side lengths of the filters. Each must be an odd multiple of 3.
        stride: The sampling step in pixels, starting at the first row and column.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        An array [..., sizes, ⌈rows / stride⌉, ⌈columns / stride⌉].

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.hessian_response(np.eye(16), sizes=[9], stride=2).shape
        (1, 8, 8)
    """
    hessian = box_hessian(images, sizes, stride, axes=resolve_image_axes(images, axes))
    dxx, dyy, dxy = jnp.unstack(hessian, axis=-3)
    return dxx * dyy - (0.9 * dxy) ** 2
