"""The maximal-overlap (undecimated) discrete wavelet transform (MODWT), for any input length.

The result equals that of `pywt.swt` or `pywt.swt2` with `norm=True, trim_approx=True`, which
require lengths divisible by 2^level. The boundary is periodic, and every band has the shape of the
input.
"""

import math
from collections.abc import Sequence
from typing import Any

from jax import Array, lax
from jax.typing import ArrayLike

from jbc_kernels._arrays import (
    Axes,
    check_axes,
    check_count,
    get_inexact_dtype,
    resolve_image_axes,
    to_array,
    to_compute_dtype,
)
from jbc_kernels._batching import CHUNK_ELEMENTS, map_batch, materialise
from jbc_kernels._boundary import extend
from jbc_kernels._coefficients import check_band, pack_levels, unpack_levels
from jbc_kernels._filter_bank import FilterBank, WaveletLike, compute_weighted_sum, to_filter_bank
from jbc_kernels._strips import apply_in_strips


def _compute_circular_shifts(
    x: Array, axis: int, first: int, count: int, dilation: int
) -> list[Array]:
    """Return x[(k + dilation · (first − j)) mod n] along `axis`, for each j in range(`count`)."""
    length, middle = x.shape[axis], x.shape[axis] // 2
    shifts = [(dilation * (first - j) + middle) % length - middle for j in range(count)]
    before = -min(shifts)
    wrapped = materialise(extend(x, axis, before, max(shifts), "periodic"))
    starts = [before + shift for shift in shifts]
    return [lax.slice_in_dim(wrapped, start, start + length, axis=axis) for start in starts]


def _split_bands(x: Array, bank: FilterBank, axis: int, dilation: int) -> list[Array]:
    """Return the low-pass and high-pass bands of `x` along `axis`, with dilated filters."""
    views = _compute_circular_shifts(x, axis, bank.length // 2, bank.length, dilation)
    return [
        compute_weighted_sum(views, [tap / math.sqrt(2) for tap in taps]) for taps in bank.analysis
    ]


def _merge_bands(pair: Sequence[Array], bank: FilterBank, axis: int, dilation: int) -> Array:
    """Return the signal that `_split_bands` decomposes into the (low, high) `pair`."""
    first = bank.length // 2 - 1
    views = [
        view
        for x in pair
        for view in _compute_circular_shifts(x, axis, first, bank.length, dilation)
    ]
    return compute_weighted_sum(
        views, [tap / math.sqrt(2) for taps in bank.synthesis for tap in taps]
    )


def _compute_levels(x: Array, bank: FilterBank, level: int) -> list[Any]:
    """Return the bands of the `level`-level MODWT over all axes of `x` except the batch axis 0."""
    approximation = to_compute_dtype(x)
    details = []
    for step in range(level):
        bands = [approximation]
        for axis in reversed(range(1, x.ndim)):
            halves = [half for band in bands for half in _split_bands(band, bank, axis, 2**step)]
            bands = [materialise(half) for half in halves] if axis > 1 else halves
        approximation = materialise(bands[0])
        details.append(bands[1:])
    return pack_levels(approximation, details, get_inexact_dtype(x))


def _decompose_batch(x: Array, bank: FilterBank, level: int) -> list[Any]:
    """Return the bands of the `level`-level MODWT of the batch `x`, using row strips if large."""
    halo = bank.length // 2 * (2**level - 1)
    return apply_in_strips(lambda strip: _compute_levels(strip, bank, level), x, halo, wrap=True)


def _reconstruct_batch(coeffs: tuple[Array, list[list[Array]]], bank: FilterBank) -> Array:
    """Return the inverse MODWT of a batch of (approximation, details) `coeffs`."""
    x, levels = to_compute_dtype(coeffs)
    for step, details in zip(reversed(range(len(levels))), levels, strict=True):
        bands = [x, *details]
        for axis in range(1, x.ndim):
            pairs = zip(bands[::2], bands[1::2], strict=True)
            bands = [materialise(_merge_bands(pair, bank, axis, 2**step)) for pair in pairs]
        (x,) = bands
    return x.astype(get_inexact_dtype(coeffs))


def _decompose(
    data: ArrayLike, wavelet: WaveletLike, level: int | None, axes: tuple[int, ...]
) -> list[Any]:
    """Validate the arguments, and compute the MODWT of `data` along `axes`."""
    x = to_array(data)
    bank = to_filter_bank(wavelet)
    min_length = min(check_axes(x.shape, axes))
    level = max(1, bank.compute_max_level(min_length)) if level is None else level
    options = bank, check_count("level", level, 0)
    # Bands are not downsampled, so a smaller chunk of input fills the cache.
    return map_batch(_decompose_batch, x, options, axes=axes, chunk=CHUNK_ELEMENTS // 4)


def _reconstruct(coeffs: Sequence[Any], wavelet: WaveletLike, axes: tuple[int, ...]) -> Array:
    """Validate the band shapes of `coeffs`, and compute the inverse MODWT along `axes`."""
    approximation, levels = unpack_levels(coeffs, axes)
    for index, details in enumerate(levels, start=1):
        check_band(details[0].shape, approximation.shape, index)
    return map_batch(
        _reconstruct_batch, (approximation, levels), (to_filter_bank(wavelet),), axes=axes
    )


def modwt(
    data: ArrayLike, wavelet: WaveletLike, level: int | None = None, axis: int = -1
) -> list[Array]:
    """Compute the 1-D maximal-overlap discrete wavelet transform.

    At level l, a filter f of length F gives c[k] = Σ f[j] / √2 · a[(k + 2^(l−1) (F/2 − j)) mod n],
    where a is the previous approximation. An orthogonal wavelet preserves energy.

    Args:
        data: The input array. Integers become float32; floating-point and complex dtypes are
            preserved.
        wavelet: A PyWavelets name, a `pywt.Wavelet`, or four filters (dec_lo, dec_hi, rec_lo,
            rec_hi).
        level: The number of levels. The default is the maximum for the input and filter lengths. It
            is at least 1.
        axis: The axis to transform. All other axes are batch axes.

    Returns:
        The bands [cA, coarsest cD, ..., finest cD], each with the shape of `data`.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> [band.shape for band in kernels.modwt(np.ones(7), "haar", level=2)]
        [(7,), (7,), (7,)]
    """
    return _decompose(data, wavelet, level, (axis,))


def imodwt(coeffs: Sequence[Any], wavelet: WaveletLike, axis: int = -1) -> Array:
    """Invert `modwt`.

    Args:
        coeffs: The bands [cA, coarsest cD, ..., finest cD]. A band that is None counts as zeros.
        wavelet: The wavelet of the forward transform.
        axis: The transformed axis.

    Returns:
        The reconstructed signal.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> coeffs = kernels.modwt(np.arange(7), "haar")
        >>> np.allclose(kernels.imodwt(coeffs, "haar"), np.arange(7), atol=1e-5)
        True
    """
    return _reconstruct(coeffs, wavelet, (axis,))


def modwt2(
    data: ArrayLike, wavelet: WaveletLike, level: int | None = None, axes: Axes = None
) -> list[Any]:
    """Compute the 2-D maximal-overlap discrete wavelet transform: `modwt` along two axes.

    Args:
        data: The input array. Integers become float32; floating-point and complex dtypes are
            preserved.
        wavelet: A PyWavelets name, a `pywt.Wavelet`, or four filters (dec_lo, dec_hi, rec_lo,
            rec_hi).
        level: The number of levels. The default is the maximum for the input and filter lengths. It
            is at least 1.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        The bands [cA, coarsest (cH, cV, cD), ..., finest (cH, cV, cD)], each with the shape of
        `data`.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> approximation, details = kernels.modwt2(np.eye(5), "haar", level=1)
        >>> approximation.shape, len(details)
        ((5, 5), 3)
    """
    return _decompose(data, wavelet, level, resolve_image_axes(data, axes))


def imodwt2(coeffs: Sequence[Any], wavelet: WaveletLike, axes: Axes = None) -> Array:
    """Invert `modwt2`.

    Args:
        coeffs: The bands in the layout of `modwt2`. A band that is None counts as zeros.
        wavelet: The wavelet of the forward transform.
        axes: The two transformed axes, by default the last two.

    Returns:
        The reconstructed images.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> coeffs = kernels.modwt2(np.eye(5), "haar", level=1)
        >>> np.allclose(kernels.imodwt2(coeffs, "haar"), np.eye(5), atol=1e-5)
        True
    """
    return _reconstruct(coeffs, wavelet, resolve_image_axes(coeffs, axes))
