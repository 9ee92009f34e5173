"""Meyer window functions and frequency grids shared by the curvelet and shearlet transforms."""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Values = TypeVar("Values", Floats, Array)


def compute_meyer_ramp(x: Values) -> Values:
    """Evaluate Meyer's auxiliary function ν, with ν(0) = 0, ν(1) = 1 and ν(x) + ν(1 − x) = 1.

    The polynomial suffers catastrophic cancellation near 1, so x ≥ 0.5 uses 1 − ν(1 − x).
    """
    xp = x.__array_namespace__()
    t = xp.maximum(xp.minimum(x, 1 - x), 0)
    lower = (t * t) ** 2 * (35 + t * (-84 + t * (70 - 20 * t)))
    return xp.where(x < 0.5, lower, 1 - lower)


def compute_meyer_taper(x: Floats) -> Floats:
    """Evaluate the window w, with w(0) = 1, w(1) = 0 exactly, and w(x)² + w(1 − x)² = 1."""
    return np.sin(np.pi / 2 * compute_meyer_ramp(1 - x))


def compute_signed_frequencies(length: int) -> NDArray[np.int64]:
    """Return the signed integer frequency of each bin of an FFT of `length` samples."""
    return np.fft.ifftshift(np.arange(length) - length // 2)


def compute_centred_spectrum(images: Array) -> Array:
    """Return the real 2-D FFT of `images`, exactly zero outside the DC bin for a constant image.

    Without subtracting an offset first, the bands of a constant image would contain rounding error,
    which has an arbitrary skewness and kurtosis.
    """
    offset = lax.stop_gradient(images[:, :1, :1])
    return jnp.fft.rfft2(images - offset).at[:, :1, :1].add(offset * images[0].size)
