"""Grey-level quantisation and grey-level co-occurrence matrices (GLCMs)."""

import itertools
import math
import warnings
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jbc_kernels._arrays import (
    Axes,
    broadcast_option,
    check_count,
    check_integers,
    get_concrete_range,
    is_concrete,
    is_outside_unit_range,
    move_axes_last,
    resolve_image_axes,
    to_array,
    to_compute_dtype,
    to_images_axes_last,
)
from jbc_kernels._batching import map_batch
from jbc_kernels._pair_counts import Offsets, count_by_bit_planes, count_by_scatter

NEIGHBOURS = ((0, 1), (1, 1), (1, 0), (1, -1))
# The 13 offsets that remain of a voxel's 26 neighbours after removing opposite offsets.
VOXEL_NEIGHBOURS = tuple(
    offset for offset in itertools.product((-1, 0, 1), repeat=3) if offset > (0, 0, 0)
)
_MAX_BIT_PLANE_LEVELS = 20
_MAX_OUTPUT_ENTRIES = 2**29


@partial(jax.jit, static_argnums=(1, 2, 3))
def _assign_bins(images: Array, levels: int, low: float, high: float) -> Array:
    """Map [`low`, `high`] linearly to the bins 0 to `levels` − 1, and NaN to −1."""
    scaled = (to_compute_dtype(images) - low) * (levels / (high - low))
    return jnp.where(jnp.isnan(scaled), -1, jnp.clip(scaled, 0, levels - 1)).astype(jnp.int32)


def _infer_upper_bound(values: Array, levels: int) -> int:
    """Return the upper bound of the default quantisation range for the dtype of `values`.

    Warn if `values` exceed that range, or use only a small fraction of the range.
    """
    upper_bound = np.iinfo(values.dtype).max + 1 if values.dtype in (np.uint8, np.uint16) else 1
    if upper_bound == 1 and jnp.issubdtype(values.dtype, jnp.integer):
        raise ValueError(
            f"Images of dtype {values.dtype} have no default range. Pass value_range=(low, high)."
        )
    # Detectors store 10 to 14 bits in a uint16, so that dtype does not determine the range.
    is_uint16 = values.dtype == np.uint16
    mismatch = ""
    observed_range = get_concrete_range(values)
    if observed_range:
        low, high = observed_range
        underuses_range = 0 < high < upper_bound / (min(4, levels) if is_uint16 else levels)
        if underuses_range or is_outside_unit_range(low / upper_bound, high / upper_bound):
            mismatch = f"the values range from {low:g} to {high:g}"
    elif is_uint16 and values.size:
        mismatch = "the values may use fewer bits, which cannot be checked under jit or vmap"
    if mismatch:
        warnings.warn(
            f"quantise assumes the range 0 to {upper_bound} for {values.dtype}, but "
            f"{mismatch}. Pass value_range=(low, high).",
            stacklevel=3,
        )
    return upper_bound


def quantise(
    images: ArrayLike, levels: int = 8, value_range: tuple[float, float] | None = None
) -> Array:
    """Quantise images into equal-width bins over a fixed range, independent of their content.

    Args:
        images: An array of any shape.
        levels: The number of bins, at least 2.
        value_range: The (low, high) range. The default is [0, 1] for floats and booleans, and the
            full range of the dtype for uint8 and uint16. Other integer dtypes have no default.

    Returns:
        Int32 bin indices from 0 to `levels` − 1, with the shape of `images`. Values outside the
        range map to the first or last bin, and NaN maps to −1.

    Warns:
        UserWarning: If the values exceed the default range, or use only a small part of it.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.quantise(np.array([0.0, 0.3, 0.6, 1.0]), levels=4).tolist()
        [0, 1, 2, 3]
    """
    values = to_array(images)
    levels = check_count("levels", levels, 2)
    if value_range is None:
        value_range = (0, _infer_upper_bound(values, levels))
    low, high = (float(bound) for bound in value_range)
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"value_range must be finite with low < high, but is {value_range}.")
    return _assign_bins(values, levels, low, high)


def _count_batch(arrays: tuple[Array, Array | None], levels: int, offsets: Offsets) -> Array:
    """Count the grey-level pairs at each of `offsets` in `arrays`, a pair (images, mask)."""
    images, mask = arrays
    if images.dtype.itemsize < 4:
        images = images.astype(jnp.int32)
    is_valid = (images >= 0) & (images < levels)
    if mask is not None:
        is_valid &= mask.astype(bool)
    count_pairs = count_by_bit_planes if levels <= _MAX_BIT_PLANE_LEVELS else count_by_scatter
    images = jnp.where(is_valid, images, levels).astype(jnp.int32)
    if images.ndim == 4:
        # Stack the slices of a volume into one image, separated by rows of ignored pixels.
        gap = max(abs(down) for _, down, _ in offsets)
        images = jnp.pad(images, ((0, 0), (0, 0), (0, gap), (0, 0)), constant_values=levels)
        offsets = [(depth * images.shape[2] + down, right) for depth, down, right in offsets]
        images = lax.collapse(images, 1, 3)
    return count_pairs(images, levels, offsets)


def _check_levels(images: Array, mask: Array | None, levels: int) -> None:
    """Raise ValueError unless every pixel of `images` inside `mask` is in range(`levels`)."""
    values = np.asarray(images)
    values = values if mask is None else values[np.asarray(mask, bool)]
    if values.size and not 0 <= values.min() <= values.max() < levels:
        raise ValueError(
            f"With levels={levels} the values of quantised must lie in 0 to {levels - 1}, but they "
            f"range from {values.min()} to {values.max()}. Use quantise, or exclude the "
            "out-of-range pixels with mask."
        )


def glcm(
    quantised: ArrayLike,
    levels: int = 8,
    offsets: Sequence[Sequence[int]] = NEIGHBOURS,
    mask: ArrayLike | None = None,
    *,
    axes: Axes = None,
) -> Array:
    """Compute grey-level co-occurrence matrices (Haralick, Shanmugam and Dinstein 1973).

    Entry (i, j) is the number of pixels of level i whose neighbour at the offset has level j.

    Args:
        quantised: Integer images with values from 0 to `levels` − 1. Any other value is an error;
            under `jit` or `vmap`, where values cannot be checked, its pixel is ignored.
        levels: The number of grey levels.
        offsets: Integer (row, column) offsets in pixels.
        mask: A boolean array that broadcasts to the images. A pair is counted only if both of its
            pixels are true.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        Int32 counts [..., offsets, levels, levels], not symmetrised.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.glcm(np.array([[0, 0, 1, 1]]), levels=2, offsets=[(0, 1)]).tolist()
        [[[1, 1], [0, 1]]]
    """
    return _count_cooccurrences(
        quantised, levels, offsets, mask, resolve_image_axes(quantised, axes)
    )


def glcm3(
    quantised: ArrayLike,
    levels: int = 8,
    offsets: Sequence[Sequence[int]] = VOXEL_NEIGHBOURS,
    mask: ArrayLike | None = None,
    *,
    axes: Sequence[int] = (-3, -2, -1),
) -> Array:
    """Compute grey-level co-occurrence matrices of volumes, as `glcm` does for images.

    Args:
        quantised: Integer volumes [..., slices, rows, columns], with values from 0 to `levels` − 1.
        levels: The number of grey levels.
        offsets: Integer (slice, row, column) offsets. The default is the 13 distinct directions to
            an adjacent voxel.
        mask: A boolean array that broadcasts to the volumes. A pair is counted only if both of its
            voxels are true.
        axes: The slice, row and column axes.

    Returns:
        Int32 counts [..., offsets, levels, levels], not symmetrised.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> volume = np.zeros((2, 3, 3), int)
        >>> kernels.glcm3(volume, levels=2, offsets=[(1, 0, 0)]).tolist()
        [[[9, 0], [0, 0]]]
    """
    return _count_cooccurrences(quantised, levels, offsets, mask, check_integers("axes", axes, 3))


def _check_offsets(
    offsets: Sequence[Sequence[int]], shape: tuple[int, ...], axes: tuple[int, ...]
) -> tuple[tuple[int, ...], ...]:
    """Return `offsets` as integer tuples, after checking them against the trailing `shape`."""
    checked = tuple(check_integers("Each offset", offset, len(axes)) for offset in offsets)
    if not checked:
        raise ValueError(f"offsets must contain at least one offset, but got {offsets!r}.")
    for axis in range(-len(axes), 0):
        max_offset = max(abs(offset[axis]) for offset in checked)
        if max_offset >= shape[axis]:
            raise ValueError(
                f"Axis {axes[axis]} has length {shape[axis]}, "
                f"but an offset of {max_offset} needs at least {max_offset + 1}."
            )
    return checked


def _count_cooccurrences(
    quantised: ArrayLike,
    levels: int,
    offsets: Sequence[Sequence[int]],
    mask: ArrayLike | None,
    axes: tuple[int, ...],
) -> Array:
    """Validate the arguments of `glcm` or `glcm3`, and return the pair counts along `axes`."""
    images = to_images_axes_last(quantised, axes)
    levels = check_count("levels", levels, 1)
    rank = len(axes)
    if jnp.issubdtype(images.dtype, jnp.floating):
        raise ValueError(f"quantised must have an integer dtype, not {images.dtype}; use quantise.")
    offsets = _check_offsets(offsets, images.shape, axes)
    entry_count = math.prod(images.shape[:-rank]) * len(offsets) * levels**2
    if entry_count > _MAX_OUTPUT_ENTRIES:
        raise ValueError(
            f"levels={levels} requires {entry_count:,} matrix entries, and the limit is "
            f"{_MAX_OUTPUT_ENTRIES:,}. Quantise to fewer levels, or pass fewer images at a time."
        )
    pixel_count = math.prod(images.shape[-rank:])
    if pixel_count > np.iinfo(np.int32).max:
        raise ValueError(
            f"quantised has {pixel_count:,} pixels per image, but the int32 counts support at most "
            f"{np.iinfo(np.int32).max:,}. Split the image first."
        )
    region = None if mask is None else to_array(mask)
    if region is not None:
        region = move_axes_last(region, axes) if region.ndim == images.ndim else region
        region = broadcast_option("mask", region, images.shape)
    trailing_axes = tuple(range(-rank, 0))
    counts = map_batch(_count_batch, (images, region), (levels, offsets), axes=trailing_axes)
    if is_concrete(counts):
        _check_levels(images, region, levels)
    return counts
