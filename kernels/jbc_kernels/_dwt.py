"""The discrete wavelet transform and its inverse, with PyWavelets' arguments and layout."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from jax import Array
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
from jbc_kernels._boundary import MODES
from jbc_kernels._coefficients import Coefficients, check_band, pack_levels, unpack_levels
from jbc_kernels._filter_bank import WaveletLike, to_filter_bank
from jbc_kernels._polyphase import AxisPlan, analyse, synthesise
from jbc_kernels._strips import apply_in_strips

Wavelets: TypeAlias = WaveletLike | tuple[WaveletLike, WaveletLike]
Modes = str | tuple[str, str]
Details = tuple[Array, Array, Array]


def build_axis_plans(
    wavelet: Any, mode: Any, axes: Sequence[int], rank: int
) -> tuple[AxisPlan, ...]:
    """Return one `AxisPlan` (filter bank and boundary mode) for each of the `rank` `axes`.

    `wavelet` and `mode` are each either one value for all axes or a sequence of one per axis.
    """
    per_axis = isinstance(wavelet, list | tuple) and len(wavelet) == rank
    if per_axis and rank == 4:  # Four 1-D items are the filters of one wavelet.
        per_axis = np.ndim(wavelet[0]) != 1
    wavelets = wavelet if per_axis else [wavelet] * rank
    modes = [mode] * rank if isinstance(mode, str) else mode
    if len(axes) != rank or len(modes) != rank:
        raise ValueError(f"Expected {rank} axes and modes, but got axes={axes} and mode={mode!r}.")
    for name in modes:
        if name not in MODES:
            raise ValueError(f"Unknown mode {name!r}; choose from {', '.join(MODES)}.")
    return tuple(
        AxisPlan(to_filter_bank(axis_wavelet), axis_mode)
        for axis_wavelet, axis_mode in zip(wavelets, modes, strict=True)
    )


def _analyse_in_strips(x: Array, plans: tuple[AxisPlan, ...]) -> list[Array]:
    """Return the bands of one DWT level of `x`, using row strips unless the mode is periodic."""
    # Periodic extension reads the opposite end of the image, which a strip does not contain.
    if plans[0].mode in ("periodic", "periodization"):
        return analyse(x, plans)
    return apply_in_strips(
        lambda strip: analyse(strip, plans), x, plans[0].bank.length // 2, stride=2
    )


def _decompose_batch(x: Array, plans: tuple[AxisPlan, ...], level: int) -> list[Any]:
    """Return the bands of the `level`-level DWT of the batch `x`, in PyWavelets' layout."""
    approximation = to_compute_dtype(x)
    details = []
    for remaining in reversed(range(level)):
        approximation, *bands = _analyse_in_strips(approximation, plans)
        approximation = materialise(approximation) if remaining else approximation
        details.append(bands)
    return pack_levels(approximation, details, get_inexact_dtype(x))


def _get_crop_slices(shape: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(length) for length in shape)


def _reconstruct_batch(
    bands: tuple[Array, list[list[Array]]], plans: tuple[AxisPlan, ...], shape: tuple[int, ...]
) -> Array:
    """Return the inverse DWT of the (approximation, details) `bands`, cropped to `shape`."""
    x, levels = to_compute_dtype(bands)
    for details in levels:
        x = synthesise([x[_get_crop_slices(details[0].shape)], *details], plans)
    return x[:, *_get_crop_slices(shape)].astype(get_inexact_dtype(bands))


def decompose(
    data: ArrayLike, plans: tuple[AxisPlan, ...], level: int | None, axes: tuple[int, ...]
) -> Coefficients:
    """Validate the arguments, and compute the multilevel DWT of `data` along `axes`."""
    x = to_array(data)
    shape = check_axes(x.shape, axes)
    if level is None:
        level = min(
            plan.bank.compute_max_level(length) for plan, length in zip(plans, shape, strict=True)
        )
    level = check_count("level", level, 0)
    for axis, length, plan in zip(axes, shape, plans, strict=True):
        if plan.mode not in ("reflect", "antireflect"):
            continue
        for step in range(level):
            if length < 2:
                raise ValueError(
                    f"Axis {axis} has length 1 at level {step + 1}, "
                    f"but mode {plan.mode!r} needs at least 2."
                )
            length = plan.compute_band_length(length)
    return Coefficients(map_batch(_decompose_batch, x, (plans, level), axes=axes), shape)


def reconstruct(
    coeffs: Sequence[Any],
    plans: tuple[AxisPlan, ...],
    axes: tuple[int, ...],
    shape: Sequence[int] | None,
) -> Array:
    """Validate the band shapes of `coeffs`, and compute the inverse DWT along `axes`."""
    approximation, levels = unpack_levels(coeffs, axes)
    output_shape = list(approximation.shape)
    for index, details in enumerate(levels, start=1):
        check_band(tuple(output_shape), details[0].shape, index, trimmable_axes=axes)
        for axis, plan in zip(axes, plans, strict=True):
            min_length = plan.compute_band_length(1)
            output_shape[axis] = plan.compute_signal_length(
                *check_axes(details[0].shape, [axis], min_length)
            )
    max_lengths = tuple(output_shape[axis] for axis in axes)

    def is_valid_shape(lengths: Sequence[int]) -> bool:
        max_trim = 1 if levels else 0
        return len(lengths) == len(max_lengths) and all(
            0 <= max_length - length <= max_trim
            for max_length, length in zip(max_lengths, lengths, strict=True)
        )

    if shape is None:
        # The stored shape does not apply if the caller has removed the finest levels.
        shape = (
            coeffs.shape
            if isinstance(coeffs, Coefficients) and is_valid_shape(coeffs.shape)
            else max_lengths
        )
    elif not is_valid_shape(shape):
        raise ValueError(
            f"The output lengths along axes {axes} must be {max_lengths} or one less, but "
            f"{shape} was requested."
        )
    # Synthesis has far fewer intermediate arrays than analysis, so its chunks can be larger.
    bands, options = (approximation, levels), (plans, tuple(shape))
    return map_batch(_reconstruct_batch, bands, options, axes=axes, chunk=6 * CHUNK_ELEMENTS)


def wavedec(
    data: ArrayLike,
    wavelet: WaveletLike,
    mode: str = "symmetric",
    level: int | None = None,
    axis: int = -1,
) -> Coefficients:
    """Compute the multilevel 1-D discrete wavelet transform, as `pywt.wavedec`.

    Each level filters the previous approximation x: c[k] = Σ f[j] · x[2k + 1 − j].

    Args:
        data: The input array. Integers become float32; floating-point and complex dtypes are
            preserved.
        wavelet: A PyWavelets name, a `pywt.Wavelet`, or four filters (dec_lo, dec_hi, rec_lo,
            rec_hi).
        mode: The boundary extension mode, one of `MODES`.
        level: The number of levels. The default is the maximum for the input and filter lengths.
        axis: The axis to transform. All other axes are batch axes.

    Returns:
        The bands [cA, coarsest cD, ..., finest cD].

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> [band.shape for band in kernels.wavedec(np.ones(8), "haar", level=2)]
        [(2,), (2,), (4,)]
    """
    return decompose(data, build_axis_plans(wavelet, mode, (axis,), 1), level, (axis,))


def waverec(
    coeffs: Sequence[Any],
    wavelet: WaveletLike,
    mode: str = "symmetric",
    axis: int = -1,
    *,
    length: int | None = None,
) -> Array:
    """Invert `wavedec`.

    Args:
        coeffs: The bands [cA, coarsest cD, ..., finest cD]. A band that is None counts as zeros.
        wavelet: The wavelet of the forward transform.
        mode: The boundary extension mode of the forward transform.
        axis: The transformed axis.
        length: The length of the output. `Coefficients` store it; for a plain list without
            `length`, an odd length is reconstructed one sample longer.

    Returns:
        The reconstructed signal.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> coeffs = kernels.wavedec(np.arange(7), "haar")
        >>> np.allclose(kernels.waverec(coeffs, "haar"), np.arange(7), atol=1e-5)
        True
    """
    shape = None if length is None else (length,)
    return reconstruct(coeffs, build_axis_plans(wavelet, mode, (axis,), 1), (axis,), shape)


def wavedec2(
    data: ArrayLike,
    wavelet: Wavelets,
    mode: Modes = "symmetric",
    level: int | None = None,
    axes: Axes = None,
) -> Coefficients:
    """Compute the multilevel 2-D discrete wavelet transform, as `pywt.wavedec2`.

    Along each axis, a filter f gives c[k] = Σ f[j] · x[2k + 1 − j]; cH is high-pass along
    `axes[0]`.

    Args:
        data: The input array. Integers become float32; floating-point and complex dtypes are
            preserved.
        wavelet: A PyWavelets name, a `pywt.Wavelet` or four filters; or one of these for each axis.
        mode: The boundary extension mode, one of `MODES`; or one mode for each axis.
        level: The number of levels. The default is the maximum for the input and filter lengths.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        The bands [cA, coarsest (cH, cV, cD), ..., finest (cH, cV, cD)].

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> approximation, coarse, fine = kernels.wavedec2(np.ones((3, 8, 8)), "haar", level=2)
        >>> approximation.shape, fine[0].shape
        ((3, 2, 2), (3, 4, 4))
    """
    axes = resolve_image_axes(data, axes)
    return decompose(data, build_axis_plans(wavelet, mode, axes, 2), level, axes)


def waverec2(
    coeffs: Sequence[Any],
    wavelet: Wavelets,
    mode: Modes = "symmetric",
    axes: Axes = None,
    *,
    shape: Sequence[int] | None = None,
) -> Array:
    """Invert `wavedec2`.

    Args:
        coeffs: The bands in the layout of `wavedec2`. A band that is None counts as zeros.
        wavelet: The wavelet of the forward transform.
        mode: The boundary extension mode of the forward transform.
        axes: The two transformed axes, by default the last two.
        shape: The output lengths along `axes`. `Coefficients` store them; for a plain list without
            `shape`, an odd length is reconstructed one sample longer, as in PyWavelets.

    Returns:
        The reconstructed images.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> coeffs = kernels.wavedec2(np.eye(5), "haar", level=1)
        >>> np.allclose(kernels.waverec2(coeffs, "haar"), np.eye(5), atol=1e-5)
        True
    """
    axes = resolve_image_axes(coeffs, axes)
    return reconstruct(coeffs, build_axis_plans(wavelet, mode, axes, 2), axes, shape)


def dwt(
    data: ArrayLike, wavelet: WaveletLike, mode: str = "symmetric", axis: int = -1
) -> tuple[Array, Array]:
    """Compute one level of the 1-D discrete wavelet transform, as `pywt.dwt`.

    Args:
        data: The input array. Integers become float32; floating-point and complex dtypes are
            preserved.
        wavelet: A PyWavelets name, a `pywt.Wavelet`, or four filters (dec_lo, dec_hi, rec_lo,
            rec_hi).
        mode: The boundary extension mode, one of `MODES`.
        axis: The axis to transform. All other axes are batch axes.

    Returns:
        The approximation and detail bands (cA, cD).

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> approximation, detail = kernels.dwt(np.ones(4), "haar")
        >>> np.allclose(approximation, np.sqrt(2)), np.allclose(detail, 0, atol=1e-6)
        (True, True)
    """
    approximation, detail = wavedec(data, wavelet, mode, 1, axis)
    return approximation, detail


def idwt(
    cA: ArrayLike | None,
    cD: ArrayLike | None,
    wavelet: WaveletLike,
    mode: str = "symmetric",
    axis: int = -1,
    *,
    length: int | None = None,
) -> Array:
    """Invert `dwt`.

    Args:
        cA: The approximation band, or None for zeros.
        cD: The detail band, or None for zeros.
        wavelet: The wavelet of the forward transform.
        mode: The boundary extension mode of the forward transform.
        axis: The transformed axis.
        length: The length of the output, which is required to restore an odd length.

    Returns:
        The reconstructed signal.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.idwt(*kernels.dwt(np.ones(5), "haar"), "haar", length=5).shape
        (5,)
    """
    return waverec([cA, cD], wavelet, mode, axis, length=length)


def dwt2(
    data: ArrayLike, wavelet: Wavelets, mode: Modes = "symmetric", axes: Axes = None
) -> tuple[Array, Details]:
    """Compute one level of the 2-D discrete wavelet transform, as `pywt.dwt2`.

    Args:
        data: The input array. Integers become float32; floating-point and complex dtypes are
            preserved.
        wavelet: A PyWavelets name, a `pywt.Wavelet` or four filters; or one of these for each axis.
        mode: The boundary extension mode, one of `MODES`; or one mode for each axis.
        axes: The row and column axes, by default the last two. All other axes are batch axes.

    Returns:
        The approximation and detail bands (cA, (cH, cV, cD)).

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> approximation, details = kernels.dwt2(np.ones((4, 6)), "haar")
        >>> approximation.shape, len(details)
        ((2, 3), 3)
    """
    approximation, details = wavedec2(data, wavelet, mode, 1, resolve_image_axes(data, axes))
    return approximation, details


def idwt2(
    coeffs: Sequence[Any],
    wavelet: Wavelets,
    mode: Modes = "symmetric",
    axes: Axes = None,
    *,
    shape: Sequence[int] | None = None,
) -> Array:
    """Invert `dwt2`.

    Args:
        coeffs: The bands (cA, (cH, cV, cD)); None counts as zeros. A cA that is one sample longer
            than the details, as reconstructed from a coarser level, is trimmed.
        wavelet: The wavelet of the forward transform.
        mode: The boundary extension mode of the forward transform.
        axes: The two transformed axes, by default the last two.
        shape: The output lengths along `axes`, which are required to restore odd lengths.

    Returns:
        The reconstructed images.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.idwt2(kernels.dwt2(np.eye(5), "haar"), "haar", shape=(5, 5)).shape
        (5, 5)
    """
    approximation, details = coeffs
    axes = resolve_image_axes(coeffs, axes)
    return waverec2([approximation, details], wavelet, mode, axes, shape=shape)
