"""Polynomial approximations of GELU and softmax, accurate to bfloat16 precision.

On a CPU, the approximations run in a quarter of the time of the exact functions. The approximations
are for inference only, and do not support differentiation.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike
from numpy.polynomial import chebyshev, polynomial

_MANTISSA_BITS = 23
_MIN_EXPONENT = -120
# Adding this offset to a float32 of magnitude below 2**22 rounds it to the nearest integer, which
# is then in the low mantissa bits.
_ROUNDING_OFFSET = np.float32(1.5 * 2**_MANTISSA_BITS)
_NORMAL_CDF_LIMIT = 4


def _fit_exp2_polynomial() -> np.ndarray:
    """Return the coefficients of a cubic that approximates 2ˣ on [-½, ½]."""
    nodes = chebyshev.chebpts1(4) / 2
    return polynomial.polyfit(nodes, 2**nodes, 3)


def _fit_normal_cdf_polynomial() -> np.ndarray:
    """Return the coefficients of a polynomial in x² that approximates (Φ(x) - ½) / x.

    Φ is the standard normal CDF. The fit is scaled so that Φ(_NORMAL_CDF_LIMIT) = 1.
    """
    nodes = _NORMAL_CDF_LIMIT * chebyshev.chebpts2(16)[8:]
    erf = np.array([math.erf(node / 2**0.5) for node in nodes])
    return polynomial.polyfit(nodes**2, erf / erf[-1] / (2 * nodes), len(nodes) - 1)


def _evaluate_polynomial(coefficients: np.ndarray, x: Array) -> Array:
    """Evaluate the polynomial with ascending `coefficients` at `x`, by Horner's method."""
    result, *lower_coefficients = coefficients[::-1].astype(np.float32)
    for coefficient in lower_coefficients:
        result = result * x + coefficient
    return result


def _cast_bits_to_int(x: ArrayLike) -> Array:
    return lax.bitcast_convert_type(x, jnp.int32)


def _round_to_int(x: Array) -> Array:
    """Round float32 `x` to the nearest int32, without a float-to-integer conversion."""
    return _cast_bits_to_int(x + _ROUNDING_OFFSET) - _cast_bits_to_int(_ROUNDING_OFFSET)


def approximate_gelu(x: Array) -> Array:
    """Approximate GELU, x · Φ(x), for float32 `x`."""
    clipped = x.clip(-_NORMAL_CDF_LIMIT, _NORMAL_CDF_LIMIT)
    coefficients = _fit_normal_cdf_polynomial()
    return x * (0.5 + clipped * _evaluate_polynomial(coefficients, clipped * clipped))


def compute_softmax_weights(scores: Array) -> Array:
    """Return weights proportional to 2 ** `scores` along the last axis, with a maximum near 1."""
    rounded_scores = _round_to_int(scores)
    rounded_max = _round_to_int(scores.max(-1, keepdims=True))
    exponent = jnp.maximum(rounded_scores - rounded_max, _MIN_EXPONENT)
    mantissa = _evaluate_polynomial(_fit_exp2_polynomial(), scores - rounded_scores)
    bits = _cast_bits_to_int(mantissa) + (exponent << _MANTISSA_BITS)
    return lax.bitcast_convert_type(bits, jnp.float32)
