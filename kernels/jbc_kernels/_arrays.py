"""Input validation and dtype promotion shared by all kernels."""

import operator
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

Tree = TypeVar("Tree")
Axes = Sequence[int] | None
DEFAULT_IMAGE_AXES = (-2, -1)
_MAX_CHANNELS = 4


def to_array(values: ArrayLike) -> Array:
    """Convert `values` to a JAX array, rejecting integers that `jnp.asarray` would truncate."""
    if isinstance(values, Array):
        return values
    if isinstance(values, np.ndarray) and has_out_of_range_integers(values):
        raise ValueError(
            f"Integer values from {values.min()} to {values.max()} do not fit 32 bits. "
            "Convert the array to floats, or enable jax_enable_x64."
        )
    return jnp.asarray(values)


def has_out_of_range_integers(values: np.ndarray) -> bool:
    """Return whether `values` contains integers outside the range of JAX's canonical dtype."""
    jax_dtype = jax.dtypes.canonicalize_dtype(values.dtype) if values.dtype.kind in "iu" else None
    if jax_dtype is None or jax_dtype == values.dtype or not values.size:
        return False
    return bool(values.min() < np.iinfo(jax_dtype).min or values.max() > np.iinfo(jax_dtype).max)


def check_overflow(result: Array, overflowed: Array, message: str) -> Array:
    """Return `result`, or raise ValueError with `message` if `overflowed` is true.

    If `overflowed` is a tracer, a callback raises the error when the program runs.
    """

    def check(flag: ArrayLike) -> np.ndarray:
        if np.any(flag):
            raise ValueError(message)
        return np.zeros(np.shape(flag), result.dtype)

    if is_concrete(overflowed):
        check(overflowed)
        return result
    zero = jnp.zeros((), result.dtype)
    raise_at_runtime = partial(
        jax.pure_callback, check, zero, overflowed, vmap_method="expand_dims"
    )
    return result + lax.cond(overflowed, raise_at_runtime, lambda: zero)


def get_inexact_dtype(arrays: Any) -> np.dtype:
    """Return the output dtype for the pytree `arrays`; integers and booleans count as float32."""
    dtypes = {array.dtype for array in jax.tree.leaves(arrays)}
    return jnp.result_type(
        *(dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32 for dtype in dtypes)
    )


def to_compute_dtype(arrays: Tree) -> Tree:
    """Cast the pytree `arrays` to one inexact dtype of at least 32 bits.

    Half precision is promoted because half-precision sums have too much rounding error.
    """
    dtype = get_inexact_dtype(arrays)
    return jax.tree.map(lambda x: x.astype(jnp.float32 if dtype.itemsize < 4 else dtype), arrays)


def is_concrete(array: Array) -> bool:
    """Return whether `array` is not a tracer, so that the array can be read on the host."""
    return not isinstance(array, jax.core.Tracer) and array.is_fully_addressable


def get_concrete_range(array: Array) -> tuple[float, float] | None:
    """Return the (minimum, maximum) of `array`, ignoring NaN; None for a traced or empty array."""
    if not is_concrete(array) or not array.size:
        return None
    values = np.asarray(array)
    return float(np.fmin.reduce(values, None)), float(np.fmax.reduce(values, None))


def is_outside_unit_range(low: float, high: float) -> bool:
    """Return whether the value range [`low`, `high`] extends significantly beyond [0, 1].

    The small overshoot that resizing or filtering an image can cause is tolerated.
    """
    return low < -0.25 or high > 1.25


def check_count(name: str, value: int, minimum: int) -> int:
    """Return `value` as an int; raise ValueError unless `value` is an integer ≥ `minimum`."""
    if not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, but is {value!r}.")
    return int(value)


def check_odd(name: str, value: int) -> int:
    """Return `value` as an int; raise ValueError unless `value` is a positive odd integer."""
    if check_count(name, value, 1) % 2 == 0:
        raise ValueError(
            f"{name} must be odd, so that the window has a centre pixel, but is {value}."
        )
    return int(value)


def check_axes(shape: Sequence[int], axes: Sequence[int], minimum: int = 1) -> tuple[int, ...]:
    """Return the lengths of `shape` along `axes`.

    Raises:
        ValueError: If an axis is out of range, is repeated, or is shorter than `minimum`.
    """
    for axis in axes:
        if not -len(shape) <= operator.index(axis) < len(shape):
            rank = -axis if axis < 0 else axis + 1
            raise ValueError(f"Axis {axis} needs at least {rank} axes, but the shape is {shape}.")
        if shape[axis] < minimum:
            raise ValueError(
                f"Axis {axis} has length {shape[axis]}, but needs at least {minimum} elements. "
                f"The input has shape {shape}."
            )
    if len({axis % len(shape) for axis in axes}) < len(axes):
        raise ValueError(f"axes={tuple(axes)} specifies the same axis twice for the shape {shape}.")
    return tuple(shape[axis] for axis in axes)


def check_image_shape(shape: Sequence[int], minimum: int = 1) -> tuple[int, int]:
    """Return the last two lengths of `shape` as (rows, columns); both must be ≥ `minimum`."""
    rows, columns = check_axes(shape, (-2, -1), minimum)
    return rows, columns


def resolve_image_axes(images: Any, axes: Axes) -> tuple[int, ...]:
    """Return the row and column axes of `images`, and warn if the layout appears channels-last.

    `images` is an array, or a pytree of bands whose last leaf is the finest. Only public functions
    may call this function, so that the warning's `stacklevel` refers to the user's code.
    """
    shape = np.shape((jax.tree.leaves(images) or [0])[-1])
    if axes is None and len(shape) > 2 and shape[-1] <= _MAX_CHANNELS < min(shape[-3:-1]):
        warnings.warn(
            f"Axis -1 of shape {shape} appears to be a colour channel axis, but is "
            "treated as the column axis. Pass axes=(-3, -2) to process each channel as "
            "an image, or axes=(-2, -1) to suppress this warning.",
            stacklevel=3,
        )
    return DEFAULT_IMAGE_AXES if axes is None else check_integers("axes", axes, 2)


def move_axes_last(array: Array, axes: Sequence[int]) -> Array:
    """Move `axes` of `array` to the trailing positions, in the same order."""
    trailing_axes = tuple(range(-len(axes), 0))
    return array if tuple(axes) == trailing_axes else jnp.moveaxis(array, axes, trailing_axes)


def to_images(
    values: ArrayLike, minimum: int = 1, axes: Sequence[int] = DEFAULT_IMAGE_AXES
) -> Array:
    """Convert `values` to a real JAX array whose `axes` have lengths of at least `minimum`."""
    images = to_array(values)
    check_axes(images.shape, axes, minimum)
    if jnp.issubdtype(images.dtype, jnp.complexfloating):
        raise ValueError(f"Images must be real, but got dtype {images.dtype}.")
    return images


def to_images_axes_last(values: ArrayLike, axes: Sequence[int], minimum: int = 1) -> Array:
    """Validate `values` as `to_images` does, and move `axes` to the trailing positions."""
    return move_axes_last(to_images(values, minimum, axes), axes)


def check_integers(name: str, value: Any, count: int) -> tuple[int, ...]:
    """Return `value` as a tuple; raise ValueError unless `value` has exactly `count` integers."""
    numbers = np.asarray(value)
    if numbers.shape != (count,) or numbers.dtype.kind not in "iu":
        raise ValueError(f"{name} must be {count} integers, but got {value!r}.")
    return tuple(numbers.tolist())


def broadcast_option(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Broadcast `values`, a mask or one value per image, to `shape`.

    If the shapes are incompatible, raise a ValueError that refers to the argument as `name`.
    """
    array = to_array(values)
    pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(length not in (1, target) for length, target in pairs):
        raise ValueError(f"{name} has shape {array.shape}, which does not broadcast to {shape}.")
    return jnp.broadcast_to(array, shape)
