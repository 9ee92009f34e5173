"""The discrete wavelet transform over any number of axes, for example of volumes.

As in PyWavelets, a band's key has one letter per axis: "a" for low-pass and "d" for high-pass.
"""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jbc_kernels._arrays import Axes, to_array
from jbc_kernels._coefficients import Coefficients
from jbc_kernels._dwt import build_axis_plans, decompose, reconstruct
from jbc_kernels._filter_bank import WaveletLike

Wavelets: TypeAlias = WaveletLike | Sequence[WaveletLike]
Modes = str | Sequence[str]


def _list_band_keys(rank: int) -> list[str]:
    """Return the keys of the bands of a `rank`-dimensional transform, in `analyse`'s order."""
    return ["".join("ad"[band >> axis & 1] for axis in range(rank)) for band in range(2**rank)]


def _resolve_axes(arrays: Any, axes: Axes) -> tuple[int, ...]:
    """Return `axes` as a tuple, or every axis of the pytree `arrays` if `axes` is None."""
    rank = max((np.ndim(leaf) for leaf in jax.tree.leaves(arrays)), default=0)
    resolved = tuple(range(-rank, 0) if axes is None else axes)
    if not resolved:
        raise ValueError(
            f"At least one axis must be transformed, but axes={axes} and the input has {rank} axes."
        )
    return resolved


def wavedecn(
    data: ArrayLike,
    wavelet: Wavelets,
    mode: Modes = "symmetric",
    level: int | None = None,
    axes: Axes = None,
) -> Coefficients:
    """Compute the multilevel n-D discrete wavelet transform, as `pywt.wavedecn`.

    Args:
        data: The input array. Integers become float32; floating-point and complex dtypes are
            preserved.
        wavelet: A PyWavelets name, a `pywt.Wavelet` or four filters; or one of these for each axis.
        mode: The boundary extension mode, one of `MODES`; or one mode for each axis.
        level: The number of levels. The default is the maximum for the input and filter lengths.
        axes: The axes to transform. The default is every axis, so a batch of volumes requires
            `axes=(-3, -2, -1)`.

    Returns:
        The bands [cA, coarsest {key: band}, ..., finest {key: band}]. A key has one letter per
        axis: "a" for low-pass and "d" for high-pass.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> approximation, details = kernels.wavedecn(np.ones((4, 4, 4)), "haar", level=1)
        >>> len(details), details["aad"].shape
        (7, (2, 2, 2))
    """
    axes = _resolve_axes(to_array(data), axes)
    coeffs = decompose(data, build_axis_plans(wavelet, mode, axes, len(axes)), level, axes)
    keys = _list_band_keys(len(axes))[1:]
    coeffs[1:] = [dict(zip(keys, jax.tree.leaves(bands), strict=True)) for bands in coeffs[1:]]
    return coeffs


def waverecn(
    coeffs: Sequence[Any],
    wavelet: Wavelets,
    mode: Modes = "symmetric",
    axes: Axes = None,
    *,
    shape: Sequence[int] | None = None,
) -> Array:
    """Invert `wavedecn`.

    Args:
        coeffs: The bands in the layout of `wavedecn`. A missing or None band counts as zeros.
        wavelet: The wavelet of the forward transform.
        mode: The boundary extension mode of the forward transform.
        axes: The transformed axes, by default every axis.
        shape: The output lengths along `axes`, as in `waverec2`.

    Returns:
        The reconstructed array.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.waverecn(kernels.wavedecn(np.ones((3, 4, 5)), "haar"), "haar").shape
        (3, 4, 5)
    """
    axes = _resolve_axes(coeffs, axes)
    keys = _list_band_keys(len(axes))[1:]
    levels = []
    for index, details in enumerate(coeffs[1:], start=1):
        if not isinstance(details, Mapping) or not set(details) <= set(keys):
            actual = f"the keys {list(details)}" if isinstance(details, Mapping) else type(details)
            raise ValueError(f"coeffs[{index}] must map some of {keys} to bands, but got {actual}.")
        bands = tuple(details.get(key) for key in keys)
        levels.append(bands if len(axes) > 1 else bands[0])
    ordered_bands = [*coeffs[:1], *levels]
    if isinstance(coeffs, Coefficients):
        ordered_bands = Coefficients(ordered_bands, coeffs.shape)
    return reconstruct(ordered_bands, build_axis_plans(wavelet, mode, axes, len(axes)), axes, shape)


def dwtn(
    data: ArrayLike, wavelet: Wavelets, mode: Modes = "symmetric", axes: Axes = None
) -> dict[str, Array]:
    """Compute one level of the n-D discrete wavelet transform, as `pywt.dwtn`.

    Args:
        data: The input array. Integers become float32; floating-point and complex dtypes are
            preserved.
        wavelet: A PyWavelets name, a `pywt.Wavelet` or four filters; or one of these for each axis.
        mode: The boundary extension mode, one of `MODES`; or one mode for each axis.
        axes: The axes to transform. The default is every axis, so a batch of volumes requires
            `axes=(-3, -2, -1)`.

    Returns:
        A dictionary of bands with the keys of `wavedecn`, and the approximation under "aa…a".

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> sorted(kernels.dwtn(np.ones((4, 4)), "haar"))
        ['aa', 'ad', 'da', 'dd']
    """
    approximation, details = coeffs = wavedecn(data, wavelet, mode, 1, axes)
    return {"a" * len(coeffs.shape): approximation, **details}


def idwtn(
    coeffs: Mapping[str, ArrayLike | None],
    wavelet: Wavelets,
    mode: Modes = "symmetric",
    axes: Axes = None,
    *,
    shape: Sequence[int] | None = None,
) -> Array:
    """Invert `dwtn`.

    Args:
        coeffs: The bands by key. A missing or None band counts as zeros.
        wavelet: The wavelet of the forward transform.
        mode: The boundary extension mode of the forward transform.
        axes: The transformed axes, by default every axis.
        shape: The output lengths along `axes`, which are required to restore odd lengths.

    Returns:
        The reconstructed array.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> kernels.idwtn({"aa": np.ones((2, 2))}, "haar").shape
        (4, 4)
    """
    details = dict(coeffs)
    approximation = details.pop("a" * len(_resolve_axes(details, axes)), None)
    return waverecn([approximation, details], wavelet, mode, axes, shape=shape)
