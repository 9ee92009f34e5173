"""The layout of multilevel wavelet coefficients: [cA, coarsest details, ..., finest details]."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jbc_kernels._arrays import check_axes, to_array


@jax.tree_util.register_pytree_node_class
class Coefficients(list[Any]):
    """A list of wavelet bands in PyWavelets' layout that also stores the input's axis lengths.

    Input lengths 2k − 1 and 2k give bands of equal length, so the inverse transform needs `shape`
    to restore an odd length. The class is a pytree, and `shape` is preserved by `jit`, `vmap`,
    `jax.tree.map` and item assignment.

    Args:
        bands: The approximation, followed by the details of each level, coarsest first.
        shape: The lengths of the transformed axes of the input.

    Example:
        >>> import numpy as np
        >>> import jbc_kernels as kernels
        >>> coeffs = kernels.wavedec(np.ones(7), "haar", level=1)
        >>> coeffs.shape
        (7,)
        >>> kernels.waverec(coeffs, "haar").shape, kernels.waverec(list(coeffs), "haar").shape
        ((7,), (8,))
    """

    def __init__(self, bands: Iterable[Any], shape: tuple[int, ...]) -> None:
        super().__init__(bands)
        self.shape = shape

    def tree_flatten(self) -> tuple[list[Any], tuple[int, ...]]:
        return list(self), self.shape

    @classmethod
    def tree_unflatten(cls, shape: tuple[int, ...], bands: Iterable[Any]) -> Self:
        return cls(bands, shape)


def pack_levels(approximation: Array, details: Sequence[Sequence[Array]], dtype: Any) -> list[Any]:
    """Return the bands in PyWavelets' layout as `dtype`, given `details` ordered finest first.

    A level is a single array in a 1-D transform, and a tuple of arrays otherwise.
    """
    levels = [level[0] if len(level) == 1 else tuple(level) for level in reversed(details)]
    return jax.tree.map(lambda band: band.astype(dtype), [approximation, *levels])


def unpack_levels(coeffs: Sequence[Any], axes: Sequence[int]) -> tuple[Array, list[list[Array]]]:
    """Validate `coeffs`, and return the approximation and the detail bands of each level.

    A band that is None is replaced by zeros.
    """
    if not isinstance(coeffs, list | tuple) or not coeffs:
        raise ValueError(
            "coeffs must be a non-empty list of the approximation and the details of each level, "
            f"but is {coeffs if isinstance(coeffs, list | tuple) else type(coeffs)}."
        )
    approximation = _convert_band(coeffs[0])
    levels = []
    for index, level in enumerate(coeffs[1:], start=1):
        if len(axes) == 2 and not (isinstance(level, list | tuple) and len(level) == 3):
            actual = f"{len(level)} bands" if isinstance(level, list | tuple) else type(level)
            raise ValueError(f"coeffs[{index}] must be a tuple (cH, cV, cD), but got {actual}.")
        details = [_convert_band(band) for band in ([level] if len(axes) == 1 else level)]
        # The approximation has the shape of the coarsest details.
        template = _find_template([*details, approximation] if index == 1 else details, index, axes)
        bands = [jnp.zeros_like(template) if band is None else band for band in details]
        for band in bands:
            check_band(band.shape, template.shape, index)
        levels.append(bands)
    if not levels:
        return _find_template([approximation], 0, axes), levels
    return jnp.zeros_like(levels[0][0]) if approximation is None else approximation, levels


def _convert_band(band: Any) -> Array | None:
    return None if band is None else to_array(band)


def _find_template(bands: Sequence[Array | None], index: int, axes: Sequence[int]) -> Array:
    """Return the first of `bands` that is not None, after validating the band's `axes`."""
    for band in bands:
        if band is not None:
            check_axes(band.shape, axes)
            return band
    raise ValueError(
        f"Every band of item {index} of the coefficients is None, so the band shape is unknown. "
        "Pass an array for at least one band."
    )


def check_band(
    shape: Sequence[int], expected: Sequence[int], index: int, trimmable_axes: Sequence[int] = ()
) -> None:
    """Raise ValueError unless `shape` equals `expected` for item `index` of the coefficients.

    Along each of `trimmable_axes`, `shape` may be one sample longer.
    """
    if len(shape) != len(expected):
        raise ValueError(
            f"The bands at item {index} of the coefficients must have the same number of axes, "
            f"but have the shapes {shape} and {expected}."
        )
    for axis, (length, expected_length) in enumerate(zip(shape, expected, strict=True)):
        if length != expected_length and not (
            length == expected_length + 1
            and (axis in trimmable_axes or axis - len(shape) in trimmable_axes)
        ):
            raise ValueError(
                f"At item {index} of the coefficients, axis {axis} has lengths "
                f"{expected_length} and {length}, which must be equal. Check wavelet, mode "
                "and axes."
            )
